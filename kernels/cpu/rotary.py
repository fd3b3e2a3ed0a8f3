"""Rotary position embedding, `x * cos + rotate(x) * sin`, in one pass over strided operands."""

from __future__ import annotations

import math

from torch import Tensor

from rewrite.kernels.cpu.jit import operands, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.unsupported import Unwritten

_ROWS = 64  # in a task


def write(k: Builder, dense: bool, interleaved: bool) -> None:
    tensors, outs = k.tensors("x cos sin", 4, dense), k.tensor("out")
    heads, length, width = k.integers("heads length width")
    with k.tasks() as task:
        head, block = divmod(task, length.ceil_div(_ROWS))
        b, h = divmod(head, heads)
        with k.loop(block * _ROWS, (block * _ROWS + _ROWS).min(length)) as row:
            x, cos, sin = (tensor.row(b, h, row) for tensor in tensors)
            out, half = outs + (head * length + row) * width, width // 2
            if interleaved:
                places = [lane - 1 if lane % 2 else k.lanes + lane + 1 for lane in range(k.lanes)]
                for i, n in k.along(width):
                    pairs = x.vector(i, n)
                    turned = pairs.shuffled(-pairs, places)
                    out.store(i, pairs * cos.vector(i, n) + turned * sin.vector(i, n), n)
            else:
                for i, n in k.along(half):
                    low, high, j = x.vector(i, n), x.vector(i + half, n), i + half
                    out.store(i, low * cos.vector(i, n) - high * sin.vector(i, n), n)
                    out.store(j, high * cos.vector(j, n) + low * sin.vector(j, n), n)


def launch(planner: Planner, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    if math.prod(x.shape[:-4]) > 1:
        raise Unwritten("the kernel takes up to 4 axes")
    batch, heads, length, width = shape = (1, 1, 1, *x.shape)[-4:]
    out = planner.empty(x.shape, x.dtype)
    x, cos, sin = (tensor.expand(x.shape).view(shape) for tensor in (x, cos, sin))
    options = operands.are_dense(x, cos, sin), interleaved
    run = planner.kernel(write, *options, x=x, cos=cos, sin=sin, out=out)
    tasks, team = batch * heads * -(-length // _ROWS), threads.team(4 * x.numel())
    run(heads=heads, length=length, width=width, tasks=tasks, threads=team)
    return out
