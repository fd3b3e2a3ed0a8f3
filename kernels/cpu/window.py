"""The geometry of a convolution over a channels-last image. A line is an image one pixel high."""

from __future__ import annotations

from collections.abc import Sequence

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.values import Int

_FIELDS = ("size", "out", "taps", "stride", "padding", "dilation")


def describe(*fields: Sequence[int]) -> dict[str, int]:
    """The numbers of both axes, from 1 or 2 values of each field."""
    return {
        f"{axis}_{name}": value
        for name, values in zip(_FIELDS, fields, strict=True)
        for axis, value in zip("yx", (int(name != "padding"), *values)[-2:], strict=True)
    }


class Axis:
    """Declares the numbers of axis "y" or "x"."""

    def __init__(self, k: Builder, name: str) -> None:
        numbers = k.integers(" ".join(f"{name}_{field}" for field in _FIELDS))
        self.size, self.out, self.taps, self.stride, self.padding, self.dilation = numbers

    def source(self, out: Int, tap: Int | int) -> Int:
        """Where a tap of a result's window lies in the input. It may be in the padding."""
        return out * self.stride - self.padding + self.dilation * tap
