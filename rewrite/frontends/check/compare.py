"""How far the results of two runs are apart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewrite.closeness import magnitude, same
from rewrite.frontends.check.memory import held_by
from rewrite.frontends.subgraphs import all_nodes
from rewrite.values import tensors_in

# Rounding adds up over the depth of a model, so these are far above one operator's error.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.25}
_CHUNK = 1 << 20  # elements that are compared at a time


@dataclass(frozen=True)
class Difference:
    """How far one output, argument or buffer is from the original's.

    An element's error is relative to its magnitude plus the median magnitude around it.
    """

    where: str
    size: float  # the largest; infinite if a shape, dtype, integer, NaN or infinity differs
    mean: float  # with no element counting for more than 1


def tolerance_for(module: GraphModule) -> float:
    """The tolerance of the narrowest dtype that a graph computes in."""
    dtypes = {tensor.dtype for node in all_nodes(module) for tensor in tensors_in(held_by(node))}
    return max((TOLERANCES.get(dtype.to_real(), 0.0) for dtype in dtypes), default=0.0)


def differences(got: Mapping[str, Any], want: Mapping[str, Any]) -> Iterator[Difference]:
    return (Difference(name, *_distance(got.get(name), want[name])) for name in want)


def _distance(got: Any, want: Any) -> tuple[float, float]:
    if isinstance(got, float) and isinstance(want, float):
        got, want = torch.tensor([got, want], dtype=torch.float64)
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        is_comparable = isinstance(want, int | str | complex)
        is_same = type(got) is type(want) and (not is_comparable or got == want)
        return (0.0, 0.0) if is_same else (math.inf, 1.0)
    ours, theirs = _parts(got), _parts(want)
    if got.dtype != want.dtype or [t.shape for t in ours] != [t.shape for t in theirs]:
        return math.inf, 1.0
    largest = total = 0.0
    for a, b in zip(ours, theirs, strict=True):
        for pair in zip(a.reshape(-1).split(_CHUNK), b.reshape(-1).split(_CHUNK), strict=True):
            if not torch.equal(*pair):
                errors = _errors(*pair)
                largest = max(largest, float(errors.max()))
                total += float(errors.clamp(max=1).sum())
    return largest, total / max(sum(t.numel() for t in theirs), 1)


def _parts(tensor: Tensor) -> list[Tensor]:
    """Dense tensors of real numbers that hold its values."""
    if tensor.is_nested:
        return [part for row in tensor.unbind() for part in _parts(row)]
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return [torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense]


def _errors(got: Tensor, want: Tensor) -> Tensor:
    if not want.is_floating_point():
        return torch.where(got == want, 0.0, math.inf)
    if want.element_size() < 4:
        got, want = got.float(), want.float()
    size = magnitude(want)
    # A median, since a masked score of -1e9 would make every other error look small.
    typical = size[size > 0].median() if size.any() else 1.0
    errors = ((got - want).abs() / (size + typical)).nan_to_num(math.inf, math.inf)
    return errors.masked_fill(same(got, want), 0)
