"""Attention for many queries, a block of keys at a time, with a running softmax.

Queries lie along the lanes, in panels as wide as the register tile. So the softmax needs no
shuffles, and both products are the tile with keys or values as its scalars. Where bfloat16 goes in
pairs, the weights are rounded to it, as in PyTorch's kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

from torch import Tensor

from rewrite.kernels.cpu.attention import decoding, scores
from rewrite.kernels.cpu.attention.masks import Block
from rewrite.kernels.cpu.attention.scores import KEYS, MIN_ROOM, Options, Problem, Steps, origin
from rewrite.kernels.cpu.jit import dots, operands, threads
from rewrite.kernels.cpu.jit.builder import Builder, Cell
from rewrite.kernels.cpu.jit.functions import ABREAST, abreast, exp, transposed
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import LINE, Memory
from rewrite.kernels.cpu.jit.values import Int, Real, Test
from rewrite.kernels.cpu.live import clear
from rewrite.kernels.cpu.tile import ROWS, copy_to_panel, pair_up, tile
from rewrite.kernels.unsupported import Unwritten

MAX_HEAD_WIDTH = 1024
_MAX_FLOATS = 1 << 14  # of the queries of one task
_TASKS_PER_THREAD = 4


def _most_panels(spec: Options, width: int) -> int:
    return max(_MAX_FLOATS // spec.room // width, 1)


class _Panel:
    """The state of `k.width` queries: themselves, their results, largest scores and totals."""

    def __init__(self, k: Builder, spec: Options, start: Memory) -> None:
        self.q, self.mixed = start, start + (spec.room + 1) * k.width
        self.most = self.mixed + spec.room * k.width
        self.total, self.reach = self.most + k.width, self.most + 2 * k.width
        self._live = self.reach + 1

    def set_live(self, is_live: Test) -> None:
        self._live.store(0, is_live.choose(self._live.scalar().like(1.0), 0.0))

    def is_live(self) -> Test:
        return self._live.scalar() > 0.0

    @staticmethod
    def size(k: Builder, spec: Options) -> int:
        return (2 * spec.room + 4) * k.width


class _Kernel:
    """Writes the kernel. A task takes some panels of one head's queries through all the keys."""

    def __init__(self, k: Builder, spec: Options) -> None:
        self.k, self.spec, self.problem = k, spec, Problem(k, spec)
        self.out, self.live = k.tensors("out live?", rank=4)
        # Weights are only normalised at the end. One side is scaled so that no sum can overflow.
        (self.headroom,) = k.reals("headroom")
        self.shrunk = 1.0 / self.headroom
        self.columns, self.dot = (
            range(0, k.width, k.lanes),
            dots.for_dtype(k.target, self.out.dtype),
        )
        self.in_pairs = self.dot is not dots.FLOATS
        self.pitch = spec.room + LINE // 4  # so that a column is spread over the cache's sets
        self.keys, self.values = (k.scratch(KEYS * self.pitch).matrix(self.pitch) for _ in range(2))
        self.scores, self.shrink = k.scratch((KEYS + 1) * k.width), k.scratch(k.width)

    def write(self) -> None:
        k, p, spec = self.k, self.problem, self.spec
        (blocks,), size = k.integers("blocks"), _Panel.size(k, spec)
        states, panels = k.scratch(_most_panels(spec, k.width) * size), p.queries.ceil_div(k.width)
        with k.tasks() as task:
            head, block = divmod(task, blocks)
            b, h = divmod(head, p.heads)
            first, stop = panels * block // blocks, panels * (block + 1) // blocks
            keys, values = p.k.row(b, h // p.k_ratio), p.v.row(b, h // p.v_ratio)

            def panel(i: Int) -> _Panel:
                return _Panel(k, spec, states + (i - first) * size)

            with k.loop(first, stop) as i:
                panel(i).set_live(is_live := self._has_live_row(b, h, i * k.width))
                with k.when(is_live):
                    self._start(panel(i), b, h, i * k.width)
            with k.loop(0, p.keys, KEYS) as left:
                count = (p.keys - left).min(KEYS)
                k_peak = self._gather_keys(keys + left * p.k.strides[2], count)
                v_peak = self._gather_values(values + left * p.v.strides[2], count)
                is_last = left + count >= p.keys
                after = is_last.choose(h + 1, h), (~is_last).choose(left + count, 0)
                fetch = self._prefetcher(b, *after, (stop - first) * count.ceil_div(ROWS))
                with k.loop(first, stop) as i, k.when(panel(i).is_live()):
                    state, masks = panel(i), Block(p, b, h, i * k.width, left, count)
                    most = [state.most.vector(c) for c in self.columns]
                    bounds = state.reach.scalar() * k_peak, v_peak, most
                    with k.when(masks.may_count(*bounds)):
                        masks.trim(*bounds)
                        highest = self._score(state, masks.count, k_peak, fetch)
                        masks.apply(self.scores, highest)
                        self._weigh(state, masks.count, highest)
                        masks.thin(self.scores)
                        self._mix(state, masks.count, v_peak)
            with k.loop(first, stop) as i:
                with k.when(panel(i).is_live()):
                    self._finish(panel(i), b, h, i * k.width)
                with k.when(~panel(i).is_live()), self._queries(i * k.width) as query:
                    clear(k, self.out.row(b, h, query), p.v_width)

    def _queries(self, top: Int) -> AbstractContextManager[Int]:
        return self.k.loop(top, (top + self.k.width).min(self.problem.queries))

    def _has_live_row(self, b: Int, h: Int, top: Int) -> Test:
        found = self.k.cell(self.k.test(not self.live))
        if self.live:
            with self._queries(top) as query:
                found.set(found.get() | ~self.live.row(b, h, query).integer(0).equals(0))
        return found.get()

    def _start(self, state: _Panel, b: Int, h: Int, top: Int) -> None:
        k, p = self.k, self.problem
        # Lanes past the last query repeat it.
        copy_to_panel(k, lambda c: p.q.row(b, h, (top + c).min(p.queries - 1)), p.width, state.q)
        with k.loop(0, p.v_width.ceil_div(k.lanes) * k.lanes * k.width, k.width) as i:
            for c in self.columns:
                state.mixed.store(i + c, k.vector(0.0))
        sizes = [k.cell(k.vector(0.0)) for _ in self.columns]
        with k.loop(0, p.width * k.width, k.width) as i:
            for c, size in zip(self.columns, sizes, strict=True):
                scaled = state.q.vector(i + c) * p.q_scale
                state.q.store(i + c, scaled)
                size.set(size.get() + abs(scaled))
        if self.in_pairs:
            pair_up(k, state.q, p.width)
        # No product exceeds this times the largest element of the key.
        state.reach.store(0, reduce(Real.peak, (size.get() for size in sizes)).across(Real.peak))
        for c in self.columns:
            state.most.store(c, k.vector(-math.inf))
            state.total.store(c, k.vector(0.0))

    def _gather_keys(self, first: Memory, count: Int) -> Real:
        """Copy a block into scratch space. Gives its largest magnitude."""
        k, p, peak = self.k, self.problem, self.k.cell(self.k.vector(0.0))
        with k.loop(0, count) as j:
            row, target = first + j * p.k.strides[2], self.keys.row(j)
            for i, rest in k.along(p.width, self.dot.per_word):
                words = row.words(i, rest) if self.in_pairs else row.vector(i, rest)
                peak.set((dots.peak_of_pairs if self.in_pairs else Real.peak)(peak.get(), words))
                target.store(i // self.dot.per_word, words)
        return peak.get().across(Real.peak)

    def _gather_values(self, first: Memory, count: Int) -> Real:
        """The same. A pair is one element of two neighbouring values."""
        k, p, peak = self.k, self.problem, self.k.cell(self.k.vector(0.0))
        per_word, stride = self.dot.per_word, p.v.strides[2]
        with k.loop(0, count, per_word) as j:
            rows = [first + (j + n).min(count - 1) * stride for n in range(per_word)]
            for i, rest in k.along(p.v_width):
                vectors = [row.vector(i, rest) for row in rows]
                vectors[1:] = ((j + 1 < count).choose(second, 0.0) for second in vectors[1:])
                peak.set(reduce(Real.peak, vectors, peak.get()))
                words = dots.joined(*vectors) if self.in_pairs else vectors[0] * self.shrunk
                self.values.store(j // per_word * self.pitch + i, words)
        return peak.get().across(Real.peak)

    def _prefetcher(self, b: Int, h: Int, left: Int, calls: Int) -> Callable[[], None]:
        """Each of so many calls asks for its share of the next block of keys and values."""
        k, p = self.k, self.problem
        keys, values = p.k.row(b, h // p.k_ratio, left), p.v.row(b, h // p.v_ratio, left)
        count, done = (p.keys - left).min(KEYS), k.cell(k.integer(0))
        share = count.ceil_div(calls)

        def fetch() -> None:
            stop, line = (done.get() + share).min(count), LINE // p.k.dtype.itemsize
            with k.loop(done.get(), stop) as j, k.loop(0, p.width, line) as i:
                keys.prefetch(j * p.k.strides[2] + i, nearest=False)
                values.prefetch(j * p.v.strides[2] + i, nearest=False)
            done.set(done.get() + share)

        return fetch

    def _score(
        self, state: _Panel, count: Int, peak: Real, fetch: Callable[[], None]
    ) -> list[Cell[Real]]:
        """The scaled products, into `scores`. Gives the largest of each query."""
        k, p, words = self.k, self.problem, self.problem.width.ceil_div(self.dot.per_word)
        highest = [k.cell(k.vector(-math.inf)) for _ in self.columns]
        # What is flushed here changes no weight, unless the scale is vast.
        is_ordinary = reduce(Real.peak, (peak, state.reach.scalar(), p.scale)) < dots.ORDINARY[1]
        with k.loop(0, count, ROWS) as j:
            fetch()
            keys, rows = self.keys.row(j), (count - j).min(ROWS)
            for r, c, product in tile(k, rows, words, keys, state.q, None, self.dot, is_ordinary):
                score, cell = product * p.scale, highest[c // k.lanes]
                self.scores.store((j + r) * k.width + c, score)
                cell.set(cell.get().at_least(score))
        return highest

    def _weigh(self, state: _Panel, count: Int, highest: list[Cell[Real]]) -> None:
        """Turn `scores` into weights, and note in `shrink` what that does to earlier weights."""
        k, origins = self.k, {}
        for c, cell in zip(self.columns, highest, strict=True):
            most = state.most.vector(c).at_least(cell.get())
            origins[c] = origin(most)
            self.shrink.store(c, exp(state.most.vector(c) - origins[c]))
            state.most.store(c, most)
        totals = {c: k.cell(k.vector(0.0)) for c in self.columns}
        for c in self.columns:  # a step may take in one row more
            self.scores.store(count * k.width + c, k.vector(-math.inf))
        places = range(0, ABREAST * k.lanes, k.lanes)
        with k.loop(0, count * k.width, ABREAST * k.lanes) as j:
            below = [self.scores.vector(j + at) - origins[at % k.width] for at in places]
            for at, weight in zip(places, abreast(exp, below, k.lanes), strict=True):
                self.scores.store(j + at, weight)
                totals[at % k.width].set(totals[at % k.width].get() + weight)
        for c, total in totals.items():
            state.total.store(c, state.total.vector(c).fma(self.shrink.vector(c), total.get()))

    def _mix(self, state: _Panel, count: Int, peak: Real) -> None:
        k, p, words = self.k, self.problem, count.ceil_div(self.dot.per_word)
        if self.in_pairs:
            pair_up(k, self.scores, count, self.shrunk)
        by_columns, is_ordinary = self.values.matrix(1, self.pitch), dots.is_ordinary(peak)
        with k.loop(0, p.v_width, ROWS) as top:
            rows, mixed = (p.v_width - top).min(ROWS), state.mixed + top * k.width
            values, weights = by_columns.row(top), self.scores
            for r, c, total in tile(k, rows, words, values, weights, None, self.dot, is_ordinary):
                at = r * k.width + c
                mixed.store(at, mixed.vector(at).fma(self.shrink.vector(c), total))

    def _finish(self, state: _Panel, b: Int, h: Int, top: Int) -> None:
        k, p, lanes = self.k, self.problem, range(self.k.lanes)
        sinks = self.shrink if p.sink else None  # that space is free by now
        if sinks is not None:
            with k.loop(0, k.width) as c:
                sinks.store(c, p.sink.row(b, h, (top + c).min(p.queries - 1)).scalar())
        with k.loop(0, (p.queries - top).min(k.width), k.lanes) as c:
            sink = None if sinks is None else sinks.vector(c)
            share = p.over(state.total.vector(c), state.most.vector(c), sink) * self.headroom
            # Lanes past the last query hold its result, and store it again.
            rows = [self.out.row(b, h, (top + c + lane).min(p.queries - 1)) for lane in lanes]
            with k.loop(0, p.v_width, k.lanes) as i:
                mixed = [state.mixed.vector((i + lane) * k.width + c) * share for lane in lanes]
                for row, vector in zip(rows, transposed(mixed), strict=True):
                    row.store(i, vector, p.v_width - i)


def write(k: Builder, spec: Options) -> None:
    _Kernel(k, spec).write()


def _blocking(spec: Options, width: int, out: Tensor, keys: int) -> dict[str, Any]:
    heads, panels = math.prod(out.shape[:2]), -(-out.shape[2] // width)
    team = threads.team(heads * panels * width * keys * 2 * out.shape[3])
    blocks = -(-panels // _most_panels(spec, width))
    if team > 1:
        blocks = min(max(blocks, -(-team * _TASKS_PER_THREAD // heads)), panels)
    return dict(blocks=blocks, tasks=heads * blocks, threads=team)


def launch(
    planner: Planner,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    steps: Steps,
    order: Sequence[int],
    **masks: Any,
) -> Tensor:
    """For q `[B, H, L, E]` and so on, of rank 4 or less. `order` is that of the result's axes.

    `masks` are bias, keep, the `Extras` and live. They broadcast, and k and v may be grouped.
    """
    if (widest := max(q.shape[-1], v.shape[-1])) > MAX_HEAD_WIDTH:
        raise Unwritten(f"heads may be up to {MAX_HEAD_WIDTH} wide")
    result = planner.empty((*q.shape[:-1], v.shape[-1]), q.dtype, order)
    batch, heads, queries, _ = shape = (1, 1, *result.shape)[-4:]
    if steps.causal and steps.keep_adds:  # PyTorch's function leaves a cache's tail unread
        k, v = k[..., :queries, :], v[..., :queries, :]
    q, out, keys = q.expand(batch, heads, -1, -1), result.expand(shape), k.shape[-2]
    k, v = (x.expand(batch, x.shape[-3] if x.dim() > 2 else 1, -1, -1) for x in (k, v))
    tensors = dict(masks, q=q, k=k, v=v)
    for name, mask in masks.items():
        if mask is not None:
            tensors[name] = mask.expand(*shape[:3], 1 if name in ("sink", "live") else keys)
    live, room = tensors.pop("live"), max(1 << (widest - 1).bit_length(), MIN_ROOM)
    spec = Options(room, operands.are_dense(*tensors.values()), bool(steps.cap))
    # All are built now, so that no later length waits for the compiler.
    many = planner.kernel(write, spec, **tensors, out=out, live=live)
    few, numbers = decoding.launcher(planner, spec, out, **tensors), scores.describe(steps, q, k, v)
    if queries < min(planner.target.lanes, keys / 4):
        few(**numbers)
    else:
        numbers["headroom"] = 2.0 ** keys.bit_length()
        many(**numbers, **_blocking(spec, planner.target.width, out, keys))
    return result
