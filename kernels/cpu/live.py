"""The hint `live`: a flag for each row of a result. A dead row is not computed, and is zeros."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu.elementwise import as_rows
from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int, Test

_TASK = 1 << 13  # elements


class Rows:
    """Declares the flags, and the numbers that `blocking` gives."""

    def __init__(self, k: Builder, has_flags: bool) -> None:
        self.k, self._has_flags, self._flags = k, has_flags, k.tensor(torch.bool)
        self.count, self.width, self._block, self._stride = k.integers(
            "rows width block live_stride"
        )

    def is_live(self, row: Int) -> Test:
        if not self._has_flags:
            return self.k.test(True)
        return ~self._flags.integer(row * self._stride).equals(0)

    @contextmanager
    def each(self, task: Int, *results: Memory) -> Iterator[Int]:
        """A loop over the live rows of a task. It clears the others in the dense `results`."""
        k, first = self.k, task * self._block
        with k.loop(first, (first + self._block).min(self.count)) as row:
            with k.when(~(is_live := self.is_live(row))):
                for result in results:
                    clear(k, result + row * self.width, self.width)
            with k.when(is_live):
                yield row


def clear(k: Builder, row: Memory, width: Int) -> None:
    k.along(width, lambda i, count: row.store(i, k.vector(0.0), count))


def blocking(
    planner: Planner, live: Tensor | None, shape: Sequence[int]
) -> tuple[Tensor | None, dict[str, Any]]:
    """The flags and the numbers of `Rows`, for a result of this shape."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    flags, stride = as_rows(planner, live, (*shape[:-1], 1))
    block = -(-_TASK // width)
    team = threads.team(4 * rows * width) if rows > block else 1
    sizes = dict(rows=rows, width=width, block=block, live_stride=stride)
    return flags, dict(sizes, tasks=-(-rows // block), threads=team)


def write(k: Builder, dtype: torch.dtype) -> None:
    rows, out, found = Rows(k, True), k.tensor(dtype), k.tensor(torch.int64)
    with k.tasks() as task:
        with k.when(task.equals(0)):
            count = k.cell(k.integer(0))
            with k.loop(0, rows.count) as row:
                found.set_integer(count.get() + 1, row)
                count.set(rows.is_live(row).choose(count.get() + 1, count.get()))
            found.set_integer(0, count.get())
        with rows.each(task, out):
            pass


def listed(planner: Planner, live: Tensor | None, out: Tensor) -> list[Tensor]:
    """Clear the dead rows of `out`. Gives a tensor of the count of live ones, and their numbers."""
    if live is None:
        return []
    flags, numbers = blocking(planner, live, out.shape)
    rows = planner.empty((numbers["rows"] + 1,), torch.int64)
    planner.launch(write, out.dtype, flags, out, rows, **numbers)
    return [rows]
