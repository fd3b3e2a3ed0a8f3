"""Make int8 codes of the rows of a layer's input, and note each row's scale and zero."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.codes import DYNAMIC, Quantizer
from rewrite.kernels.cpu import live
from rewrite.kernels.cpu.elementwise import as_rows
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory, rounded
from rewrite.kernels.cpu.jit.values import Int, Real


class Specialization(NamedTuple):
    """All that one build is specialised on."""

    dtype: torch.dtype
    scheme: str
    per_row: bool
    divide: bool
    scales: torch.dtype | None
    zeros: torch.dtype | None
    live: bool


class _Reach:
    """How far some numbers go below 0 and above it. A NaN stays."""

    def __init__(self, k: Builder, is_symmetric: bool) -> None:
        self._k, self._is_symmetric = k, is_symmetric
        self._below, self._above = k.cell(k.vector(0.0)), k.cell(k.vector(0.0))

    def add(self, row: Memory, size: Int) -> None:
        def step(i: Int, count: Int | None) -> None:
            x = row.vector(i, count)
            self._above.set(self._above.get().peak(x if self._is_symmetric else x.at_least(0.0)))
            if not self._is_symmetric:
                self._below.set(self._below.get().peak(x.at_most(0.0)))

        self._k.along(size, step)

    def sides(self) -> tuple[Real, Real]:
        return self._below.get().across(Real.peak), self._above.get().across(Real.peak)


def write_reach(k: Builder, dtype: torch.dtype) -> None:
    """The least and the greatest element of each task's rows."""
    rows, x, found = live.Rows(k, False), k.tensor(dtype), k.tensor(torch.float32)
    (stride,) = k.integers("row_stride")
    with k.tasks() as task:
        reach = _Reach(k, False)
        with rows.each(task) as row:
            reach.add(x + row * stride, rows.width)
        below, above = reach.sides()
        found.store(2 * task, -below)
        found.store(2 * task + 1, above)


def write(k: Builder, spec: Specialization) -> None:
    rows, x, found = live.Rows(k, spec.live), k.tensor(spec.dtype), k.tensor(torch.float32)
    scales, zeros = (k.tensor(dtype or torch.float32) for dtype in (spec.scales, spec.zeros))
    codes, notes = k.tensor(torch.int8), k.tensor(torch.float32)
    stride, scale_stride, zero_stride = k.integers("row_stride scale_stride zero_stride")
    (tasks,), (low, high, shift, eps) = k.integers("tasks"), k.reals("low high shift eps")

    def chosen(numbers: Memory, size: Int) -> tuple[Real, Real]:
        """Each step is rounded to the input's dtype, as PyTorch's own steps are."""
        reach = _Reach(k, spec.scheme == "symmetric")
        reach.add(numbers, size)
        below, above = reach.sides()
        span = rounded(below + above, spec.dtype)
        levels = (high - low) * (0.5 if spec.scheme == "symmetric" else 1.0)
        scale = rounded(rounded(span / levels, spec.dtype).at_least(eps), spec.dtype)
        if spec.scheme == "symmetric":
            return scale, scale.like(0.0)
        return scale, (low + rounded(below / scale, spec.dtype).round()).at_most(high)

    whole = chosen(found, 2 * tasks) if spec.scheme in DYNAMIC and not spec.per_row else None
    with k.tasks() as task, rows.each(task) as row:
        source, target = x + row * stride, codes + row * rows.width
        if spec.scheme in DYNAMIC:
            scale, zero = whole or chosen(source, rows.width)
        else:
            scale = scales.scalar(row * scale_stride)
            zero = zeros.scalar(row * zero_stride).round() if spec.zeros else scale.like(0.0)
        notes.store(2 * row, scale)
        notes.store(2 * row + 1, zero - shift)
        inverse = 1.0 / scale

        def step(i: Int, count: Int | None) -> None:
            y = source.vector(i, count)
            if spec.scheme != "codes":
                y = (y / scale if spec.divide else y * inverse).round() + zero
            y = y.at_least(low).at_most(high)
            target.store(i, y.equals(y).choose(y, 0.0) - shift, count)

        k.along(rows.width, step)


def launch(
    planner: Planner,
    x: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    flags: Tensor | None,
    quantizer: Quantizer,
) -> tuple[Tensor, Tensor]:
    """Gives the codes, and a scale and a zero for each row. Dead rows are left out."""
    flags, numbers = live.blocking(planner, flags, x.shape)
    codes, notes = (
        planner.empty(x.shape, torch.int8),
        planner.empty((numbers["rows"], 2), torch.float32),
    )
    scales, numbers["scale_stride"] = as_rows(planner, scales, (*x.shape[:-1], 1))
    zeros, numbers["zero_stride"] = as_rows(planner, zeros, (*x.shape[:-1], 1))
    x, numbers["row_stride"] = as_rows(planner, x)
    found = None
    if quantizer.quantize in DYNAMIC and not quantizer.per_row:
        found = planner.empty((numbers["tasks"], 2), torch.float32)
        planner.launch(write_reach, x.dtype, None, x, found, **numbers)
    dtypes: Any = (None if given is None else given.dtype for given in (scales, zeros))
    options = quantizer.quantize, quantizer.per_row, quantizer.divide
    spec = Specialization(x.dtype, *options, *dtypes, live=flags is not None)  # type: ignore[misc]
    numbers |= dict(quantizer._asdict(), shift=quantizer.shift)
    planner.launch(write, spec, flags, x, found, scales, zeros, codes, notes, **numbers)
    return codes, notes
