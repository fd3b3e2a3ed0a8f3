"""The two limits of a processor, as kernels that do nothing else: multiply-adds, and reading."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rewrite.kernels.cpu.jit import dots, operands
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.tile import ROWS
from rewrite.replacements.backends.native_plan import NativePlan

_TURNS, _STREAMS = 100_000, 4


def _multiply(k: Builder, dtype: torch.dtype) -> None:
    chains, dot = ROWS * k.target.vectors, dots.for_dtype(k.target, dtype)
    data, out = k.tensors("data out")
    with k.tasks() as task:
        own = out + task * (chains * k.lanes)
        sums, factor = [k.cell(data.vector(i * k.lanes)) for i in range(chains)], data.vector()
        with k.loop(0, _TURNS):
            for total in sums:
                total.set(dot.add(factor, factor, total.get(), 0))
        for i, total in enumerate(sums):
            own.store(i * k.lanes, total.get())


def multiply_adds(
    target: Target, dtype: torch.dtype = torch.float32
) -> tuple[Callable[[], None], int]:
    """A call that keeps every thread multiplying this dtype in registers, and its operations."""
    team, chains = torch.get_num_threads(), ROWS * target.vectors
    data = torch.arange(16 * team * chains * target.lanes).sin().view(16 * team, -1)
    per_word = dots.for_dtype(target, dtype).per_word
    return _call(target, _multiply, dtype, data), 2 * per_word * data.numel() * _TURNS


def _call(target: Target, write: Any, form: Any, data: torch.Tensor) -> Callable[[], None]:
    """A task for each row of `data`. The kernel may write to a small part of its result."""

    def launch(planner: Any, data: torch.Tensor) -> torch.Tensor:
        out = planner.empty((len(data), 1024), data.dtype)
        run = planner.kernel(write, form, data=data, out=out)
        run(tasks=len(data), threads=torch.get_num_threads())
        return out

    return partial(NativePlan(launch, target, {"data": data}, {}), data)


def _read(k: Builder, size: int) -> None:
    data = k.tensor("data")
    with k.tasks() as task:
        own, sums = data + task * size, [k.cell(k.vector(0.0)) for _ in range(_STREAMS)]
        with k.loop(0, size // _STREAMS, k.lanes) as i:
            for stream, total in enumerate(sums):
                total.set(total.get() + own.vector(i + stream * size // _STREAMS))
        for stream, total in enumerate(sums):
            own.store(stream * k.lanes, total.get())


def reads(target: Target, megabytes: int) -> tuple[Callable[[], None], int]:
    """A call that has every thread read its part of a buffer once, and the bytes."""
    data = operands.on_huge_pages(torch.empty(megabytes, 1 << 18)).zero_()
    return _call(target, _read, data.shape[1], data), data.nbytes
