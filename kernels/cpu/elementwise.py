"""Copies, casts and single steps of arithmetic, on any strides. Each gives PyTorch's very bits.

Only a transposing copy is faster than PyTorch's, but all can be launched from a table. A kernel may
also bring a function of its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import transposed
from rewrite.kernels.cpu.jit.machine import FAULT, Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int, Real

Operation = str | Callable[..., Real]
"""A name, or a function of vectors whose `repr` says all that it does."""

_OPERATIONS: dict[Operation, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": operator.truediv,
    "relu": lambda x: x.at_least(0.0),
    "cast": lambda x: x,
}
# These copy too. Indices choose along the first axis, of the result or of the operand.
_INDEXED: dict[Operation, int] = {"scatter": 0, "gather": 1}
_NAMES = "out", "x", "other"
_TASK, _SIDE = 1 << 14, 1 << 7  # elements, and those along one side of a square task
_THIN = 8  # a side that is no longer is quicker to copy element by element


def write(k: Builder, operation: Operation, rank: int, are_dense: Sequence[bool]) -> None:
    """An operand that is None stands for `number`."""
    function = operation if callable(operation) else _OPERATIONS.get(operation)
    _, *outer, rows, columns = k.array("shape", rank)
    (height, width, limit), (number,) = k.integers("height width limit"), k.reals("number")
    named = zip(_NAMES, are_dense, strict=False)
    tensors = [k.tensor(f"{name}?", rank, is_dense) for name, is_dense in named]
    with k.tasks() as task:
        rest, left = divmod(task, columns.ceil_div(width))
        rest, top = divmod(rest, rows.ceil_div(height))
        count = (columns - left * width).min(width)
        for axis, size in reversed(list(enumerate(outer, 1))):
            rest, index = divmod(rest, size)
            tensors = [t + t.strides[axis] * index for t in tensors]
        if (chosen := _INDEXED.get(operation)) is not None:
            index = k.tensor("indices").integer(rest)
            tensors = [t.row(index if at == chosen else rest) for at, t in enumerate(tensors)]
            count = index.is_index_of(limit).choose(count, 0)
            with k.when(count.equals(0)):
                k.tensor("fault", dtype=torch.float32).store(0, number.like(1.0))
        stop, is_square = (top * height + height).min(rows), operation == "transpose"
        with k.when(count > 0), k.loop(top * height, stop, k.lanes if is_square else 1) as row:
            out, *given = ((t + t.strides[-2] * row).at(left * width) for t in tensors)
            if function:
                for i, n in k.along(count):
                    out.store(i, function(*(t.vector(i, n) if t else number for t in given)), n)
            elif is_square:
                _transpose(k, out, given[0], stop - row, count)
            elif all(are_dense):
                out.copy(given[0], count)
            else:
                with k.loop(0, count) as i:
                    out.at(i).copy(given[0].at(i), 1)


def _transpose(k: Builder, out: Memory, x: Memory, rows: Int, columns: Int) -> None:
    """Copy up to a vector's worth of rows, square by square. The columns of `x` are dense."""
    with k.loop(0, columns, k.lanes) as left:
        starts = (x.at((left + i).min(columns - 1)) for i in range(k.lanes))
        square = [replace(start, step=None).vector(0, rows) for start in starts]
        for i, vector in enumerate(transposed(square)):
            with k.when(rows > i):
                (out + out.strides[-2] * i).store(left, vector, columns - left)


def launch(
    planner: Planner, operation: Operation, out: Tensor, *given: Any, indices: Tensor | None = None
) -> Tensor:
    """Write `out`, to whose shape the operands broadcast. Only a copy takes gaps in its rows."""
    numbers = dict(number=next((x for x in given if not isinstance(x, Tensor)), 0.0), limit=0)
    tensors = [x if isinstance(x, Tensor) else None for x in (out, *given)]
    first = unit = (1,) * (len(tensors) + 1)
    if indices is not None:
        indices, numbers["limit"] = dense(planner, indices), len((out, *given)[_INDEXED[operation]])
        first, tensors = (indices.numel(), out.stride(0), given[0].stride(0)), [out[0], given[0][0]]
    views = [(out if x is None else x).expand(tensors[0].shape) for x in tensors]  # type: ignore[union-attr]
    axes = _merged(views[0].shape, [view.stride() for view in views])
    for at, (size, *_, step) in enumerate(axes[:-1]):
        is_wide = min(size, axes[-1][0]) > _THIN and step == axes[-1][1] == 1
        if is_wide and operation == "copy" and out.dtype == torch.float32:
            operation = "transpose"
            axes.insert(-1, axes.pop(at))
    sizes, *steps = zip(first, *[unit] * (3 - len(axes)), *axes, strict=True)
    numbers |= {f"{name}_strides": own for name, own in zip(_NAMES, steps, strict=False)}
    height = _TASK // (width := min(sizes[-1], _SIDE if operation == "transpose" else _TASK))
    tasks = math.prod(sizes[:-2]) * -(-sizes[-2] // height) * -(-sizes[-1] // width)
    # Where an index is repeated, the last row must win.
    team = 1 if operation == "scatter" else threads.team(2 * math.prod(sizes))
    options = operation, len(sizes), tuple(own[-1] == 1 for own in steps)
    named = dict(zip(_NAMES, tensors, strict=False))
    run = planner.kernel(write, *options, **named, indices=indices)
    run(shape=sizes, height=height, width=width, fault=FAULT, tasks=tasks, threads=team, **numbers)
    return out


def _merged(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Each axis as its size and its strides, in the result's order, with neighbours made one."""
    axes: list[tuple[int, ...]] = []
    for size, *steps in sorted(zip(shape, *strides, strict=True), key=lambda axis: -axis[1]):
        if size > 1:
            if axes and axes[-1][1:] == tuple(size * step for step in steps):
                size *= axes.pop()[0]
            axes.append((size, *steps))
    return axes


def dense(planner: Planner, tensor: Tensor | None, order: Sequence[int] = ()) -> Any:
    """The tensor or a copy of it, whose axes lie in this order without gaps."""
    if tensor is None or (tensor.permute(*order) if order else tensor).is_contiguous():
        return tensor
    return launch(planner, "copy", planner.empty(tensor.shape, tensor.dtype, order), tensor)


def as_rows(planner: Planner, tensor: Tensor | None, shape: Sequence[int] = ()) -> Any:
    """The tensor or a copy of it, expanded to `shape`, as a matrix whose rows have no gaps."""
    if tensor is None:
        return None
    tensor = tensor.expand(shape) if shape else tensor
    (*outer, width), (*steps, step) = tensor.shape, tensor.stride()
    axes = [(size, stride) for size, stride in zip(outer, steps, strict=True) if size > 1]
    is_even = all(a[1] == b[0] * b[1] for a, b in pairwise(axes))
    if is_even and (step == 1 or width == 1):
        return tensor.as_strided((math.prod(outer), width), (axes[-1][1] if axes else 0, 1))
    return dense(planner, tensor).view(-1, width)


def as_column(planner: Planner, tensor: Tensor | None, shape: Sequence[int]) -> Any:
    """The same, for a tensor with one element for each row of `shape`."""
    return as_rows(planner, tensor, (*shape[:-1], 1))
