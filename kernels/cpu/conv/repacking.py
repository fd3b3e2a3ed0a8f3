"""Packs a convolution's weight that is not frozen. It runs before the product, at each call."""

from __future__ import annotations

from torch import Tensor

from rewrite.kernels.cpu.conv import winograd
from rewrite.kernels.cpu.elementwise import dense
from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.tile import copy_to_panel

_STEP = 9 * 16  # elements of each feature in a task: whole 3 x 3 windows, and whole vectors


def write(k: Builder, by_patches: bool) -> None:
    (weight, out), staged = k.tensors("weight out"), k.scratch(_STEP * k.width)
    features, channels, taps, matrices = k.integers("features channels taps matrices")
    depth = channels * taps
    with k.tasks() as task:
        panel, front = divmod(task, depth.ceil_div(_STEP))
        front *= _STEP
        size, first = (depth - front).min(_STEP), panel * k.width
        copy_to_panel(
            k, lambda at: weight + ((first + at).min(features - 1) * depth + front), size, staged
        )
        with k.loop(0, size, 9 if by_patches else 1) as i, k.loop(0, k.width, k.lanes) as c:
            channel, tap = divmod(front + i, taps)
            values = [staged.vector((i + n) * k.width + c) for n in range(9 if by_patches else 1)]
            for at, value in enumerate(winograd.matrices(values) if by_patches else values):
                row = (panel * matrices + tap + at) * channels + channel
                out.store(row * k.width + c, value)


def launch(planner: Planner, weight: Tensor, by_patches: bool) -> Tensor:
    """As `direct.pack` or `winograd.pack`, but filled up with the last feature."""
    features, channels, taps = (weight := dense(planner, weight).flatten(2)).shape
    width, matrices = planner.target.width, winograd.MATRICES if by_patches else taps
    out = planner.empty((-(-features // width), matrices, channels, width), weight.dtype)
    numbers = dict(features=features, channels=channels, taps=taps, matrices=matrices)
    tasks, team = len(out) * -(-channels * taps // _STEP), threads.team(2 * out.numel())
    planner.kernel(write, by_patches, weight=weight, out=out)(**numbers, tasks=tasks, threads=team)
    return out
