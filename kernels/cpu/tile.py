"""The register tile: the inner loop of `linear`, `conv` and both of attention's products."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from rewrite.kernels.cpu.jit import dots
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.dots import Dot
from rewrite.kernels.cpu.jit.functions import transposed
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int, Real, Test

ROWS = 6
"""With 2 vectors across, the sums fill 12 of 16 registers; with 4 across, 24 of 32."""
_UNROLL = 4

Fetch = Callable[[int], None]
"""It may prefetch. A tile calls it for each word, with its number of rows."""


def fixed_tile(
    k: Builder,
    rows: int,
    depth: Int | int,
    scalar: Callable[[int, Int], Real],
    panel: Memory | Callable[[Int, int], Real],
    fetch: Fetch | None = None,
    dot: Dot = dots.FLOATS,
) -> Iterator[tuple[int, int, Real]]:
    """The sums over i of the words `scalar(row, i)` times `panel[i]`, as (row, column, vector).

    `panel` is `depth` rows of `k.width` words, or gives the vector at a row and column.
    """
    columns = range(0, k.width, k.lanes)
    if rows == ROWS:
        k.free_registers()
    sums = {(r, c): k.cell(k.vector(0.0)) for r in range(rows) for c in columns}

    def step(i: Int) -> None:
        vectors = {
            c: panel(i, c) if callable(panel) else panel.vector(i * k.width + c) for c in columns
        }
        if fetch:
            fetch(rows)
        for part in range(dot.parts):
            for r in range(rows):
                factor = k.vector(scalar(r, i))
                for c in columns:
                    sums[r, c].set(dot.add(factor, vectors[c], sums[r, c].get(), part))

    depth, unrolled = k.integer(depth), k.integer(0)
    # A shorter tile runs once for each edge, and is not worth the code.
    if rows == ROWS and dot.parts == 1:
        unrolled = depth - depth % _UNROLL
        with k.loop(0, unrolled, _UNROLL) as i:
            for ahead in range(_UNROLL):
                step(i + ahead)
    with k.loop(unrolled, depth) as i:
        step(i)
    return ((r, c, cell.get()) for (r, c), cell in sums.items())


def heights(k: Builder, rows: Int, most: int = ROWS) -> Iterator[int]:
    """The body is written for each height, and runs for the one that `rows` is."""
    for height in range(most, 0, -1):
        with k.when(rows.equals(height)):
            yield height


def tile(
    k: Builder,
    rows: Int,
    depth: Int,
    left: Memory,
    panel: Memory,
    fetch: Fetch | None = None,
    dot: Dot = dots.FLOATS,
    is_ordinary: Test | None = None,
) -> Iterator[tuple[Int | int, int, Real]]:
    """The same for up to `ROWS` rows of `left`. Pairs that are not ordinary take the twin."""
    if dot.element == torch.bfloat16 and is_ordinary is not None:
        with k.when(~is_ordinary), k.loop(0, rows) as row:
            scalar = left.row(row).scalar
            sums = fixed_tile(k, 1, depth, lambda _, i: scalar(i), panel, fetch, dots.PAIRS)
            yield from ((row, c, total) for _, c, total in sums)
        rows = is_ordinary.choose(rows, 0)
    for height in heights(k, rows):
        yield from fixed_tile(
            k, height, depth, lambda r, i: left.row(r).scalar(i), panel, fetch, dot
        )


def copy_row(k: Builder, source: Memory, size: Int | int, target: Memory) -> None:
    """Copy into scratch space, as floats or as they are, and clear the rest of the last vector."""
    if target.dtype == torch.float32:
        for i, count in k.along(size):
            target.store(i, source.vector(i, count))
    else:
        for i, n in k.along(size, source.per_word):
            target.store_words(i, source.words(i, n))


def copy_to_panel(
    k: Builder,
    source: Callable[[Int], Memory],
    size: Int | int,
    panel: Memory,
    as_words: Callable[[Real], Real] | None = None,
) -> None:
    """Make each row `source(c)` column c of `panel`, whose depth is rounded up to a vector.

    Elements become floats. With `as_words`, whole words are taken, and go through that.
    """
    size = k.integer(size)
    with k.loop(0, k.width, k.lanes) as column:
        rows = [source(column + lane) for lane in range(k.lanes)]
        per_word = rows[0].per_word if as_words else 1
        for i, n in k.along(size, per_word):
            given = [as_words(row.words(i, n)) if as_words else row.vector(i, n) for row in rows]
            for lane, vector in enumerate(transposed(given)):
                panel.store((i // per_word + lane) * k.width + column, vector)


def pair_up(k: Builder, panel: Memory, size: Int, factor: Real | None = None) -> None:
    """Round a panel of floats to pairs, in place. It needs room for one row more."""
    for c in range(0, k.width, k.lanes):
        panel.store(size * k.width + c, k.vector(0.0))
    with k.loop(0, size.ceil_div(2) * k.width, k.width) as at:
        for c in range(0, k.width, k.lanes):
            both = (panel.vector(2 * at + row + c) for row in (0, k.width))
            panel.store(at + c, dots.paired(*(x if factor is None else x * factor for x in both)))


def peak_of(k: Builder, pairs: Memory, words: Int) -> Real:
    """The largest magnitude among some pairs."""
    peak = k.cell(k.vector(0.0))
    for i, n in k.along(words):
        peak.set(dots.peak_of_pairs(peak.get(), pairs.vector(i, n)))
    return peak.get().across(Real.peak)
