"""`linear` with a weight of integer codes, which become floats only in registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.codes import unpacked
from rewrite.kernels.cpu import linear, product
from rewrite.kernels.cpu.jit import operands
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int, Real, Test
from rewrite.kernels.cpu.live import listed
from rewrite.kernels.cpu.product import Product, Sweep

Codes = Literal["bytes", "nibbles", "signed nibbles"]
"""How a packed weight holds its codes. A signed nibble is stored with 8 added."""


class Specialization(NamedTuple):
    """All that one build is specialised on."""

    product: product.Specialization
    codes: Codes
    zeros: torch.dtype | None


def pack(weight: Tensor, target: Target) -> Tensor:
    """As `product.pack`. If every code fits in 4 bits, each pair of vectors shares its bytes."""
    codes = unpacked(weight.detach())
    if codes.dtype == torch.int8:
        least, greatest = codes.aminmax()
        if least < -8 or greatest > 7:
            return product.pack(codes, False, target)
        codes = (codes + 8).to(torch.uint8)
    low, high = product.pack(codes, False, target).unflatten(2, (-1, 2, target.lanes)).unbind(3)
    both = operands.on_huge_pages(low.new_empty(low.shape))
    return torch.add(low, high, alpha=16, out=both).flatten(2)


class _Quantized(Product):
    """Declares the packed scales and zeros, before the tensors of any product."""

    def __init__(self, k: Builder, spec: Specialization) -> None:
        self._codes, self._has_zeros = spec.codes, spec.zeros is not None
        self._scales = k.tensor(spec.product.dtype)
        self._zeros = k.tensor(spec.zeros or torch.int8)
        (self._group,) = k.integers("group")
        is_halved = spec.codes != "bytes"
        stored = torch.uint8 if is_halved else torch.int8
        super().__init__(k, spec.product, stored, k.width // (1 + is_halved))

    def accumulate(
        self, sweep: Sweep, panel: Memory, add: Callable[..., None], is_first: Test
    ) -> None:
        k, group, front = self.k, self._group, sweep.front
        end, places = front + sweep.size, range(0, k.width, k.lanes)
        with k.loop(front // group, end.ceil_div(group)) as number:
            start, stop = (number * group).max(front), ((number + 1) * group).min(end)
            row = (sweep.panel * (self.depth // group) + number) * k.width
            scales = {c: self._scales.vector(row + c) for c in places}
            zeros = {c: self._zero(row + c) for c in places}
            codes = panel + (start - front) * self.packed_row

            def weights(i: Int, c: int) -> Real:
                code, zero = self._code(codes + i * self.packed_row, c), zeros[c]
                return (code if zero is None else code - zero) * scales[c]

            add(start - front, stop - start, weights, is_first & start.equals(front))

    def _zero(self, at: Int) -> Real | None:
        zero = self._zeros.vector(at) if self._has_zeros else None
        if self._codes != "signed nibbles":
            return zero
        return self.k.vector(8.0) if zero is None else zero + 8.0

    def _code(self, row: Memory, column: int) -> Real:
        if self._codes == "bytes":
            return row.vector(column)
        pair, half = divmod(column // self.k.lanes, 2)
        return row.nibbles(pair * self.k.lanes, high=bool(half))


def write(k: Builder, spec: Specialization) -> None:
    linear.multiply(k, spec.product.dtype, lambda: _Quantized(k, spec))


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *rest: Tensor | None,
    activation: str,
    slope: float,
    packed: torch.dtype | None = None,
) -> Tensor:
    """`product.pack` stands for the scales and zeros. With `packed`, which is its dtype, `pack`
    stands for the weight."""
    (*batch, depth), (*epilogue, live) = x.shape, rest
    layout: Any = "packed" if packed else "by rows"
    given = (tensor is not None for tensor in epilogue)
    inner = product.Specialization(x.dtype, layout, activation, False, *given)
    inner = inner._replace(slope=slope, listed=live is not None)
    nibbles: Codes = "signed nibbles" if weight.dtype == torch.int8 else "nibbles"
    codes = nibbles if packed == torch.uint8 else "bytes"
    spec = Specialization(inner, codes, None if zeros is None else zeros.dtype)
    out = planner.empty((*batch, len(weight)), x.dtype)
    (x, *others), numbers = linear.arranged(planner, x, weight, bool(packed), *epilogue, out)
    numbers |= product.blocking(planner.target, math.prod(batch), len(weight), depth, False)
    tensors = x, scales, zeros, *others, *listed(planner, live, out)
    planner.launch(write, spec, *tensors, **numbers, group=depth // scales.shape[1])
    return out
