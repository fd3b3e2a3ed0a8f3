"""A blocked matrix product with an epilogue: the body of `linear` and of `conv`.

A task computes a block of the result. For each step along the depth, it gathers its rows of the
left operand into scratch space, and sweeps the register tile over them once for each panel of
the weight. The two kernels differ only in how they gather.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit import operands, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import ABREAST, abreast, activation
from rewrite.kernels.cpu.jit.memory import LINE, Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int, Real, Test
from rewrite.kernels.cpu.tile import ROWS, copy_to_panel, for_each_height, tile

MAX_ROWS, MAX_COLUMNS, MAX_DEPTH = 96, 512, 768
# Elements gathered at once. With two panels, they fit in the smallest second-level cache in use.
_MAX_GATHERED, _MAX_IN_A_PANEL = 60 * MAX_DEPTH, 32 * MAX_DEPTH
# Room for a vector past the end, which also puts the rows of a tile in different cache sets.
_PITCH = MAX_DEPTH + 16
_TASKS_PER_THREAD = 8
_WORTH_A_GATHER = 192  # columns

Gather = Callable[[Int, Int, Int, Int, Callable[[Int], Memory]], None]
"""`gather(top, height, front, size, rows)` copies a block of the left operand to `rows(0)` on."""


class Specialization(NamedTuple):
    """All that one build is specialised on. No size is part of it."""

    dtype: torch.dtype
    weight: Literal["packed", "by rows", "by columns"]
    activation: str
    gated: bool
    bias: bool
    factor: bool
    residual: bool
    residual_first: bool = False
    """Whether the residual is added before the activation."""
    slope: float = 0.01
    normalized: bool = False
    """Whether the sums are first scaled and shifted, by float32 vectors for factor and bias."""
    listed: bool = False
    """Whether only some rows are computed, which `live.listed` has found."""


def epilogue(k: Builder, spec: Specialization) -> list[Memory]:
    """Declares bias, factor, residual and result."""
    terms = torch.float32 if spec.normalized else spec.dtype
    return [k.tensor(dtype) for dtype in (terms, terms, spec.dtype, spec.dtype)]


def pack(weight: Tensor, gated: bool, target: Target) -> Tensor:
    """A matrix `[N, K]` as panels `[N / width, K, width]`, filled up with zeros.

    A gated panel holds a run of gates, and then the values that those multiply.
    """
    parts = weight.detach().chunk(2) if gated else (weight.detach(),)
    (features, depth), span = parts[0].shape, target.width // len(parts)
    whole, rest = divmod(features, span)
    panels = operands.on_huge_pages(weight.new_empty(whole + bool(rest), depth, target.width))
    panels[whole:] = 0
    for part, place in zip(parts, panels.split(span, 2), strict=True):
        place[:whole] = part[: whole * span].unflatten(0, (whole, span)).mT
        place[whole:, :, :rest] = part[whole * span :].T
    return panels


def unpack(panels: Tensor, features: int, gated: bool) -> Tensor:
    """The matrix of this many rows that was packed."""
    parts = panels.chunk(1 + gated, 2)
    return torch.cat([part.mT.flatten(0, 1)[: features // len(parts)] for part in parts])


def blocking(target: Target, rows: int, features: int, depth: int, gated: bool) -> dict[str, int]:
    """The numbers that `Product` takes for these sizes, less the strides."""
    tiles, panels = -(-rows // ROWS), -(-features * (1 + gated) // target.width)
    team = threads.team(tiles * ROWS * panels * target.width * depth)
    steps = -(-depth // min(MAX_DEPTH, _MAX_IN_A_PANEL // target.width))
    step = -(-depth // (16 * steps)) * 16
    down = -(-tiles // (min(MAX_ROWS, _MAX_GATHERED // step) // ROWS))
    across = -(-panels // (MAX_COLUMNS // target.width))
    wanted = team * _TASKS_PER_THREAD if team > 1 else 1
    while down * across % team and down * across < wanted and (down < tiles or across < panels):
        # A shorter block reads the weight more often, and a narrower one gathers more often.
        if across == panels or (down < tiles and rows / down > panels * target.width / across):
            down += 1
        else:
            across += 1
    # Finer tasks even out the threads. They cost nothing if gathered rows serve several in a row.
    narrowest = _WORTH_A_GATHER // target.width if steps > 1 else 1
    across *= max(min(-(-wanted // (down * across)), panels // (across * narrowest)), 1)
    sizes = dict(rows=rows, features=features, depth=depth, step=step)
    return dict(sizes, down=down, across=across, tasks=down * across, threads=team)


class Sweep(NamedTuple):
    """The gathered rows of a block, times one panel."""

    gathered: Memory
    top: Int
    height: Int
    panel: Int
    front: Int
    size: Int
    sums: Memory
    kept: Int
    """The distance between the rows of `sums`, from one tile to the next."""
    after: Int
    """The row of the packed weight at which the next sweep starts."""


class Product:
    """Declares weight, bias, factor, residual, result and any list of rows. Writes the kernel."""

    def __init__(
        self,
        k: Builder,
        spec: Specialization,
        stored: torch.dtype | None = None,
        packed_row: int = 0,
    ) -> None:
        self.k, self.spec = k, spec
        self.weight = k.tensor(stored or spec.dtype)
        self.packed_row = packed_row or k.width
        """Elements of the weight in one row of a panel."""
        self.bias, self.factor, self.residual, self.out = epilogue(k, spec)
        self.rows, self.features, self.depth = k.integers("rows features depth")
        self.weight_stride, self.factor_stride, self.residual_stride = k.integers(
            "weight_stride factor_stride residual_stride"
        )
        self.span = k.width // (1 + spec.gated)
        """Columns of the result that one panel gives."""
        self._all_rows = self.rows
        if spec.listed:
            self._list = k.tensor(torch.int64)
            self.rows = self._list.integer(0)

    def row(self, number: Int) -> Int:
        """Where one of the rows that are computed lies in the tensors."""
        return self._list.integer((number + 1).min(self.rows)) if self.spec.listed else number

    def write(self, gather: Gather, preview: Callable[[Int, Int], Memory] | None = None) -> None:
        """`preview(row, front)` is where `gather` will read, so that it can be asked for early."""
        k, depth = self.k, self.depth
        down, across, step = k.integers("down across step")
        gathered, sums = k.scratch(MAX_ROWS * _PITCH), k.scratch(MAX_ROWS * MAX_COLUMNS)
        tiles, panels = self.rows.ceil_div(ROWS), self.features.ceil_div(self.span)
        if self.spec.listed:  # fewer blocks, and no shorter ones
            (team,) = k.integers("threads")
            fewer = (down * tiles).ceil_div(self._all_rows.ceil_div(ROWS))
            down = (fewer.ceil_div(team) * team).min(down).min(tiles)
        is_deep, held = depth > step, k.cell(k.integer(-1))
        # Sums that need no keeping all take the same place, which stays in the cache.
        kept = is_deep.choose(k.integer(k.width), 0)
        with k.tasks(down * across) as task:
            i, j = divmod(task, across)
            top = tiles * i // down * ROWS
            height = (tiles * (i + 1) // down * ROWS).min(self.rows) - top
            first, stop = panels * j // across, panels * (j + 1) // across
            ends_row = (j + 1).equals(across)
            with k.loop(0, depth, step) as front:
                size, goes_on = (depth - front).min(step), front + step < depth
                with k.when(is_deep | ~held.get().equals(top)):
                    gather(top, height, front, size, lambda row: gathered + row * _PITCH)
                next_top = (goes_on | ~ends_row).choose(top, top + height)
                next_front = goes_on.choose(front + step, 0)
                next_first = goes_on.choose(first, (~ends_row).choose(stop, 0))
                line = LINE // self.spec.dtype.itemsize
                share = (is_deep | ends_row).choose(step.ceil_div((stop - first) * line) * line, 0)

                def fetch_rows(panel: Int, row: Int) -> None:
                    if preview:
                        start = (panel - first) * share
                        with k.loop(start, (start + share).min(step), line) as at:
                            for r in range(ROWS):
                                ahead = self.row(next_top + row + r)
                                preview(ahead, next_front).prefetch(at, nearest=False)

                with k.loop(first, stop) as panel:
                    after = (panel + 1 < stop).choose(
                        (panel + 1) * depth + front, next_first * depth + next_front
                    )
                    place = sums + (panel - first) * height * kept
                    sweep = Sweep(gathered, top, height, panel, front, size, place, kept, after)
                    self._sweep(sweep, fetch_rows)
            held.set(top)

    def _sweep(self, sweep: Sweep, fetch_rows: Callable[[Int, Int], None]) -> None:
        gathered, top, height, panel, front, size, sums, kept, after = sweep
        k, column = self.k, panel * self.span
        weights, start = self._panel(panel, front, size), self.start(column)
        is_first, is_last = front.equals(0), (front + size).equals(self.depth)
        # Each tile asks for its share of the next panel, so that memory works while the sums do.
        hints = -(-self.packed_row * self.weight.dtype.itemsize // (2 * LINE))
        share = k.integer(self.packed_row).ceil_div(height.ceil_div(ROWS) * hints)
        ahead = k.cell(after * self.packed_row)

        def fetch_weights() -> None:
            for _ in range(hints):
                self.weight.prefetch(ahead.get(), nearest=False)
                ahead.set(ahead.get() + share)

        with k.loop(0, height, ROWS) as row:
            count, here = (height - row).min(ROWS), sums + row * kept
            fetch_rows(panel, row)
            with k.when(is_last), k.loop(0, count) as r:
                self._prefetch(self.row(top + row + r), column)

            def add(rows: int, skip: Int | int, depth: Int, part: Any, is_new: Test) -> None:
                left = gathered + (row * _PITCH + skip)
                before, pitch = here.unless(is_new, start), is_new.choose(k.integer(0), k.width)
                beside = fetch_weights if self.spec.weight == "packed" else None
                for r, c, total in tile(
                    k, rows, depth, lambda r, i: left.scalar(i + r * _PITCH), part, beside
                ):
                    here.store(r * k.width + c, total + before.vector(pitch * r + c))

            for_each_height(
                k, count, lambda rows: self.accumulate(sweep, weights, partial(add, rows), is_first)
            )
            with k.when(is_last):
                self.finish(here, top + row, count, column)

    def accumulate(
        self, sweep: Sweep, panel: Memory, add: Callable[..., None], is_first: Test
    ) -> None:
        """`add(skip, depth, weights, is_new)` adds a stretch of the sweep to the sums of a tile."""
        add(0, sweep.size, panel, is_first)

    def source(self, column: Int, place: Int | int) -> tuple[Int, Int]:
        """The result's column for a place in a panel, and where that half of the weight starts."""
        half, offset = divmod(self.k.integer(place), self.span)
        return column + offset, half * self.features

    def _panel(self, panel: Int, front: Int, size: Int) -> Memory:
        k, column = self.k, panel * self.span
        if self.spec.weight == "packed":
            return self.weight + (panel * self.depth + front) * self.packed_row
        staged = k.scratch(MAX_DEPTH * k.width)

        def row(place: Int) -> Memory:
            feature, half = self.source(column, place)
            return self.weight + (
                (half + feature.min(self.features - 1)) * self.weight_stride + front
            )

        if self.spec.weight == "by rows":
            copy_to_panel(k, row, size, staged)
        else:
            with k.loop(0, size) as i:
                line = self.weight + (front + i) * self.weight_stride
                self._copy_across(line, column, staged + i * k.width)
        return staged

    def _copy_across(self, line: Memory, column: Int, target: Memory) -> None:
        for place in range(0, self.k.width, self.k.lanes):
            feature, half = self.source(column, place)
            target.store(place, line.vector(half + feature, self.features - feature))

    def start(self, column: Int) -> Memory:
        """What each row of a panel's sums starts from."""
        start = self.k.scratch(self.k.width)
        if self.spec.bias:
            self._copy_across(self.bias, column, start)
        else:
            for place in range(0, self.k.width, self.k.lanes):
                start.store(place, self.k.vector(0.0))
        return start

    def _prefetch(self, row: Int, column: Int) -> None:
        for offset in range(0, self.span, LINE // self.spec.dtype.itemsize):
            self.out.prefetch(row * self.features + column + offset, write=True)
            if self.spec.factor:
                self.factor.prefetch(row * self.factor_stride + column + offset)
            if self.spec.residual:
                self.residual.prefetch(row * self.residual_stride + column + offset)

    def finish(self, sums: Memory, top: Int, rows: Int, column: Int) -> None:
        """The epilogue of one tile."""
        k, spec, places = self.k, self.spec, range(0, self.span, self.k.lanes)
        activate = activation(spec.activation, spec.slope)
        is_cheap = spec.activation in ("none", "relu")

        def operand(tensor: Memory, stride: Int, r: Int, place: int) -> Real:
            return (tensor + self.row(top + r) * stride).vector(
                column + place, self.features - column - place
            )

        def before_activation(r: Int, place: int) -> Real:
            y, nowhere = sums.vector(r * k.width + place), k.integer(0)
            if spec.normalized:
                y = y.fma(*(operand(term, nowhere, r, place) for term in (self.factor, self.bias)))
            if spec.residual and spec.residual_first:
                return y + operand(self.residual, self.residual_stride, r, place)
            return y

        if not is_cheap:
            together = max(n for n in (1, 2) if n * len(places) <= ABREAST)
            with k.loop(0, rows, together) as r:
                where = [
                    ((r + n).min(rows - 1), place) for n in range(together) for place in places
                ]
                results = abreast(activate, [before_activation(*at) for at in where], k.lanes)
                for (row, place), y in zip(where, results, strict=True):
                    sums.store(row * k.width + place, y)
        with k.loop(0, rows) as r:
            for place in places:
                at = r * k.width + place
                y = activate(before_activation(r, place)) if is_cheap else sums.vector(at)
                if spec.gated:
                    y *= sums.vector(at + self.span)
                if spec.factor:
                    y *= operand(self.factor, self.factor_stride, r, place)
                if spec.residual and not spec.residual_first:
                    y += operand(self.residual, self.residual_stride, r, place)
                out = self.out + self.row(top + r) * self.features
                out.store(column + place, y, self.features - column - place)
