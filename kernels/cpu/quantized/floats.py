"""The product of floats and a weight of codes, which are dequantised on the way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from rewrite.kernels import codes
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory, from_half
from rewrite.kernels.cpu.jit.values import I32, Int, Real, Test
from rewrite.kernels.cpu.product import MAX_DEPTH, Multiply, Sums, Sweep
from rewrite.kernels.cpu.quantized.weights import Coded
from rewrite.kernels.cpu.tile import Fetch

_HEADROOM = 16
"""A single row is scaled after its sum. So its codes are first made smaller by these bits."""


class _Floats(Coded):
    """For an input of floats."""

    def multiplier(self, sweep: Sweep) -> Multiply:
        """One row dequantises in registers. More than that share a panel of floats."""
        k, columns = self.k, range(0, self.k.width, self.k.lanes)
        # The two round differently, so a layer's choice must not follow which rows are live.
        is_alone = (sweep.height if self.spec.grouped else self._all_rows).equals(1)
        words, (scales, zeros) = self.words(sweep), self.tables(sweep)
        self._staged = k.scratch((MAX_DEPTH * self.dot.per_word + 1) * k.width)
        shared = sweep._replace(size=(~is_alone).choose(sweep.size, 0))
        with self.groups(sweep.front, shared.size) as group:
            steps = {c: scales.vector(group[0] * k.width + c) for c in columns}
            for i, c, code in self._codes(group, words, zeros, 0):
                self._staged.store(i * k.width + c, code * steps[c])
        many = super().multiplier(shared)

        def multiply(row: Int, count: Int, sums: Sums) -> None:
            with k.when(~is_alone):
                many(row, count, sums)
            with k.when(is_alone), self.groups(sweep.front, sweep.size) as group:
                x = sweep.gathered.of(self.dot.element)
                totals = {c: k.cell(k.vector(0.0)) for c in columns}
                for i, c, code in self._codes(group, words, zeros, _HEADROOM, sweep.fetch):
                    totals[c].set(code.fma(x.scalar(i), totals[c].get()))
                for c, total in totals.items():
                    scale = scales.vector(group[0] * k.width + c) * 2.0**_HEADROOM
                    sums.after(group[0]).add(0, c, total.get(), scale)

        return multiply

    def panel(self, sweep: Sweep) -> tuple[Memory, Test]:
        return self.for_dot(self._staged, sweep.size)

    def _codes(
        self,
        group: tuple[Int, Int, Int],
        words: Memory,
        zeros: Memory | None,
        headroom: int,
        fetch: Fetch | None = None,
    ) -> Iterator[tuple[Int, int, Real]]:
        """A loop over a group's codes less their zeros, over `2**headroom`, with their places."""
        k, (number, start, stop), per_word = self.k, group, 32 // self.bits
        lead, origins = 0 if self.weight_dtype in codes.FLOAT8 else 2**self.bits, {}
        for c in range(0, k.width, k.lanes):
            zero = zeros.vector(number * k.width + c) if zeros else k.vector(0.0)
            origins[c] = (zero + (self.offset + lead)) * 2.0**-headroom

        def element(word: Int, place: Int) -> Iterator[tuple[Int, int, Real]]:
            first = (place % 4 * 8 + place // 4 * self.bits).resized(I32)
            for c, origin in origins.items():
                code = self._real(words.vector(word * k.width + c), first, headroom)
                yield word * per_word + place, c, code - origin

        whole = (start % per_word).equals(0).choose(stop // per_word, 0)
        with k.loop(start // per_word, whole) as word:
            for place in range(per_word):
                if fetch and not place % self.dot.per_word:
                    fetch(1)
                yield from element(word, k.integer(place))
        with k.loop(start.max(whole * per_word), stop) as i:
            yield from element(*divmod(i, per_word))

    def _real(self, words: Real, first: Int, headroom: int) -> Real:
        """The code at this bit. An integer becomes the top of a mantissa, after a leading 1."""
        if self.weight_dtype not in codes.FLOAT8:
            low = 23 - self.bits
            mantissa = words.bits().rotated(-first + low) & (2**self.bits - 1) << low
            return words.of_bits(mantissa | 127 + self.bits - headroom << 23)
        code = words.bits() >> first
        if self.weight_dtype == torch.float8_e5m2:
            return from_half(code << 8) * 2.0**-headroom
        size = (code & 0x7F).equals(0x7F).choose(code.like(0x7E00), (code & 0x7F) << 7)
        return from_half(size | (code & 0x80) << 8) * 2.0 ** (8 - headroom)


def write(k: Builder, *options: Any) -> None:
    _Floats(k, *options).write()
