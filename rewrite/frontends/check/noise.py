"""Monte Carlo arithmetic: how far rounding alone can move the results of a graph.

A deep model in half precision, a difference of near numbers, or a choice between two close scores
can turn the last bit into a large error. Running the graph with noise of the size of rounding on
every operand shows how large.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.compat.dispatch import TorchDispatchMode
from rewrite.compat.fakes import storage_of
from rewrite.compat.operators import OpOverload, short_name
from rewrite.ops import schemas, traits
from rewrite.values import leaves, mapped, tensors_in

# The largest relative change. A wide dtype's error is mostly that of long sums, in another order.
_AMPLITUDES = {torch.float64: 2**-46, torch.float32: 2**-17, torch.float16: 2**-9}
_AMPLITUDES[torch.bfloat16] = 2**-7
_TF32 = 2**-10  # what a GPU may compute a product of fp32 in
_MASKED = 1e8
_POLES = ("div", "reciprocal", "rsqrt", "log")  # an infinity from these is exact, and no overflow
_MAX_ELEMENTS = 1 << 25  # a larger operand is not copied


class Noise(TorchDispatchMode):
    """Runs `2n` and `2n + 1` get opposite noise, so one of the two crosses any near threshold."""

    supports_higher_order_operators = True

    def __init__(self, run: int, inputs: Sequence[Any]) -> None:
        super().__init__()
        # Noise on one side of a product is enough, and the weights are by far the larger side.
        self._weights = {storage_of(x) for x in inputs if type(x) is torch.nn.Parameter}
        self._generator, self._sign = torch.Generator().manual_seed(run // 2), (-1) ** run
        self.has_overflowed = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload) or op.is_view or traits.addresses_storage(op):
            return op(*args, **kwargs)
        written = [p.name for p in schemas.parameters(op) if p.written or "running_" in p.name]
        if traits.viewed_arguments(op) and not written:
            return op(*args, **kwargs)
        named = schemas.by_name(op, args, kwargs)
        kept = set(map(id, tensors_in([named[name] for name in written])))
        operands = list(filter(self._varies, leaves((args, kwargs))))
        infinities = sum(map(_count_infinities, operands))
        self.has_overflowed |= any(map(_is_huge, operands))
        args, kwargs = mapped((args, kwargs), lambda a: a if id(a) in kept else self._noisy(a))
        result = op(*args, **kwargs)
        for tensor in filter(_is_float, tensors_in(result)):
            if "empty" in short_name(op):  # whatever is read from it may differ
                tensor.fill_(math.nan)
            elif not short_name(op).startswith(_POLES):
                self.has_overflowed |= bool(tensor.isposinf().sum() > infinities)
        return result

    def _varies(self, x: Any) -> bool:
        return not (_is_float(x) and storage_of(x) in self._weights)

    def _noisy(self, x: Any) -> Any:
        if not (_is_float(x) and self._varies(x)) or x.numel() > _MAX_ELEMENTS or 0 in x.stride():
            return x
        if torch.equal(x, x.round()):  # a mask or a count, which nothing has rounded
            return x
        amplitude = _TF32 if x.is_cuda and x.dtype is torch.float32 else _AMPLITUDES[x.dtype]
        noise = torch.empty(x.shape).uniform_(-amplitude, amplitude, generator=self._generator)
        moved = (x + x * noise.to(x.device) * self._sign).to(x.dtype)
        is_left = x.abs() >= min(_MASKED, torch.finfo(x.dtype).max / 2)
        return x.new_empty_strided(x.shape, x.stride()).copy_(torch.where(is_left, x, moved))


def _is_float(x: Any) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return is_plain and not x.is_nested and x.dtype in _AMPLITUDES


def _is_huge(x: Any) -> bool:
    """Whether a sum of squares may overflow inside an operator, where no result would show it."""
    if not _is_float(x) or x.dtype is torch.float16:  # whose sums are taken in float32
        return False
    return bool(((x > torch.finfo(x.dtype).max ** 0.5 / 256) & x.isfinite()).any())


def _count_infinities(x: Any) -> float:
    """A number may fill a whole result."""
    if _is_float(x):
        return int(x.isinf().sum())
    return math.inf if type(x) is float and math.isinf(x) else 0
