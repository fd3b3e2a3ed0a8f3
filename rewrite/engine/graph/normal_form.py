"""Each call of a graph in one normal form, and whether it only rearranges its input."""

from __future__ import annotations

import enum
import operator
from dataclasses import dataclass
from typing import Any

import torch

from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.fakes import Fakes
from rewrite.ops import schemas, traits
from rewrite.shapes import Sizes, simplest
from rewrite.values import Declined, Value, leaves

GETITEM = "getitem"


class Step(enum.Enum):
    """What a call does to its first argument."""

    IDENTITY = "nothing"
    RESHAPE = "gives it another shape, in row-major order"
    EXPAND = "repeats its elements"
    CAST = "changes its dtype"


@dataclass(slots=True)
class NormalCall:
    op: OpOverload
    name: str
    args: dict[str, Any]
    step: Step | None = None
    source: Any = None


class Calls:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._known: dict[Value, NormalCall | None] = {}

    def of(self, value: Any) -> NormalCall | None:
        if not isinstance(value, Value):
            return None
        try:
            return self._known[value]
        except KeyError:
            call = self._known[value] = self._read(value)
            return call

    def name(self, value: Value) -> str | None:
        if isinstance(value.target, OpOverload):
            return schemas.respelled_name(value.target)
        return GETITEM if value.target is operator.getitem else None

    def forget(self, value: Value) -> None:
        self._known.pop(value, None)

    def chain(self, value: Any, *steps: Step) -> list[Any]:
        """`value`, and each value that it comes from by such steps alone."""
        chain = [value]
        while (call := self.of(chain[-1])) and call.step in steps:
            chain.append(call.source)
        return chain

    def _read(self, value: Value) -> NormalCall | None:
        written = value.target
        if not isinstance(written, OpOverload):
            return None
        op, args = schemas.respell(written, schemas.by_name(written, value.args, value.kwargs))
        result = self._fakes.tensor(value)
        in_place = op is not written and schemas.computes_in_place(written)
        if in_place and (result is None or self._functional_dtype(op, args) != result.dtype):
            return None  # storing the result also casts it
        rank = None
        if schemas.takes_axes(op):
            tensors = map(self._fakes.tensor, leaves(args))
            rank = max((tensor.dim() for tensor in tensors if tensor is not None), default=None)
        for name, arg in args.items():
            if isinstance(arg, Value):
                args[name] = self._plain(arg)
            elif isinstance(arg, list | tuple):
                args[name] = [self._plain(a) if isinstance(a, Value) else a for a in arg]
        call = NormalCall(op, schemas.name_of(op), schemas.normalise(op, args, rank))
        if call.name in traits.MAYBE_RESHAPES and result is not None:
            call.source = next(iter(args.values()))
            if (source := self._fakes.tensor(call.source)) is not None:
                call.step = _step(call, source, result, self._fakes.sizes)
        return call

    def _plain(self, value: Value) -> Any:
        """A size instead of the node that computes it."""
        held = self._fakes.of(value)
        return simplest(held) if type(held) in (torch.SymInt, int) else value

    def _functional_dtype(self, op: OpOverload, args: dict[str, Any]) -> torch.dtype | None:
        try:
            return getattr(self._fakes.run(op, *schemas.as_written(op, args)), "dtype", None)
        except Declined:
            return None


def _step(
    call: NormalCall, source: torch.Tensor, result: torch.Tensor, sizes: Sizes
) -> Step | None:
    name = call.name
    if source.device != result.device:
        return None
    if source.dtype != result.dtype:
        return Step.CAST if name in traits.CASTS else None
    if name in traits.DROPOUTS and not traits.is_idle_dropout(name, call.args):
        return None
    if name in traits.PERMUTES and not keeps_order(permutation(call, source.dim()), source, sizes):
        return None
    if name == "aten.squeeze" and _rank_varies(call, source, sizes):
        return None
    if sizes.same_shape(source.shape, result.shape):
        return Step.IDENTITY
    if name in traits.EXPANDS:
        padded = [*[1] * (result.dim() - source.dim()), *source.shape]
        return Step.RESHAPE if sizes.same_shape(padded, result.shape) else Step.EXPAND
    return None if name in traits.SLICES else Step.RESHAPE


def _rank_varies(squeeze: NormalCall, source: torch.Tensor, sizes: Sizes) -> bool:
    """Whether a squeeze meets a dynamic size. Tracing keeps the axis, and a size of 1 does not."""
    axes = squeeze.args.get("dim", list(range(source.dim())))
    axes = axes if isinstance(axes, list) else [axes]
    return source.dim() > 0 and any(sizes.equal(source.shape[axis], 1) is None for axis in axes)


def keeps_order(axes: list[int], tensor: torch.Tensor, sizes: Sizes) -> bool:
    """Whether a permutation moves only axes of size 1."""
    others = [axis for axis in axes if not sizes.equal(tensor.shape[axis], 1)]
    return others == sorted(others)


def permutation(call: NormalCall, rank: int) -> list[int]:
    axes = list(range(rank))
    if rank < 2:
        return axes
    if call.name == "aten.permute":
        return [axis % rank for axis in call.args["dims"]]
    if call.name == "aten.numpy_T":
        return axes[::-1]
    a, b = call.args.get("dim0", -2), call.args.get("dim1", -1)
    axes[a], axes[b] = axes[b], axes[a]
    return axes
