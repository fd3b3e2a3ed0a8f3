"""A few rows times a weight, where reading the weight is most of the cost.

A task reads its panels as four streams at once, which memory serves faster than one. A weight that
is not packed is read along its own rows, as dot products, and so need not be transposed.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rewrite.kernels.cpu.jit import dots, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int, Real
from rewrite.kernels.cpu.product import Options, Product
from rewrite.kernels.cpu.tile import heights

_STREAMS = 4
_MAX_COLUMNS = 512  # of the weight, in a task
_TASKS_PER_THREAD = 2


def max_rows(dtype: torch.dtype, weight: str) -> int:
    """Beyond this the blocked product is faster. Half precision is widened for each tile anew."""
    return {"packed": 1, "by rows": 32 if dtype == torch.float32 else 12}.get(weight, 0)


def write(k: Builder, spec: Options) -> None:
    p, (tasks,) = Product(k, spec), k.integers("tasks")
    height = max_rows(p.x.dtype, spec.weight)
    sums, panels = k.scratch(height * _MAX_COLUMNS), p.features.ceil_div(p.span)
    with k.tasks(p.blocks * tasks) as number:
        block, task = divmod(number, tasks)
        top, rows = p.enter(block) if spec.grouped else (k.integer(0), p.rows)
        first, stop = panels * task // tasks, panels * (task + 1) // tasks
        if spec.weight == "packed":
            _along_panels(p, p.x.row(p.source(top)), first, stop - first, sums)
        else:
            _along_rows(p, top, rows, first, stop - first, sums)
        with k.loop(first, stop) as panel:
            own, start = sums + (panel - first) * rows * k.width, p.start(panel)
            with k.loop(0, rows * k.width, k.lanes) as at:
                own.store(at, own.vector(at) + start.vector(at % k.width))
            p.finish(own, top, rows, panel * p.span)


def _along_panels(p: Product, x: Memory, first: Int, count: Int, sums: Memory) -> None:
    """For one row. Each quarter of a panel is summed by itself, whichever stream it falls to."""
    k, per_row, columns = p.k, p.weight.per_row, range(0, p.k.width, p.k.lanes)
    size = p.depth // (per_row * _STREAMS)
    quarters = k.scratch(_STREAMS * _MAX_COLUMNS)

    def weights(panel: Int, row: Int, c: int) -> Sequence[Real]:
        vector = p.weight.packed.vector((p.weight.row(first + panel, 0) + row) * k.width + c)
        return dots.halves(vector) if per_row > 1 else [vector]

    with k.loop(0, count) as turn:
        numbers = [turn + count * stream for stream in range(_STREAMS)]
        totals = [(n, c, k.cell(k.vector(0.0))) for n in numbers for c in columns]
        with k.loop(0, size) as i:
            for n, c, total in totals:
                row = n % _STREAMS * size + i
                for at, weight in enumerate(weights(n // _STREAMS, row, c)):
                    total.set(weight.fma(x.scalar(row * per_row + at), total.get()))
        for n, c, total in totals:
            quarters.store(n * k.width + c, total.get())
    with k.loop(0, count) as panel:
        for c in columns:
            parts = [quarters.vector((panel * _STREAMS + n) * k.width + c) for n in range(_STREAMS)]
            total = k.cell(sum(parts[1:], parts[0]))
            with k.loop(size * _STREAMS * per_row, p.depth) as i:
                both = weights(panel, i // per_row, c)
                weight = (i % 2).equals(0).choose(both[0], both[-1])
                total.set(weight.fma(x.scalar(i), total.get()))
            sums.store(panel * k.width + c, total.get())


def _along_rows(p: Product, start: Int, rows: Int, first: Int, count: Int, sums: Memory) -> None:
    k, length = p.k, count * (p.k.width // _STREAMS)
    tile_rows = 3 * k.target.vectors // 2
    # While several tiles work on these rows of the weight, each asks for its share of the next.
    share, ahead = k.integer(k.lanes).ceil_div(rows.ceil_div(tile_rows)), k.cell(k.integer(0))

    def row(number: Int) -> Memory:
        return p.weight.memory.row(p.columns.row(first + number // k.width, number % k.width))

    def tile(height: int, top: Int, numbers: list[Int], weights: list[Memory]) -> None:
        totals = [[k.cell(k.vector(0.0)) for _ in weights] for _ in range(height)]
        sources = [p.x.row(p.source(start + top + r)) for r in range(height)]
        for i, n in k.along(p.depth):
            given = [source.vector(i, n) for source in sources]
            for c, weight in enumerate(weights):
                factor = weight.vector(i, n)
                for vector, own in zip(given, totals, strict=True):
                    own[c].set(vector.fma(factor, own[c].get()))
                if height > 1:
                    weight.prefetch(ahead.get(), nearest=False)
            ahead.set(ahead.get() + share)
        for r, own in enumerate(totals):
            for number, total in zip(numbers, own, strict=True):
                at = (number // k.width * rows + top + r) * k.width + number % k.width
                sums.store(at, total.get().across(Real.__add__))

    with k.loop(0, length) as turn:
        numbers = [turn + length * stream for stream in range(_STREAMS)]
        weights = list(map(row, numbers))
        ahead.set(p.weight.memory.strides[0])
        with k.loop(0, rows, tile_rows) as top:
            for height in heights(k, (rows - top).min(tile_rows), tile_rows):
                tile(height, top, numbers, weights)


def blocking(target: Target, rows: int, features: int, depth: int, gated: bool) -> dict[str, int]:
    panels = -(-features * (1 + gated) // target.width)
    team = threads.team(max(rows, _STREAMS) * panels * target.width * depth)
    least = -(-panels // (_MAX_COLUMNS // target.width))
    tasks = min(team * max(-(-least // team), _TASKS_PER_THREAD), panels)
    return dict(rows=rows, features=features, depth=depth, tasks=tasks, threads=team)
