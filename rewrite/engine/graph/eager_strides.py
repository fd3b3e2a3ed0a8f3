"""The strides that eager mode gives a result, which fake tensors do not always predict.

They differ on axes of size 1, which decide whether later operators answer in channels-last, and
where a kernel picks a layout of its own. So PyTorch's real code is asked, on blank tensors.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewrite.compat import process
from rewrite.compat.fakes import SYMBOLIC
from rewrite.compat.operators import OpOverload
from rewrite.ops import effects, schemas, traits
from rewrite.values import Built, leaves, mapped, tensors_in

# A call on more elements than this is not run. Fakes are rarely wrong about a large pointwise one.
MAX_ELEMENTS, MAX_POINTWISE_ELEMENTS = 1 << 24, 1 << 20

Strides = tuple[int, ...]


def example_of(size: Any) -> Any:
    """What a symbolic number was in the example. Raises `LookupError` if it depends on data."""
    if not isinstance(size, SYMBOLIC):
        return size
    if size.node.hint is None:
        raise LookupError("it depends on data")
    return size.node.hint


def examples_of(sizes: Sequence[Any]) -> Strides:
    return tuple(map(example_of, sizes))


class EagerStrides:
    """Runs a call on blank tensors, once for each layout of its arguments."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Strides] | None] = {}

    def of(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> list[Strides] | None:
        """The strides of each result of a call on fake tensors, if there is reason to ask."""
        if not isinstance(op, OpOverload) or op.namespace != "aten":
            return None
        tensors, results = tensors_in((args, kwargs)), tensors_in(result)
        if not results or not all(map(_is_dense, (*tensors, *results))):
            return None
        try:
            if all(map(is_row_major, tensors)):
                return None
            key = op, repr([*map(_described, leaves((args, kwargs))), *kwargs])
            if key not in self._known:
                device = _where_to_run(Built(op, tuple(args), dict(kwargs)), tensors, results)
                self._known[key] = _measure(op, args, kwargs, device) if device else None
        except LookupError:
            return None
        return self._known[key]


def _is_dense(tensor: Tensor) -> bool:
    return hasattr(tensor, "fake_mode") and tensor.layout is torch.strided and not tensor.is_nested


def is_row_major(tensor: Tensor) -> bool:
    """With the usual strides on axes of size 1 too. Fakes are right about such arguments."""
    step = 1
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if example_of(stride) != step:
            return False
        step *= example_of(size)
    return True


def _described(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return examples_of(leaf.shape), examples_of(leaf.stride()), leaf.dtype, leaf.device
    return example_of(leaf)


def _where_to_run(call: Built, tensors: list[Tensor], results: list[Tensor]) -> str | None:
    sizes = [math.prod(examples_of(tensor.shape)) for tensor in (*tensors, *results)]
    if 0 in sizes or effects.effect_of(call) is not effects.Effect.PURE or effects.written_by(call):
        return None
    if traits.viewed_arguments(call.target):
        return "meta"
    if schemas.name_of(call.target) in traits.PRODUCTS or results[0].dim() < 3:
        return None
    limit = MAX_POINTWISE_ELEMENTS if traits.is_pointwise(call.target) else MAX_ELEMENTS
    is_local = all(tensor.device.type == "cpu" for tensor in (*tensors, *results))
    return "cpu" if is_local and sum(sizes) <= limit else None


def blank(device: str, leaf: Any) -> Any:
    """Zeros in the layout that a fake tensor had in the example, or the example of a number."""
    if not isinstance(leaf, Tensor):
        return example_of(leaf)
    layout = examples_of(leaf.shape), examples_of(leaf.stride())
    return torch.empty_strided(*layout, dtype=leaf.dtype, device=device).zero_()


def _measure(op: OpOverload, args: Any, kwargs: Any, device: str) -> list[Strides] | None:
    try:
        with process.without_warnings():
            args, kwargs = mapped((args, kwargs), partial(blank, device))
            result = op(*args, **kwargs)
    except Exception:  # zeros do not suit every operator
        return None
    return [tensor.stride() for tensor in tensors_in(result)]


def in_terms_of(fake: Tensor, strides: Strides, is_view: bool) -> list[Any] | None:
    """The example's `strides` in a fake's own symbols. None if it has them, or cannot have."""
    shape, own = examples_of(fake.shape), examples_of(fake.stride())
    if own == strides or len(own) != len(strides):
        return None
    found: list[Any] = list(fake.stride())
    axes = sorted((axis for axis, size in enumerate(shape) if size > 1), key=strides.__getitem__)
    if any(own[axis] != strides[axis] for axis in axes):
        step: Any = 1
        for axis in axes:
            if is_view or example_of(step) != strides[axis]:
                return None
            found[axis], step = step, step * fake.shape[axis]
    steps = [step for axis in axes for step in (found[axis], found[axis] * fake.shape[axis])]
    for axis in set(range(len(shape))).difference(axes):
        found[axis] = next((s for s in steps if example_of(s) == strides[axis]), strides[axis])
    return found
