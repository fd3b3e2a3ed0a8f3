"""The geometry of a convolution over a channels-last image. A line is an image one pixel high."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.values import Int


class Geometry(NamedTuple):
    """Each has a value for each axis."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


_FIELDS = "image_size out_size taps stride padding dilation"


def describe(image: Sequence[int], result: Sequence[int], *fields: Sequence[int]) -> dict[str, Any]:
    """The numbers of both axes, from two shapes and from 1 or 2 values of each other field."""
    named = zip(_FIELDS.split(), (image[2:], result[2:], *fields), strict=True)
    pairs = {name: (int(name != "padding"), *values)[-2:] for name, values in named}
    return dict(pairs, channels=image[1])


def by_lines(numbers: dict[str, Any], batch: int) -> dict[str, int]:
    """A task for each line of the result."""
    work = math.prod((batch, *numbers["out_size"], *numbers["taps"], numbers["channels"]))
    return dict(tasks=batch * numbers["out_size"][0], threads=threads.team(work))


class Axis:
    """Declares the numbers of one axis: 0 goes down the image, and 1 along its lines."""

    def __init__(self, k: Builder, axis: int) -> None:
        numbers = k.integers(_FIELDS, axis)
        self.size, self.out, self.taps, self.stride, self.padding, self.dilation = numbers

    def source(self, out: Int, tap: Int | int) -> Int:
        """Where a tap of a result's window lies in the input. It may be in the padding."""
        return out * self.stride - self.padding + self.dilation * tap
