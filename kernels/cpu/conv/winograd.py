"""A 3 x 3 convolution with 16 multiplications for each 2 x 2 pixels, in place of 36.

This is Winograd's F(2 x 2, 3 x 3). A *patch* of 4 x 4 inputs becomes 16 sums and differences, each
of which goes through a matrix product of its own, and those give a patch of 2 x 2 results. No
result takes anything from outside its own window, and the only factors are halves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit import operands, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int, Real
from rewrite.kernels.cpu.product import Options, Product
from rewrite.kernels.cpu.tile import ROWS, fixed_tile, tile
from rewrite.kernels.cpu.window import Axis, Geometry

# With fewer, the sums cost what the products save. With more, the larger packed weight does.
MIN_CHANNELS, MAX_CHANNELS = 24, 512
MIN_PIXELS = 192
"""Those of a result that pay for packing a weight at each call."""
_MAX_PATCHES, _PATCHES_IN_CACHE = 10 * ROWS, 4 * ROWS  # in a task
_TASKS_PER_THREAD = 4
_PITCH = MAX_CHANNELS + 32
# Where each tap of the window is in a packed panel. Only its corners are among the first 16.
_TAPS = (0, 16, 3, 17, 18, 19, 12, 20, 15)
MATRICES = max(_TAPS) + 1


def suits(weight: Tensor, geometry: Geometry, groups: int) -> bool:
    """It depends on no size of the input, so that one packed copy serves them all."""
    is_plain = weight.shape[2:] == (3, 3) and {*geometry.stride, *geometry.dilation, groups} == {1}
    has_channels = min(weight.shape[:2]) >= MIN_CHANNELS and max(weight.shape[:2]) <= MAX_CHANNELS
    return is_plain and has_channels and weight.dtype == torch.float32


def pack(weight: Tensor, target: Target) -> Tensor:
    """As panels `[features / width, MATRICES, channels, width]`, filled up with zeros."""
    taps = torch.nn.functional.pad(weight.detach(), [0] * 7 + [-len(weight) % target.width])
    taps = taps.unflatten(0, (-1, target.width)).permute(3, 4, 0, 2, 1).contiguous()
    panels = operands.on_huge_pages(taps.new_empty(taps.shape[2], MATRICES, *taps.shape[3:]))
    for at, matrix in enumerate(matrices(taps.flatten(0, 1))):
        panels[:, at] = matrix
    return panels


def matrices(taps: Any) -> list[Any]:
    """What a panel holds for the 9 taps of a window, which are tensors or a kernel's vectors."""

    def spread(a: Any, b: Any, c: Any) -> Sequence[Any]:
        ends = a * 0.5 + c * 0.5
        return a, ends + b * 0.5, ends - b * 0.5, c

    others = (tap for tap, place in zip(taps, _TAPS, strict=True) if place >= 16)
    return [*_both_ways(spread, [taps[:3], taps[3:6], taps[6:]]), *others]


def _both_ways(transform: Callable[..., Sequence[Any]], square: Any) -> list[Any]:
    """Along the lines of a square, and then along its columns. Gives the result line by line."""
    columns = (transform(*column) for column in zip(*(transform(*x) for x in square), strict=True))
    return [value for line in zip(*columns, strict=True) for value in line]


class _Kernel:
    """For its `Product`, a row is a patch. A task takes some patches through some panels."""

    def __init__(self, k: Builder, spec: Options) -> None:
        self.k, self.ys, self.xs, self.p = k, Axis(k, 0), Axis(k, 1), Product(k, spec)
        # These distances are odd numbers of cache lines, so that the 16 streams share no set.
        self.pitch = self.p.depth.ceil_div(32) * 32 + 16
        self.inputs, self.zeros = k.scratch(16 * (_MAX_PATCHES + 1) * _PITCH), k.scratch(_PITCH)
        self.room = 16 * k.width + 16
        self.sums, self.results = k.scratch(_MAX_PATCHES * self.room), k.scratch(4 * k.width)

    def write(self) -> None:
        k, p, (down, across) = self.k, self.p, self.k.integers("down across")
        tiles, panels, held = p.rows.ceil_div(ROWS), p.features.ceil_div(k.width), k.cell(-down)
        with k.loop(0, p.depth, k.lanes) as c:
            self.zeros.store(c, k.vector(0.0))
        with k.tasks() as task:
            i, j = divmod(task, across)
            top = tiles * i // down * ROWS
            height = (tiles * (i + 1) // down * ROWS).min(p.rows) - top
            apart = (height // 2 * 2 + 1) * self.pitch
            with k.when(~held.get().equals(i)), k.loop(0, height) as row:
                self._spread(top + row, self.inputs + row * self.pitch, apart)
            held.set(i)
            with k.loop(panels * j // across, panels * (j + 1) // across) as panel:
                weights = p.weight.packed + panel * MATRICES * p.depth * k.width
                start = p.start(panel)
                with k.loop(0, 16) as at:
                    self._multiply(panel, at, height, (self.inputs + at * apart).matrix(self.pitch))
                with k.loop(0, height) as row:
                    with k.when(~self._gather(self.sums + row * self.room, start)):
                        self._convolve(top + row, weights, start)
                    self._finish(top + row, panel * k.width)

    def _corner(self, patch: Int) -> tuple[Int, Int, Int]:
        """The image, line and column of its first result."""
        line, x = divmod(patch, self.xs.out.ceil_div(2))
        n, y = divmod(line, self.ys.out.ceil_div(2))
        return n, y * 2, x * 2

    def _pixel(self, n: Int, y: Int, x: Int) -> Memory:
        """For a place in the padded input."""
        y, x, ys, xs = y - self.ys.padding, x - self.xs.padding, self.ys, self.xs
        pixel = self.p.x + ((n * ys.size + y) * xs.size + x) * self.p.depth
        return pixel.unless(~(y.is_index_of(ys.size) & x.is_index_of(xs.size)), self.zeros)

    def _spread(self, patch: Int, target: Memory, apart: Int) -> None:
        n, y, x = self._corner(patch)
        pixels = [[self._pixel(n, y + i, x + j) for j in range(4)] for i in range(4)]
        for c, count in self.k.along(self.p.depth):
            square = [[pixel.vector(c, count) for pixel in line] for line in pixels]
            values = _both_ways(lambda a, b, c, d: (a - c, b + c, c - b, b - d), square)
            for at, value in enumerate(values):
                target.store(apart * at + c, value)

    def _multiply(self, panel: Int, at: Int, height: Int, inputs: Memory) -> None:
        k, p, depth, following = self.k, self.p, self.p.depth, (at < 15).choose(at + 1, MATRICES)
        now, after = ((panel * MATRICES + n) * depth for n in (at, following))
        matrix, fetch = p.weight.packed + now * k.width, p.fetcher(now, after, height)
        with k.loop(0, height, ROWS) as row:
            rows, here = (height - row).min(ROWS), self.sums + (row * self.room + at * k.width)
            for r, c, total in tile(k, rows, depth, inputs.row(row), matrix, lambda _: fetch(ROWS)):
                here.store(r * self.room + c, total)

    def _gather(self, sums: Memory, start: Memory) -> Any:
        """From a patch's 16 products to its `results`. Gives whether they are finite."""
        k, every = self.k, []
        for c in range(0, k.width, k.lanes):
            square = [[sums.vector((4 * i + j) * k.width + c) for j in range(4)] for i in range(4)]
            values = _both_ways(lambda a, b, c, d: (a + b + c, b - c - d), square)
            for at, value in enumerate(values):
                self.results.store(at * k.width + c, value + start.vector(c))
            every += values
        return (reduce(Real.peak, every) < math.inf).all()

    def _convolve(self, patch: Int, weights: Memory, start: Memory) -> None:
        """Directly. The sums above make a NaN of an infinity, and may overflow by themselves."""
        k, depth, (n, y, x) = self.k, self.p.depth, self._corner(patch)
        with k.loop(0, 4) as at:
            result = self.results + at * k.width
            result.copy(start, k.width)
            for tap, place in enumerate(_TAPS):
                pixel = self._pixel(n, y + at // 2 + tap // 3, x + at % 2 + tap % 3)
                panel = weights + depth * place * k.width
                for _, c, total in fixed_tile(k, 1, depth, lambda _, i: pixel.scalar(i), panel):  # noqa: B023
                    result.store(c, result.vector(c) + total)

    def _finish(self, patch: Int, column: Int) -> None:
        ys, xs, (n, y, x) = self.ys, self.xs, self._corner(patch)
        with self.k.loop(0, (ys.out - y).min(2)) as line:
            first = (n * ys.out + y + line) * xs.out + x
            sums = self.results + line * 2 * self.k.width
            self.p.finish(sums, first, (xs.out - x).min(2), column)


def write(k: Builder, spec: Options) -> None:
    _Kernel(k, spec).write()


def blocking(target: Target, shape: Sequence[int], channels: int) -> dict[str, int]:
    """The numbers for a result of this shape."""
    batch, features, *sizes = shape
    patches = batch * math.prod(-(-size // 2) for size in sizes)
    tiles, panels = -(-patches // ROWS), -(-features // target.width)
    team = threads.team(16 * patches * channels * features)
    # A large weight comes from memory, and so should serve many patches each time.
    most = _MAX_PATCHES if channels * features > 128 * 64 else _PATCHES_IN_CACHE
    down = -(-tiles // (most // ROWS))
    across = min(-(-team * _TASKS_PER_THREAD // down), panels) if team > 1 else 1
    numbers = dict(rows=patches, features=features, depth=channels, down=down, across=across)
    return dict(numbers, tasks=down * across, threads=team)
