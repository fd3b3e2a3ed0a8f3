"""`linear` with a weight of codes. It is never held as floats, beyond one panel in the cache.

A packed word has unsigned codes that are neighbours along the depth. Shifted and masked, it gives
four bytes that are the next four codes. With an input of floats, those are dequantised. With one of
int8 they go through the integer tile, whose sums are scaled at the end of each group.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.kernels import codes
from rewrite.kernels.codes import Quantizer
from rewrite.kernels.cpu import linear, panels, product, quantizer
from rewrite.kernels.cpu.elementwise import as_rows
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory, from_half
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import I32, Int, Real, Test
from rewrite.kernels.cpu.live import listed
from rewrite.kernels.cpu.panels import Layout, Panels
from rewrite.kernels.cpu.product import MAX_DEPTH, MAX_ROWS, PITCH, Multiply, Product, Sums, Sweep
from rewrite.kernels.cpu.tile import for_each_height, tile

_NARROWED = torch.int16
"""The dtype that marks the packed copy of int8 codes which all fit in 4 bits."""
_BYTES = 0x01010101
_MAX_GROUPS = 2 * MAX_DEPTH + 1  # in a step


class Specialization(NamedTuple):
    """All that one build is specialised on."""

    product: product.Specialization
    codes: torch.dtype
    bits: int
    tables: Layout
    scales: torch.dtype
    zeros: torch.dtype | None
    x_zeros: bool = False


def pack(weight: Tensor, bits: int, depth: int, gated: bool, target: Target) -> Tensor:
    """As panels of words. Signed codes are shifted up by half of their range."""
    each, dtype = codes.unpacked(weight.detach(), bits, depth), torch.int32
    if weight.dtype == torch.int8:
        least, greatest = each.aminmax()
        bits, dtype = (4, _NARROWED) if least >= -8 and greatest <= 7 else (8, dtype)
        each = each.view(torch.uint8) + 2 ** (bits - 1) & 2**bits - 1
    each = F.pad(each.view(torch.uint8), [0, -depth % (32 // bits)])
    in_order = each.unflatten(1, (-1, 8 // bits, 4)).mT.flatten(1)
    return panels.pack(codes.packed(in_order, bits).view(torch.int32), gated, target).view(dtype)


def unpack(packed: Tensor, like: Tensor, bits: int, depth: int, gated: bool) -> Tensor:
    """The weight that was packed, which has the shape and the dtype of `like`."""
    bits = 4 if packed.dtype == _NARROWED else bits
    words = panels.unpack(packed.view(torch.int32), len(like), gated).contiguous()
    in_order = codes.unpacked(words.view(torch.uint8), bits, words.shape[1] * 32 // bits)
    each = in_order.unflatten(1, (-1, 4, 8 // bits)).mT.flatten(1)[:, :depth]
    if like.dtype == torch.uint8:
        return codes.packed(each, bits)
    return (each - 2 ** (bits - 1) if like.dtype == torch.int8 else each).view(like.dtype).clone()


class _Quantized(Product):
    """Declares the scales and zeros, before the tensors of any product."""

    def __init__(self, k: Builder, spec: Specialization, left: torch.dtype) -> None:
        scales, zeros = k.tensor(spec.scales), k.tensor(spec.zeros or torch.int8)
        self.group, *strides = k.integers("group scales_stride zeros_stride")
        super().__init__(k, spec.product, left, 32 // spec.bits)
        self.bits, self.codes = spec.bits, spec.codes
        self._scales = Panels(self.columns, scales, spec.tables, strides[0])
        self._zeros = spec.zeros and Panels(self.columns, zeros, spec.tables, strides[1])
        self.offset = 2 ** (spec.bits - 1) if spec.codes == torch.int8 else 0
        """What has been added to each code."""

    def words(self, sweep: Sweep) -> Memory:
        flip = self.k.vector(0.0).with_bits(self.offset * _BYTES).bits()
        room = MAX_DEPTH * self.dot.per_word // 4
        place = sweep.panel, sweep.front, sweep.size
        return self.weight.part(*place, room, lambda words: words.of_bits(words.bits() ^ flip))

    def tables(self, sweep: Sweep) -> tuple[Memory, Memory | None]:
        """The scales and the zeros, from the sweep's first group."""
        first = sweep.front // self.group
        place = sweep.panel, first, (sweep.front + sweep.size).ceil_div(self.group) - first
        room = _MAX_GROUPS
        scales = self._scales.part(*place, room)
        return scales, self._zeros.part(*place, room) if self._zeros else None

    @contextmanager
    def groups(self, front: Int, size: Int) -> Iterator[tuple[Int, Int, Int]]:
        """A loop over the groups of a step: each one's number, start and stop within it."""
        group, first = self.group, front // self.group
        with self.k.loop(first, (front + size).ceil_div(group)) as number:
            start = number * group - front
            yield number - first, start.max(0), (start + group).min(size)


class _Floats(_Quantized):
    """For an input of floats."""

    def multiplier(self, sweep: Sweep) -> Multiply:
        """One row dequantises in registers. More than that share a panel of floats."""
        k, is_alone = self.k, sweep.height.equals(1)
        words, tables = self.words(sweep), self.tables(sweep)
        self._staged = k.scratch((MAX_DEPTH * self.dot.per_word + 1) * k.width)
        size = (~is_alone).choose(sweep.size, 0)
        self._each(
            sweep.front, size, words, tables, lambda i, c, w: self._staged.store(i * k.width + c, w)
        )
        many = super().multiplier(sweep._replace(size=size))

        def multiply(row: Int, count: Int, sums: Sums) -> None:
            with k.when(~is_alone):
                many(row, count, sums)
            with k.when(is_alone):
                x, columns = sweep.gathered.of(self.dot.element), range(0, k.width, k.lanes)
                totals = {c: k.cell(k.vector(0.0)) for c in columns}

                def add(i: Int, c: int, weight: Real) -> None:
                    totals[c].set(weight.fma(x.scalar(i), totals[c].get()))

                self._each(sweep.front, sweep.size, words, tables, add, partial(sweep.fetch, 1))
                for c, total in totals.items():
                    sums.add(0, c, total.get())

        return multiply

    def panel(self, sweep: Sweep) -> tuple[Memory, Test]:
        return self.for_dot(self._staged, sweep.size)

    def _each(
        self, front: Int, size: Int, words: Memory, tables: Any, use: Any, fetch: Any = None
    ) -> None:
        """`use(i, column, vector)` gets each vector of the dequantised panel."""
        k, (scales, zeros), per_word = self.k, tables, 32 // self.bits
        lead = 0 if self.codes in codes.FLOAT8 else 2**self.bits
        with self.groups(front, size) as (number, start, stop):
            terms = {}
            for c in range(0, k.width, k.lanes):
                scale, zero = scales.vector(number * k.width + c), k.vector(self.offset + lead)
                zero += zeros.vector(number * k.width + c) if zeros else 0.0
                terms[c] = scale, -zero * scale

            def element(word: Int, place: Int) -> None:
                first = (place % 4 * 8 + place // 4 * self.bits).resized(I32)
                for c, (scale, base) in terms.items():
                    code = self._real(words.vector(word * k.width + c), first)
                    use(word * per_word + place, c, code.fma(scale, base))

            def singly(start: Int, stop: Int) -> None:
                with k.loop(start, stop) as i:
                    element(*divmod(i, per_word))

            whole = (start % per_word).equals(0).choose(stop // per_word, 0)
            with k.loop(start // per_word, whole) as word:
                for place in range(per_word):
                    if fetch and not place % self.dot.per_word:
                        fetch()
                    element(word, k.integer(place))
            singly(start.max(whole * per_word), stop)

    def _real(self, words: Real, first: Int) -> Real:
        """The code at this bit. An integer becomes the top of a mantissa, after a leading 1."""
        if self.codes not in codes.FLOAT8:
            low = 23 - self.bits
            mantissa = words.bits().rotated(-first + low) & (2**self.bits - 1) << low
            return words.of_bits(mantissa | 127 + self.bits << 23)
        code = words.bits() >> first
        if self.codes == torch.float8_e5m2:
            return from_half(code << 8)
        size = (code & 0x7F).equals(0x7F).choose(code.like(0x7E00), (code & 0x7F) << 7)
        return from_half(size | (code & 0x80) << 8) * 256.0


class _Integers(_Quantized):
    """For an input of int8. It first declares the notes that `quantizer` has made.

    The tile multiplies codes. Zeros are taken out after it, by the sums of rows and of columns.
    """

    def __init__(self, k: Builder, spec: Specialization) -> None:
        self._notes, self._has_x_zeros = k.tensor(torch.float32), spec.x_zeros
        super().__init__(k, spec, torch.int8)
        self._row_sums = k.scratch(_MAX_GROUPS * MAX_ROWS)
        self._column_sums = k.scratch(_MAX_GROUPS * k.width * spec.x_zeros)
        self._middle = 2 ** (self.bits - 1)

    def _bytes(self, byte: int) -> Real:
        return self.k.vector(0.0).with_bits(byte * _BYTES)

    def inspect(self, gathered: Memory, height: Int, front: Int, size: Int) -> None:
        k, ones = self.k, self._bytes(1 + self.dot.offset)
        with self.groups(front, size) as (number, start, stop), k.loop(0, height) as row:
            total, words = k.cell(k.vector(0.0)), gathered + (row * PITCH + start // 4)

            def add(i: Int, count: Int | None) -> None:
                for part in range(self.dot.parts):
                    total.set(self.dot.add(words.vector(i, count), ones, total.get(), part))

            k.along((stop - start).ceil_div(4), add)
            row_sum = total.get().bits().real().across(Real.__add__)
            self._row_sums.store(number * MAX_ROWS + row, row_sum)

    def multiplier(self, sweep: Sweep) -> Multiply:
        k, words, (scales, zeros) = self.k, self.words(sweep), self.tables(sweep)
        parts, excess = 8 // self.bits, self.dot.offset - self._middle

        def products(rows: int, start: Int, stop: Int, scalar: Any, fetch: Any = None) -> Any:
            def weights(i: Int, c: int) -> Real:
                word, part = divmod(start // 4 + i, parts)
                vector = words.vector(word * k.width + c)
                shifted = vector.bits() >> (part * self.bits).resized(I32)
                return (
                    vector.of_bits(shifted & (2**self.bits - 1) * _BYTES) if parts > 1 else vector
                )

            return tile(k, rows, (stop - start).ceil_div(4), scalar, weights, fetch, self.dot)

        if self._has_x_zeros:
            with self.groups(sweep.front, sweep.size) as (number, start, stop):
                size = stop - start

                def ones(_: int, i: Int) -> Real:
                    spare = (4 * i + 4 - size).max(0) * 8
                    return k.vector(0.0).of_bits(self._bytes(1).bits() >> spare.resized(I32))

                for _, c, total in products(1, start, stop, ones):
                    column_sum = (total.bits() + (size * excess).resized(I32)).real()
                    self._column_sums.store(number * k.width + c, column_sum)

        def add(row: Int, sums: Sums, rows: int) -> None:
            notes = [self._notes + 2 * self.row(sweep.top + row + r) for r in range(rows)]
            with self.groups(sweep.front, sweep.size) as (number, start, stop):
                left, own = sweep.gathered + (row * PITCH + start // 4), sums.after(number)
                scalar = lambda r, i: left.scalar(i + r * PITCH)  # noqa: E731
                for r, c, total in products(rows, start, stop, scalar, partial(sweep.fetch, rows)):
                    at, row_sum = (
                        number * k.width + c,
                        self._row_sums.scalar(number * MAX_ROWS + row + r),
                    )
                    y = (total.bits() + row_sum.integer() * excess).real()
                    if self._has_x_zeros:
                        y = self._column_sums.vector(at).fma(-notes[r].scalar(1), y)
                        row_sum -= notes[r].scalar(1) * (stop - start).real()
                    if zeros or not self.offset:
                        zero = k.vector(self._middle - self.offset)
                        y = (zero - zeros.vector(at) if zeros else zero).fma(row_sum, y)
                    own.add(r, c, y * notes[r].scalar(0), scales.vector(at))

        return lambda row, count, sums: for_each_height(k, count, partial(add, row, sums))


def write_floats(k: Builder, spec: Specialization) -> None:
    linear.multiply(k, spec.product.dtype, lambda: _Floats(k, spec, spec.product.dtype))


def write_integers(k: Builder, spec: Specialization) -> None:
    linear.multiply(k, torch.int8, lambda: _Integers(k, spec))


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *rest: Tensor | None,
    activation: str,
    slope: float,
    gated: bool,
    bits: int,
    group: int,
    rounding: Quantizer,
    packs_tables: bool,
    packed: torch.dtype | None = None,
) -> Tensor:
    """`rest` is bias, factor, residual, live, and the scales and zeros of x.

    With `packed`, which is its dtype, `pack` stands for the weight. With `packs_tables`,
    `panels.pack` stands for the scales and zeros.
    """
    (*batch, depth), (*epilogue, live, x_scales, x_zeros) = x.shape, rest
    features, groups, numbers = len(weight) // (1 + gated), scales.shape[1], dict(group=group)
    layout: Layout = "packed" if packed else "by rows"
    given = (tensor is not None for tensor in epilogue)
    inner = product.Specialization(x.dtype, layout, activation, gated, *given)
    inner = inner._replace(slope=slope, listed=live is not None)
    tables: Layout = "packed" if packs_tables else "by rows" if groups > 1 else "by columns"

    def table(name: str, tensor: Tensor | None) -> Any:
        if tensor is not None and tables != "packed":
            tensor, numbers[name] = as_rows(planner, tensor if groups > 1 else tensor.T)
        numbers.setdefault(name, groups)
        return tensor

    scales, zeros = table("scales_stride", scales), table("zeros_stride", zeros)
    bits = 4 if packed == _NARROWED else bits
    kinds = scales.dtype, None if zeros is None else zeros.dtype
    spec = Specialization(inner, weight.dtype, bits, tables, *kinds)
    out, kernel, notes = planner.empty((*batch, features), x.dtype), write_floats, list[Tensor]()
    if rounding.quantize != "none":
        x, *notes = quantizer.launch(planner, x, x_scales, x_zeros, live, rounding)
        is_shifted = x_zeros is not None or rounding.shift > 0 or rounding.quantize == "asymmetric"
        kernel, spec = write_integers, spec._replace(x_zeros=is_shifted)
    (left, *others), strides = linear.arranged(planner, x, weight, bool(packed), *epilogue, out)
    numbers |= product.blocking(planner.target, math.prod(batch), features, depth, gated, x.dtype)
    tensors = left, *notes, scales, zeros, *others, *listed(planner, live, out)
    planner.launch(kernel, spec, *tensors, **numbers, **strides)
    return out
