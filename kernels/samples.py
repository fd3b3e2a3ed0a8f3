"""Stand-ins for a call's operands, on which a kernel is checked and timed.

The first call is often a warm-up. Its zeros would let a wrong kernel pass, its uninitialised
memory would fail a right one, and its short length would decide for all lengths.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

MOST_SKINNY_ROWS = 64
FEWEST_ROWS = 1000
MOST_ELEMENTS = 2**26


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


def typical_rows(rows: int, width: int) -> int:
    """As near to `rows` as is enough to time, and few enough to compare in little memory."""
    tall = min(max(rows, FEWEST_ROWS), max(MOST_ELEMENTS // width, 128))
    return rows if rows <= MOST_SKINNY_ROWS else tall


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cut or repeat `tensor` along `axis`."""
    if tensor.shape[axis] >= size:
        return tensor.narrow(axis, 0, size)
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
