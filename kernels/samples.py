"""Stand-ins for a call's operands, on which a kernel is checked and timed.

The first call is often a warm-up. Its zeros would let a wrong kernel pass, and its uninitialised
memory would fail a right one.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_ELEMENTS = 2**26
"""In one tensor of a sample, so that results can be compared in little memory."""
MIN_ROWS, MAX_ROWS = 16, 2**15
"""Shorter lengths are all one class, and so are longer ones."""


class Noise:
    """Normal random numbers that leave the program's own random state alone."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def like(self, tensor: Tensor, shape: Sequence[int], spread: float = 1.0) -> Tensor:
        """Transposed if `tensor` is, so that a copy which the launcher makes is timed too."""
        transposed = tensor.stride(-1) != 1
        *outer, rows, columns = shape
        sample = tensor.new_empty(*outer, *((columns, rows) if transposed else (rows, columns)))
        return self.fill(sample, spread).mT if transposed else self.fill(sample, spread)

    def fill(self, tensor: Tensor, spread: float) -> Tensor:
        return tensor.normal_(0.0, spread, generator=self._generator)

    def rows_like(self, matrix: Tensor | None, rows: int) -> Tensor | None:
        return None if matrix is None else self.like(matrix, (rows, matrix.shape[1]))


def length_class(length: int) -> int:
    """The power of two that a length is rounded up to."""
    return 1 << (min(max(length, MIN_ROWS), MAX_ROWS) - 1).bit_length()


def typical_rows(rows: int, width: int) -> int:
    """As near to `rows` as the limits on a sample allow."""
    return min(rows, MAX_ROWS, max(MAX_ELEMENTS // width, 128))
