"""The product of floats and a weight of codes, which are dequantised on the way."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from rewrite.kernels import codes
from rewrite.kernels.cpu import linear
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory, from_half
from rewrite.kernels.cpu.jit.values import I32, Int, Real, Test
from rewrite.kernels.cpu.product import MAX_DEPTH, Multiply, Sums, Sweep
from rewrite.kernels.cpu.quantized.weights import Coded, Specialization


class _Floats(Coded):
    """For an input of floats."""

    def multiplier(self, sweep: Sweep) -> Multiply:
        """One row dequantises in registers. More than that share a panel of floats."""
        k, is_alone = self.k, sweep.height.equals(1)
        words, tables = self.words(sweep), self.tables(sweep)
        self._staged = k.scratch((MAX_DEPTH * self.dot.per_word + 1) * k.width)
        size = (~is_alone).choose(sweep.size, 0)

        def stage(i: Int, c: int, weight: Real) -> None:
            self._staged.store(i * k.width + c, weight)

        self._each(sweep.front, size, words, tables, stage)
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
                terms[c] = scale, zero

            def element(word: Int, place: Int) -> None:
                first = (place % 4 * 8 + place // 4 * self.bits).resized(I32)
                for c, (scale, zero) in terms.items():
                    code = self._real(words.vector(word * k.width + c), first)
                    use(word * per_word + place, c, (code - zero) * scale)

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


def write(k: Builder, spec: Specialization) -> None:
    linear.multiply(k, spec.product.dtype, lambda: _Floats(k, spec, spec.product.dtype))
