"""The register tile: the inner loop of `linear`, `conv` and both of attention's products."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import transposed
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int, Real

ROWS = 6
"""With 2 vectors across, the sums fill 12 of 16 registers; with 4 across, 24 of 32."""
_UNROLL = 4


def tile(
    k: Builder,
    rows: int,
    depth: Int | int,
    scalar: Callable[[int, Int], Real],
    panel: Memory | Callable[[Int, int], Real],
    beside: Callable[[], None] | None = None,
) -> Iterator[tuple[int, int, Real]]:
    """The sums over i of `scalar(row, i) * panel[i]`, as (row, column, vector).

    `panel` is `depth` rows of `k.width` elements, or gives the vector at a row and column.
    `beside()` may prefetch at each step.
    """
    columns = range(0, k.width, k.lanes)
    sums = {(r, c): k.cell(k.vector(0.0)) for r in range(rows) for c in columns}

    def step(i: Int) -> None:
        vectors = {
            c: panel(i, c) if callable(panel) else panel.vector(i * k.width + c) for c in columns
        }
        if beside:
            beside()
        for r in range(rows):
            factor = k.vector(scalar(r, i))
            for c in columns:
                sums[r, c].set(factor.fma(vectors[c], sums[r, c].get()))

    depth, unrolled = k.integer(depth), k.integer(0)
    if rows == ROWS:  # a shorter tile runs once for each edge, and is not worth the code
        unrolled = depth - depth % _UNROLL
        with k.loop(0, unrolled, _UNROLL) as i:
            for ahead in range(_UNROLL):
                step(i + ahead)
    with k.loop(unrolled, depth) as i:
        step(i)
    return ((r, c, cell.get()) for (r, c), cell in sums.items())


def for_each_height(k: Builder, rows: Int, body: Callable[[int], None]) -> None:
    """Call the `body` that is built for `rows`, which is from 1 to `ROWS`."""
    for height in range(ROWS, 0, -1):
        with k.when(rows.equals(height)):
            body(height)


def copy_row(k: Builder, source: Memory, size: Int | int, target: Memory) -> None:
    """Copy into scratch space, and clear the rest of the last vector."""
    k.along(size, lambda i, count: target.store(i, source.vector(i, count)))


def copy_to_panel(
    k: Builder, source: Callable[[Int], Memory], size: Int | int, panel: Memory
) -> None:
    """Make each row `source(c)` column c of `panel`, whose depth is rounded up to a vector."""
    size = k.integer(size)
    with k.loop(0, k.width, k.lanes) as column:
        rows = [source(column + lane) for lane in range(k.lanes)]

        def square(i: Int, count: Int | None) -> None:
            for lane, vector in enumerate(transposed([row.vector(i, count) for row in rows])):
                panel.store((i + lane) * k.width + column, vector)

        k.along(size, square)
