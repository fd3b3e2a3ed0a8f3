"""The hint `live`: a flag for each row of a result. A dead row is not computed, and is zeros."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rewrite.kernels.cpu.elementwise import as_column
from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int, Test

_TASK = 1 << 13  # elements


class Rows:
    """Declares the flags, if there are any, and the numbers that `blocking` gives."""

    def __init__(self, k: Builder) -> None:
        self.k, self._flags = k, k.tensor("live?", rank=2)
        self.count, self.width, self._block = k.integers("rows width block")

    def is_live(self, row: Int) -> Test:
        return ~self._flags.row(row).integer(0).equals(0) if self._flags else self.k.test(True)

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
    for i, count in k.along(width):
        row.store(i, k.vector(0.0), count)


def blocking(shape: Sequence[int]) -> dict[str, int]:
    """The numbers of `Rows`, for a result of this shape."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    block = -(-_TASK // width)
    team = threads.team(4 * rows * width) if rows > block else 1
    return dict(rows=rows, width=width, block=block, tasks=-(-rows // block), threads=team)


def write(k: Builder) -> None:
    rows, (out, found) = Rows(k), k.tensors("out found")
    with k.tasks() as task:
        with k.when(task.equals(0)):
            count = k.cell(k.integer(0))
            with k.loop(0, rows.count) as row:
                found.set_integer(count.get() + 1, row)
                count.set(rows.is_live(row).choose(count.get() + 1, count.get()))
            found.set_integer(0, count.get())
        with rows.each(task, out):
            pass


def listed(planner: Planner, live: Tensor, out: Tensor) -> Tensor:
    """Clear the dead rows of `out`. Gives a tensor of the count of live ones, and their numbers."""
    live = as_column(planner, live, out.shape)
    found = planner.empty((len(live) + 1,), torch.int64)
    planner.kernel(write, live=live, out=out, found=found)(**blocking(out.shape))
    return found
