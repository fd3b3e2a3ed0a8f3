"""Max pooling of a channels-last image, with PyTorch's very bits. Channels lie along the lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from rewrite.kernels.cpu import window
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.window import Axis


def write(k: Builder) -> None:
    image, out = k.tensors("x out")
    ys, xs, (channels,) = Axis(k, 0), Axis(k, 1), k.integers("channels")
    with k.tasks() as line, k.loop(0, xs.out) as x:
        n, y = divmod(line, ys.out)
        for c, count in k.along(channels):
            most = k.cell(k.vector(-math.inf))
            with k.loop(0, ys.taps) as tap_y, k.loop(0, xs.taps) as tap_x:
                at_y, at_x = ys.source(y, tap_y), xs.source(x, tap_x)
                with k.when(at_y.is_index_of(ys.size) & at_x.is_index_of(xs.size)):
                    pixel = (n * ys.size + at_y) * xs.size + at_x
                    new = image.vector(pixel * channels + c, count)
                    most.set(((new > most.get()) | ~new.equals(new)).choose(new, most.get()))
            out.store((line * xs.out + x) * channels + c, most.get(), count)


def launch(planner: Planner, x: Tensor, out: Tensor, *geometry: Sequence[int]) -> None:
    """`geometry` is the window, and then a `Geometry`."""
    numbers = window.describe(x.shape, out.shape, *geometry)
    planner.kernel(write, x=x, out=out)(**numbers, **window.by_lines(numbers, len(x)))
