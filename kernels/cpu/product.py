"""A blocked matrix product with an epilogue: the body of `linear` and of `conv`.

A task computes a block of the result. For each step along the depth, it gathers its rows of the
left operand into scratch space, and sweeps the register tile over them once for each panel of
the weight. The two kernels differ only in how they gather.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from rewrite.kernels.cpu.jit import dots, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import ABREAST, Activation, abreast
from rewrite.kernels.cpu.jit.memory import LINE, Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int, Real, Test
from rewrite.kernels.cpu.panels import Columns, Layout, Panels
from rewrite.kernels.cpu.tile import ROWS, Fetch, copy_row, pair_up, peak_of, tile

MAX_ROWS, MAX_COLUMNS, MAX_DEPTH = 96, 512, 768  # the depth is in words
# Words gathered at once. With two panels, they fit in the smallest second-level cache in use.
_MAX_GATHERED, _MAX_IN_A_PANEL = 60 * MAX_DEPTH, 32 * MAX_DEPTH
# Room for a vector past the end, which also puts the rows of a tile in different cache sets.
PITCH = MAX_DEPTH + 16
_TASKS_PER_THREAD = 8
_WORTH_A_GATHER = 192  # columns
_LEAD = 32  # rows of a panel


class Options(NamedTuple):
    """What a product is built for, besides the dtypes of its operands."""

    activation: Activation
    gated: bool = False
    weight: Layout = "packed"
    residual_first: bool = False
    """Whether the residual is added before the activation."""
    listed: bool = False
    """Whether only some rows are computed, which `live.listed` or `routing.routed` has found."""
    grouped: bool = False
    """Whether each block of those has a weight and a bias of its own, from a stack."""


def blocking(
    target: Target,
    rows: int,
    features: int,
    depth: int,
    gated: bool,
    dtype: torch.dtype,
    groups: int = 0,
) -> dict[str, int]:
    """The numbers that `Product` takes for these sizes and this left operand."""
    per_word = dots.for_dtype(target, dtype).per_word
    words = -(-depth // per_word)
    tiles, panels = -(-rows // ROWS), -(-features * (1 + gated) // target.width)
    team = threads.team(tiles * ROWS * panels * target.width * words)
    # A panel need stay in the cache only for a second tile.
    steps = -(-words // min(MAX_DEPTH, _MAX_IN_A_PANEL // (target.width if tiles > 1 else 1)))
    step = -(-words // (32 * steps)) * 32  # so that it splits no word of a quantised weight
    height = min(MAX_ROWS, _MAX_GATHERED // step) // ROWS
    down = -(-tiles // height)
    if groups:  # the data decides their blocks
        down = tiles = max(down, min(groups, rows))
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
    sizes = dict(
        rows=rows, features=features, depth=depth, step=step * per_word, height=height * ROWS
    )
    return dict(sizes, down=down, across=across, tasks=down * across, threads=team)


class Sweep(NamedTuple):
    """The gathered rows of a block, times a step of one panel."""

    gathered: Memory
    top: Int
    height: Int
    panel: Int
    front: Int
    size: Int
    fetch: Fetch


class Sums(NamedTuple):
    """Where the rows of a tile go, and what is added to them: themselves, or one row for all."""

    here: Memory
    before: Memory
    pitch: Int
    width: int

    def add(self, row: Int | int, column: int, total: Real, factor: Real | None = None) -> None:
        before = self.before.vector(self.pitch * row + column)
        after = total + before if factor is None else total.fma(factor, before)
        self.here.store(row * self.width + column, after)

    def after(self, turns: Int) -> Sums:
        """Once each row has been added to so many times."""
        is_new = turns.equals(0)
        pitch = is_new.choose(self.pitch, self.width)
        return self._replace(before=self.here.unless(is_new, self.before), pitch=pitch)


Multiply = Callable[[Int, Int, Sums], None]
"""`multiply(row, count, sums)` computes a tile, from that one of the gathered rows."""


class Product:
    """Declares the operands, and writes the kernel. `scale` and `shift` are a batch norm's."""

    def __init__(self, k: Builder, spec: Options, codes_per_word: int = 0) -> None:
        self.x, weight, self.factor, self.residual = k.tensors("x weight factor? residual?", rank=2)
        self.bias, self.scale, self.shift, self.out = k.tensors("bias? scale? shift? out")
        self.k, self.spec, self.dot = k, spec, dots.for_dtype(k.target, self.x.dtype)
        self.rows, self.features, self.depth = k.integers("rows features depth")
        self.span = k.width // (1 + spec.gated)
        self.columns = Columns(k, self.features, self.span)
        self._in_pairs = self.dot.element == torch.bfloat16
        per_row, has_peaks = codes_per_word or self.dot.per_word, self._in_pairs
        self.weight_dtype = weight.dtype
        if codes_per_word:
            weight, has_peaks = weight.of(torch.uint8), False
        height = self.depth.ceil_div(per_row) + int(has_peaks)
        self.weight = Panels(self.columns, weight, spec.weight, height, per_row)
        self._all_rows, self._rows_are_ordinary = self.rows, k.cell(k.test(True))
        if spec.listed:
            self._list = k.tensor("found", dtype=torch.int64)
            self.rows = self._list.integer(0)
        if spec.grouped:
            self._blocks = k.tensor("blocks", dtype=torch.int64)
            (self._repeats,) = k.integers("repeats")
        self.blocks = self._blocks.integer(0) if spec.grouped else k.integer(1)

    def row(self, number: Int) -> Int:
        """Where one of the rows that are computed lies in the tensors."""
        return self._list.integer((number + 1).min(self.rows)) if self.spec.listed else number

    def source(self, number: Int) -> Int:
        """The same in the left operand, each of whose rows may go to several experts."""
        return self.row(number) // self._repeats if self.spec.grouped else self.row(number)

    def enter(self, block: Int) -> tuple[Int, Int]:
        """Turn to the weight of a grouped block. Gives its first row and its height."""
        expert, top, height = (self._blocks.integer(3 * block + at) for at in (1, 2, 3))
        self.select(expert)
        return top, height

    def select(self, expert: Int) -> None:
        self.weight = self.weight.in_stack(expert, self.depth)
        self.bias += expert * self.features

    def gather(self, top: Int, height: Int, front: Int, size: Int, rows: Memory) -> None:
        """Copy a block of the left operand to `rows`."""
        with self.k.loop(0, height) as row:
            copy_row(self.k, self.x.row(self.source(top + row)) + front, size, rows.row(row))

    def preview(self, top: Int, front: Int, start: Int, stop: Int) -> None:
        """Ask early for a part of a tile's rows that `gather` will copy."""
        with self.k.loop(start, stop, LINE // self.x.dtype.itemsize) as at:
            for r in range(ROWS):
                (self.x.row(self.source(top + r)) + front).prefetch(at, nearest=False)

    def write(self) -> None:
        k, depth = self.k, self.depth
        down, across, step = k.integers("down across step")
        gathered = k.scratch(MAX_ROWS * PITCH).matrix(PITCH)
        sums = k.scratch(MAX_ROWS * MAX_COLUMNS)
        target = gathered.of(self.dot.element).matrix(PITCH * self.dot.per_word)
        tiles, panels = self.rows.ceil_div(ROWS), self.features.ceil_div(self.span)
        if self.spec.grouped:
            down = self.blocks
        elif self.spec.listed:  # fewer blocks, and no shorter ones
            (team,) = k.integers("threads")
            fewer = (down * tiles).ceil_div(self._all_rows.ceil_div(ROWS))
            down = (fewer.ceil_div(team) * team).min(down).min(tiles)
        is_deep, held = depth > step, k.cell(k.integer(-1))
        # Sums that need no keeping all take the same place, which stays in the cache.
        kept = is_deep.choose(k.integer(k.width), 0)
        with k.tasks(down * across) as task:
            i, j = divmod(task, across)
            top, bottom = (tiles * at // down * ROWS for at in (i, i + 1))
            top, height = self.enter(i) if self.spec.grouped else (top, bottom.min(self.rows) - top)
            first, stop = panels * j // across, panels * (j + 1) // across
            ends_row = (j + 1).equals(across)
            with k.loop(0, depth, step) as front:
                size, goes_on = (depth - front).min(step), front + step < depth
                with k.when(is_deep | ~held.get().equals(top)):
                    self.gather(top, height, front, size, target)
                    self.inspect(gathered, height, front, size)
                next_top = (goes_on | ~ends_row).choose(top, top + height)
                next_front = goes_on.choose(front + step, 0)
                next_first = goes_on.choose(first, (~ends_row).choose(stop, 0))
                line = LINE // self.x.dtype.itemsize
                share = (is_deep | ends_row).choose(step.ceil_div((stop - first) * line) * line, 0)

                def fetch_rows(panel: Int, row: Int) -> None:
                    start = (panel - first) * share
                    self.preview(next_top + row, next_front, start, (start + share).min(step))

                with k.loop(first, stop) as panel:
                    after = (panel + 1 < stop).choose(
                        self.weight.row(panel + 1, front), self.weight.row(next_first, next_front)
                    )
                    fetch = self.fetcher(self.weight.row(panel, front), after, height)
                    sweep = Sweep(gathered, top, height, panel, front, size, fetch)
                    self._sweep(sweep, sums + (panel - first) * height * kept, kept, fetch_rows)
            held.set(top)

    def fetcher(self, now: Int, after: Int, height: Int) -> Fetch:
        """Each tile asks for its share of the next panel, so that memory works while sums do.

        A single row has nothing else to do, and asks for what it is about to read.
        """
        k, weight = self.k, self.weight.packed
        used = -(-k.width * self.dot.per_word // self.weight.per_row)  # by each word
        hints = -(-used * weight.dtype.itemsize // (2 * LINE)) * (self.spec.weight == "packed")
        share = k.integer(used).ceil_div(height.ceil_div(ROWS) * max(hints, 1))
        ahead = k.cell(height.equals(1).choose(now + _LEAD, after) * k.width)

        def fetch(rows: int) -> None:
            for _ in range(hints):
                weight.prefetch(ahead.get(), nearest=rows == 1)
                if rows == 1 and used * weight.dtype.itemsize > LINE:
                    weight.prefetch(ahead.get() + share // 2)
                ahead.set(ahead.get() + share)

        return fetch

    def _sweep(
        self, sweep: Sweep, sums: Memory, kept: Int, fetch_rows: Callable[[Int, Int], None]
    ) -> None:
        """`kept` is the distance between the rows of `sums`, from one tile to the next."""
        k, column = self.k, sweep.panel * self.span
        multiply, start = self.multiplier(sweep), self.start(sweep.panel)
        is_last = (sweep.front + sweep.size).equals(self.depth)
        with k.loop(0, sweep.height, ROWS) as row:
            count, here = (sweep.height - row).min(ROWS), sums + row * kept
            fetch_rows(sweep.panel, row)
            with k.when(is_last), k.loop(0, count) as r:
                self._prefetch(self.row(sweep.top + row + r), column)
            multiply(row, count, Sums(here, start, k.integer(0), k.width).after(sweep.front))
            with k.when(is_last):
                self.finish(here, sweep.top + row, count, column)

    def inspect(self, gathered: Memory, height: Int, front: Int, size: Int) -> None:
        """Look at rows that have just been gathered."""
        if self._in_pairs:
            k, ordinary = self.k, self._rows_are_ordinary
            ordinary.set(k.test(True))
            with k.loop(0, height * PITCH, PITCH) as at:
                with k.when((size % 2).equals(1)):
                    (gathered + at).of(torch.bfloat16).store(size, k.vector(0.0))
                peak = peak_of(k, gathered + at, size.ceil_div(2))
                ordinary.set(ordinary.get() & dots.is_ordinary(peak))

    def multiplier(self, sweep: Sweep) -> Multiply:
        """Get the sweep's part of the weight ready."""
        k, (panel, is_ordinary) = self.k, self.panel(sweep)
        words = sweep.size.ceil_div(self.dot.per_word)
        is_ordinary &= self._rows_are_ordinary.get()

        def multiply(row: Int, count: Int, sums: Sums) -> None:
            left, dot = sweep.gathered.row(row), self.dot
            for r, c, total in tile(k, count, words, left, panel, sweep.fetch, dot, is_ordinary):
                sums.add(r, c, total)

        return multiply

    def panel(self, sweep: Sweep) -> tuple[Memory, Test]:
        """The sweep's part of the weight, and whether the instruction may take it."""
        k, weight, place = self.k, self.weight, (sweep.panel, sweep.front, sweep.size)
        if not self._in_pairs or weight.layout == "by columns":
            return self.for_dot(weight.part(*place, MAX_DEPTH * self.dot.per_word), sweep.size)
        pairs = weight.part(*place, MAX_DEPTH, as_words=lambda words: words)
        scanned, rows = pairs, sweep.size.ceil_div(2)
        if weight.layout == "packed":
            scanned = weight.packed + (weight.row(sweep.panel + 1, 0) - 1) * k.width
            rows = k.integer(1)
        return pairs, dots.is_ordinary(peak_of(k, scanned, rows * k.width))

    def for_dot(self, floats: Memory, size: Int) -> tuple[Memory, Test]:
        """As `panel`, from a panel of floats."""
        if not self._in_pairs:
            return floats, self.k.test(True)
        pair_up(self.k, floats, size)
        return floats, dots.is_ordinary(peak_of(self.k, floats, size.ceil_div(2) * self.k.width))

    def start(self, panel: Int) -> Memory:
        """What each row of a panel's sums starts from."""
        start = self.k.scratch(self.k.width)
        if self.bias:
            self.columns.copy_across(self.bias, panel, start)
        else:
            for place in range(0, self.k.width, self.k.lanes):
                start.store(place, self.k.vector(0.0))
        return start

    def _prefetch(self, row: Int, column: Int) -> None:
        for offset in range(0, self.span, LINE // self.out.dtype.itemsize):
            self.out.prefetch(row * self.features + column + offset, write=True)
            for term in filter(None, (self.factor, self.residual)):
                term.row(row).prefetch(column + offset)

    def finish(self, sums: Memory, top: Int, rows: Int, column: Int) -> None:
        """The epilogue of one tile."""
        k, spec, places = self.k, self.spec, range(0, self.span, self.k.lanes)
        activate, is_cheap = spec.activation, spec.activation.name in ("none", "relu")

        def operand(tensor: Memory, r: Int, place: int) -> Real:
            row = tensor.row(self.row(top + r))
            return row.vector(column + place, self.features - column - place)

        def before_activation(r: Int, place: int) -> Real:
            y = sums.vector(r * k.width + place)
            if self.scale:
                y = y.fma(operand(self.scale, r, place), operand(self.shift, r, place))
            if self.residual and spec.residual_first:
                return y + operand(self.residual, r, place)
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
                if self.factor:
                    y *= operand(self.factor, r, place)
                if self.residual and not spec.residual_first:
                    y += operand(self.residual, r, place)
                out = self.out + self.row(top + r) * self.features
                out.store(column + place, y, self.features - column - place)
