"""The geometry of a convolution over a channels-last image. A line is an image one pixel high."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.values import Int


class Geometry(NamedTuple):
    """Each has a value for each axis."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


_FIELDS = ("size", "out", "taps", *Geometry._fields)


def describe(image: Sequence[int], result: Sequence[int], *fields: Sequence[int]) -> dict[str, int]:
    """The numbers of both axes, from two shapes and from 1 or 2 values of each other field."""
    return {"channels": image[1]} | {
        f"{axis}_{name}": value
        for name, values in zip(_FIELDS, (image[2:], result[2:], *fields), strict=True)
        for axis, value in zip("yx", (int(name != "padding"), *values)[-2:], strict=True)
    }


def by_lines(numbers: dict[str, int], batch: int) -> dict[str, int]:
    """A task for each line of the result."""
    work = math.prod(numbers[name] for name in ("y_out", "x_out", "y_taps", "x_taps", "channels"))
    return dict(tasks=batch * numbers["y_out"], threads=threads.team(batch * work))


class Axis:
    """Declares the numbers of axis "y" or "x"."""

    def __init__(self, k: Builder, name: str) -> None:
        numbers = k.integers(" ".join(f"{name}_{field}" for field in _FIELDS))
        self.size, self.out, self.taps, self.stride, self.padding, self.dilation = numbers

    def source(self, out: Int, tap: Int | int) -> Int:
        """Where a tap of a result's window lies in the input. It may be in the padding."""
        return out * self.stride - self.padding + self.dilation * tap
