"""Copies, casts and single steps of arithmetic, on any strides. Each gives PyTorch's very bits.

Only a transposing copy is faster than PyTorch's, but all can be launched from a table.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit import operands, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import transposed
from rewrite.kernels.cpu.jit.machine import FAULT, Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": operator.truediv,
    "relu": lambda x: x.at_least(0.0),
    "cast": lambda x: x,
}
# These copy too. Indices choose along the first axis, of the result or of the operand.
_INDEXED = {"scatter": 0, "gather": 1}
_TASK, _SIDE = 1 << 14, 1 << 7  # elements, and those along one side of a square task
_THIN = 8  # a side that is no longer is quicker to copy element by element


class Specialization(NamedTuple):
    """All that one build is specialised on. No size is part of it."""

    operation: str
    rank: int
    dtypes: tuple[torch.dtype | None, ...]
    """The result's, and then each operand's. None stands for a number."""
    is_dense: tuple[bool, ...]
    indices: torch.dtype


def write(k: Builder, spec: Specialization) -> None:
    def axes(name: str) -> list[Int]:
        return k.integers(" ".join(f"{name}{axis}" for axis in range(spec.rank)))

    _, *outer, rows, columns = axes("size")
    (height, width, limit), (number,) = k.integers("height width limit"), k.reals("number")
    steps = [axes(f"tensor{at}_") for at in range(len(spec.dtypes))]
    indices, fault = k.tensor(spec.indices), k.tensor(torch.float32)
    tensors = [
        k.tensor(dtype or torch.float32, None if is_dense else own[-1])
        for dtype, is_dense, own in zip(spec.dtypes, spec.is_dense, steps, strict=True)
    ]
    with k.tasks() as task:
        rest, left = divmod(task, columns.ceil_div(width))
        rest, top = divmod(rest, rows.ceil_div(height))
        count = (columns - left * width).min(width)
        for axis, size in reversed(list(enumerate(outer, 1))):
            rest, index = divmod(rest, size)
            tensors = [t + own[axis] * index for t, own in zip(tensors, steps, strict=True)]
        if (chosen := _INDEXED.get(spec.operation)) is not None:
            index = indices.integer(rest)
            tensors[chosen] += steps[chosen][0] * index
            tensors[1 - chosen] += steps[1 - chosen][0] * rest
            count = index.is_index_of(limit).choose(count, 0)
            with k.when(count.equals(0)):
                fault.store(0, number.like(1.0))
        stop, is_square = (top * height + height).min(rows), spec.operation == "transpose"
        with k.when(count > 0), k.loop(top * height, stop, k.lanes if is_square else 1) as row:
            pairs = zip(tensors, steps, strict=True)
            out, *given = ((t + own[-2] * row).at(left * width) for t, own in pairs)

            def compute(i: Int, n: Int | None) -> None:
                pairs = zip(given, spec.dtypes[1:], strict=True)
                terms = (t.vector(i, n) if dtype else number for t, dtype in pairs)
                out.store(i, _OPERATIONS[spec.operation](*terms), n)

            if spec.operation in _OPERATIONS:
                k.along(count, compute)
            elif is_square:
                _transpose(k, out, steps[0][-2], given[0], stop - row, count)
            elif all(spec.is_dense):
                out.copy(given[0], count)
            else:
                with k.loop(0, count) as i:
                    out.at(i).copy(given[0].at(i), 1)


def _transpose(k: Builder, out: Memory, pitch: Int, x: Memory, rows: Int, columns: Int) -> None:
    """Copy up to a vector's worth of rows, square by square. The columns of `x` are dense."""
    with k.loop(0, columns, k.lanes) as left:
        starts = (x.at((left + i).min(columns - 1)) for i in range(k.lanes))
        square = [replace(start, step=None).vector(0, rows) for start in starts]
        for i, vector in enumerate(transposed(square)):
            with k.when(rows > i):
                (out + pitch * i).store(left, vector, columns - left)


def launch(
    planner: Planner, operation: str, out: Tensor, *given: Any, indices: Tensor | None = None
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
    numbers |= operands.strides("size", sizes)
    for at, own in enumerate(steps):
        numbers |= operands.strides(f"tensor{at}_", own)
    height = _TASK // (width := min(sizes[-1], _SIDE if operation == "transpose" else _TASK))
    tasks = math.prod(sizes[:-2]) * -(-sizes[-2] // height) * -(-sizes[-1] // width)
    # Where an index is repeated, the last row must win.
    team = 1 if operation == "scatter" else threads.team(2 * math.prod(sizes))
    dtypes, are_dense = (x if x is None else x.dtype for x in tensors), (s[-1] == 1 for s in steps)
    kind = torch.int64 if indices is None else indices.dtype
    spec = Specialization(operation, len(sizes), tuple(dtypes), tuple(are_dense), kind)
    numbers |= dict(height=height, width=width, tasks=tasks, threads=team)
    planner.launch(write, spec, indices, None if indices is None else FAULT, *tensors, **numbers)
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


def dense(planner: Planner, tensor: Tensor, order: Sequence[int] = ()) -> Tensor:
    """The tensor or a copy of it, whose axes lie in this order without gaps."""
    if (tensor.permute(*order) if order else tensor).is_contiguous():
        return tensor
    return launch(planner, "copy", planner.empty(tensor.shape, tensor.dtype, order), tensor)


def as_rows(planner: Planner, tensor: Tensor | None, shape: Sequence[int] = ()) -> tuple[Any, int]:
    """The tensor or a copy of it, as evenly spaced rows of `shape`; and the distance of those."""
    if tensor is None:
        return None, 0
    tensor = tensor.expand(shape or tensor.shape)
    *outer, step = tensor.stride()
    axes = [(size, stride) for size, stride in zip(tensor.shape, outer, strict=False) if size > 1]
    is_even = all(a[1] == b[0] * b[1] for a, b in pairwise(axes))
    if is_even and (step == 1 or tensor.shape[-1] == 1):
        return tensor, axes[-1][1] if axes else 0
    return dense(planner, tensor), tensor.shape[-1]


def as_vectors(planner: Planner, *tensors: Tensor | None) -> list[Any]:
    return [as_rows(planner, tensor)[0] for tensor in tensors]
