"""The masks of one block of attention's scores: when to skip it, and how to apply them.

Most blocks of a real mask hide everything or nothing. A scan of the block tells which, so a
causal mask that comes as a tensor costs about as little as one that comes as a flag.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from rewrite.kernels.cpu.attention.scores import KEYS, Problem
from rewrite.kernels.cpu.jit.builder import Cell
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int, Real, Test
from rewrite.kernels.cpu.tile import copy_to_panel

_HUGE = 1e30  # sums of numbers below this do not overflow in float32
_WEIGHTLESS = 104.0  # exp(-104) is 0 in float32
_FLAGS = 16  # booleans tested at once


class Block:
    """A panel of queries from `top`, against `count` keys from `left`."""

    def __init__(self, p: Problem, b: Int, h: Int, top: Int, left: Int, count: Int) -> None:
        k = self.k = p.builder
        self.problem, self.b, self.h, self.top, self.left, self.count = p, b, h, top, left, count
        self.height = (p.queries - top).min(k.width)
        self.some_future = (left + count - 1 > top) & p.is_triangular
        self.all_future = (left >= top + self.height) & p.is_triangular
        self.some_kept = self.all_kept = self.is_unbiased = k.test(True)
        self.top_bias: Real | None = None
        if p.keep:
            self.some_kept, self.all_kept = self._scan_keep()
        if p.bias:
            self.top_bias, self.is_unbiased = self._scan_bias()

    def may_count(self, reach: Real, v_peak: Real, most: Sequence[Real]) -> Test:
        """False if the block surely changes no result.

        No product exceeds `reach`, and `most` are the largest scores so far. A weight of 0 does
        not hide a value that is NaN or infinite.
        """
        p = self.problem
        if p.score_factor or p.weight_factor:
            return self.k.test(True)
        bound = reach * abs(p.scale) * 1.01
        bound = ((reach < _HUGE) & (bound < _HUGE)).choose(bound, math.nan)
        is_idle = v_peak < math.inf
        kept = (self.some_kept, self.all_kept) if p.keep else (None,)
        for is_kept, is_future in product(kept, (self.some_future, self.all_future)):
            ceiling = p.score(bound, is_kept, is_future, self.top_bias)
            for largest in most:
                is_idle &= (ceiling.equals(-math.inf) | (ceiling < largest - _WEIGHTLESS)).all()
        return ~is_idle

    def trim(self, reach: Real, v_peak: Real, most: Sequence[Real]) -> None:
        """Leave out the last keys, a run at a time, as far as they surely change no result."""
        k = self.k
        count, least = k.cell(self.count), k.cell(k.integer(_FLAGS))
        is_masked = ~self.all_kept | ~self.is_unbiased | self.some_future
        with k.when(is_masked), k.until(lambda: least.get() - count.get(), 0):
            start = self.left + count.get() - _FLAGS
            run = Block(self.problem, self.b, self.h, self.top, start, k.integer(_FLAGS))
            counts = run.may_count(reach, v_peak, most)
            least.set(counts.choose(count.get(), least.get()))
            count.set(counts.choose(count.get(), count.get() - _FLAGS))
        self.count = count.get()

    def apply(self, scores: Memory, highest: Sequence[Cell[Real]]) -> None:
        """Take the scaled products in `scores` through the other steps, and update `highest`."""
        k, p = self.k, self.problem
        is_plain = self.all_kept & self.is_unbiased & ~self.some_future & ~p.is_bounded
        with k.when(~is_plain | bool(p.score_factor)):
            biases, keeps, factors = map(self._staged, (p.bias, p.keep, p.score_factor))
            for cell in highest:
                cell.set(k.vector(-math.inf))
            with k.loop(0, self.count) as j:
                # Lanes past the last query count as the last query.
                past = self.left + j - self.top
                past = (past < self.height).choose(past, k.width)
                for c, cell in zip(range(0, k.width, k.lanes), highest, strict=True):
                    at = j * k.width + c
                    kept = keeps.vector(at) > 0.0 if p.keep else None
                    bias = biases.vector(at) if p.bias else None
                    factor = factors.vector(at) if p.score_factor else None
                    future = (past - c).lanes_below(k.lanes)
                    score = p.score(scores.vector(at), kept, future, bias, factor)
                    scores.store(at, score)
                    cell.set(cell.get().at_least(score))

    def thin(self, weights: Memory) -> None:
        """Multiply by the weights' factor, once they have been summed."""
        if factors := self._staged(self.problem.weight_factor):
            with self.k.loop(0, self.count * self.k.width, self.k.lanes) as at:
                weights.store(at, weights.vector(at) * factors.vector(at))

    def _staged(self, mask: Memory) -> Memory:
        """The block of a mask that is given, in scratch space, laid out as the scores are."""
        if not mask:
            return mask
        panel = self.k.scratch(KEYS * self.k.width)
        copy_to_panel(self.k, lambda query: self._row(mask, query), self.count, panel)
        return panel

    def _row(self, mask: Memory, query: Int) -> Memory:
        return mask.row(self.b, self.h, self.top + query.min(self.height - 1)).at(self.left)

    @contextmanager
    def _scan(self, mask: Memory, size: int) -> Iterator[tuple[Memory, Int, Test]]:
        """A loop over runs of `size`, which may overlap. The test says whether it runs at all."""
        k = self.k
        can_scan = (self.count >= size) & self.problem.spec.dense
        rows = mask.strides[2].equals(0).choose(k.integer(1), self.height)
        with k.when(can_scan), k.loop(0, rows) as query, k.loop(0, self.count, size) as j:
            yield self._row(mask, query), j.min(self.count - size), can_scan

    def _scan_keep(self) -> tuple[Test, Test]:
        some, every = self.k.cell(self.k.test(False)), self.k.cell(self.k.test(True))
        with self._scan(self.problem.keep, _FLAGS) as (row, j, is_known):
            flags = row.flags(j, _FLAGS)
            some.set(some.get() | flags.any())
            every.set(every.get() & flags.all())
        return some.get() | ~is_known, every.get() & is_known

    def _scan_bias(self) -> tuple[Real, Test]:
        """The largest bias, or NaN; and whether all are zero."""
        k = self.k
        top, peak = k.cell(k.vector(-math.inf)), k.cell(k.vector(0.0))
        with self._scan(self.problem.bias, k.lanes) as (row, j, is_known):
            top.set(top.get().at_least(row.vector(j)))
            peak.set(peak.get().peak(row.vector(j)))
        size = is_known.choose(peak.get().across(Real.peak), math.nan)
        return size.equals(size).choose(top.get().across(Real.at_least), size), size.equals(0.0)
