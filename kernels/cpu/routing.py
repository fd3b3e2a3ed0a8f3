"""Sort the rows of a product by expert, and cut each expert's rows into blocks."""

from __future__ import annotations

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.tile import ROWS


def write(k: Builder) -> None:
    chosen, found, blocks, places = k.tensors("chosen found blocks places")
    rows, experts, height = k.integers("rows experts height")
    with k.loop(0, experts) as expert:
        places.set_integer(expert, k.integer(0))
    with k.loop(0, rows) as row, k.when((expert := chosen.integer(row)).is_index_of(experts)):
        places.set_integer(expert, places.integer(expert) + 1)
    top, count = k.cell(k.integer(0)), k.cell(k.integer(0))
    with k.loop(0, experts) as expert:
        own, first = places.integer(expert), top.get()
        even = own.ceil_div(own.ceil_div(height).max(1) * ROWS) * ROWS
        with k.loop(0, own, step := even.min(height)) as done:
            for at, word in enumerate((expert, first + done, (own - done).min(step)), 1):
                blocks.set_integer(3 * count.get() + at, word)
            count.set(count.get() + 1)
        places.set_integer(expert, first)
        top.set(first + own)
    found.set_integer(0, top.get())
    blocks.set_integer(0, count.get())
    with k.loop(0, rows) as row, k.when((expert := chosen.integer(row)).is_index_of(experts)):
        places.set_integer(expert, place := places.integer(expert) + 1)
        found.set_integer(place, row)


def routed(planner: Planner, chosen: Tensor, experts: int, height: int) -> dict[str, Tensor]:
    """The list of the rows that have an expert, and that of their blocks of up to `height` rows.

    Each list starts with its length. A block is its expert, its place among the rows, and its size.
    """
    rows = chosen.numel()
    sizes = rows + 1, 3 * min(rows, experts + rows // height) + 1, experts
    found, blocks, places = (planner.empty((size,), torch.int64) for size in sizes)
    launch = planner.kernel(write, chosen=chosen, found=found, blocks=blocks, places=places)
    launch(rows=rows, experts=experts, height=height, tasks=1, threads=1)
    return dict(found=found, blocks=blocks)
