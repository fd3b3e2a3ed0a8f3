"""The product of int8 codes and a weight of codes. Sums are scaled at the end of each group."""

from __future__ import annotations

from typing import Any

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import I32, Int, Real
from rewrite.kernels.cpu.product import MAX_ROWS, Multiply, Sums, Sweep
from rewrite.kernels.cpu.quantized.weights import BYTES, MAX_GROUPS, Coded
from rewrite.kernels.cpu.tile import fixed_tile, heights


class _Integers(Coded):
    """For an input of int8. It also declares the notes that `quantizer` has made.

    The tile multiplies codes. Zeros are taken out after it, by the sums of rows and of columns.
    """

    def __init__(self, k: Builder, has_x_zeros: bool, *options: Any) -> None:
        super().__init__(k, *options)
        self._notes, self._has_x_zeros = k.tensor("notes"), has_x_zeros
        self._row_sums = k.scratch(MAX_GROUPS * MAX_ROWS)
        self._column_sums = k.scratch(MAX_GROUPS * k.width * has_x_zeros)
        self._middle = 2 ** (self.bits - 1)

    def _bytes(self, byte: int) -> Real:
        return self.k.vector(0.0).with_bits(byte * BYTES)

    def inspect(self, gathered: Memory, height: Int, front: Int, size: Int) -> None:
        k, ones = self.k, self._bytes(1 + self.dot.offset)
        with self.groups(front, size) as (number, start, stop), k.loop(0, height) as row:
            total, words = k.cell(k.vector(0.0)), gathered.row(row) + start // 4
            for i, count in k.along((stop - start).ceil_div(4)):
                for part in range(self.dot.parts):
                    total.set(self.dot.add(words.vector(i, count), ones, total.get(), part))
            row_sum = total.get().bits().real().across(Real.__add__)
            self._row_sums.store(number * MAX_ROWS + row, row_sum)

    def multiplier(self, sweep: Sweep) -> Multiply:
        k, words, (scales, zeros) = self.k, self.words(sweep), self.tables(sweep)
        parts, mask = 8 // self.bits, (2**self.bits - 1) * BYTES
        excess = self.dot.offset - self._middle

        def products(rows: int, start: Int, stop: Int, scalar: Any, fetch: Any = None) -> Any:
            def weights(i: Int, c: int) -> Real:
                word, part = divmod(start // 4 + i, parts)
                vector = words.vector(word * k.width + c)
                shifted = vector.bits() >> (part * self.bits).resized(I32)
                return vector.of_bits(shifted & mask) if parts > 1 else vector

            return fixed_tile(k, rows, (stop - start).ceil_div(4), scalar, weights, fetch, self.dot)

        if self._has_x_zeros:
            with self.groups(sweep.front, sweep.size) as (number, start, stop):
                size = stop - start

                def ones(_: int, i: Int) -> Real:
                    spare = (4 * i + 4 - size).max(0) * 8
                    return k.vector(0.0).of_bits(self._bytes(1).bits() >> spare.resized(I32))

                for _, c, total in products(1, start, stop, ones):
                    column_sum = (total.bits() + (size * excess).resized(I32)).real()
                    self._column_sums.store(number * k.width + c, column_sum)

        def add(row: Int, rows: int, sums: Sums) -> None:
            notes = [self._notes + 2 * self.row(sweep.top + row + r) for r in range(rows)]
            with self.groups(sweep.front, sweep.size) as (number, start, stop):
                left, own = sweep.gathered.row(row) + start // 4, sums.after(number)
                scalar = lambda r, i: left.row(r).scalar(i)  # noqa: E731
                for r, c, total in products(rows, start, stop, scalar, sweep.fetch):
                    at = number * k.width + c
                    row_sum = self._row_sums.scalar(number * MAX_ROWS + row + r)
                    y = (total.bits() + row_sum.integer() * excess).real()
                    if self._has_x_zeros:
                        y = self._column_sums.vector(at).fma(-notes[r].scalar(1), y)
                        row_sum -= notes[r].scalar(1) * (stop - start).real()
                    if zeros or not self.offset:
                        zero = k.vector(self._middle - self.offset)
                        y = (zero - zeros.vector(at) if zeros else zero).fma(row_sum, y)
                    own.add(r, c, y * notes[r].scalar(0), scales.vector(at))

        def multiply(row: Int, count: Int, sums: Sums) -> None:
            for rows in heights(k, count):
                add(row, rows, sums)

        return multiply


def write(k: Builder, *options: Any) -> None:
    _Integers(k, *options).write()
