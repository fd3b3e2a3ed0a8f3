"""Make int8 codes of the rows of a layer's input, and note each row's scale and zero."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.codes import DYNAMIC, Quantizer
from rewrite.kernels.cpu import live
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory, rounded
from rewrite.kernels.cpu.jit.values import Int, Real


class _Reach:
    """How far some numbers go below 0 and above it. A NaN stays."""

    def __init__(self, k: Builder, is_symmetric: bool) -> None:
        self._k, self._is_symmetric = k, is_symmetric
        self._below, self._above = k.cell(k.vector(0.0)), k.cell(k.vector(0.0))

    def add(self, row: Memory, size: Int) -> None:
        for i, count in self._k.along(size):
            x = row.vector(i, count)
            self._above.set(self._above.get().peak(x if self._is_symmetric else x.at_least(0.0)))
            if not self._is_symmetric:
                self._below.set(self._below.get().peak(x.at_most(0.0)))

    def sides(self) -> tuple[Real, Real]:
        return self._below.get().across(Real.peak), self._above.get().across(Real.peak)


def write_reach(k: Builder) -> None:
    """The least and the greatest element of each task's rows."""
    rows, x, found = live.Rows(k), k.tensor("x", rank=2), k.tensor("found")
    with k.tasks() as task:
        reach = _Reach(k, False)
        with rows.each(task) as row:
            reach.add(x.row(row), rows.width)
        below, above = reach.sides()
        found.store(2 * task, -below)
        found.store(2 * task + 1, above)


def write(k: Builder, scheme: str, divides: bool) -> None:
    """If one scale serves all rows, `found` has what `write_reach` gives."""
    rows, (x, scales, zeros) = live.Rows(k), k.tensors("x x_scales? x_zeros?", rank=2)
    found, codes, notes = k.tensors("found? codes notes")
    (tasks,), (low, high, shift, eps) = k.integers("tasks"), k.reals("low high shift eps")

    def chosen(numbers: Memory, size: Int) -> tuple[Real, Real]:
        """Each step is rounded to the input's dtype, as PyTorch's own steps are."""
        reach = _Reach(k, scheme == "symmetric")
        reach.add(numbers, size)
        below, above = reach.sides()
        span = rounded(below + above, x.dtype)
        levels = (high - low) * (0.5 if scheme == "symmetric" else 1.0)
        scale = rounded(rounded(span / levels, x.dtype).at_least(eps), x.dtype)
        if scheme == "symmetric":
            return scale, scale.like(0.0)
        return scale, (low + rounded(below / scale, x.dtype).round()).at_most(high)

    whole = chosen(found, 2 * tasks) if found else None
    with k.tasks() as task, rows.each(task) as row:
        source, target = x.row(row), codes + row * rows.width
        if scheme in DYNAMIC:
            scale, zero = whole or chosen(source, rows.width)
        else:
            scale = scales.row(row).scalar()
            zero = zeros.row(row).scalar().round() if zeros else scale.like(0.0)
        notes.store(2 * row, scale)
        notes.store(2 * row + 1, zero - shift)
        inverse = 1.0 / scale
        for i, count in k.along(rows.width):
            y = source.vector(i, count)
            if scheme != "codes":
                y = (y / scale if divides else y * inverse).round() + zero
            y = y.at_least(low).at_most(high)
            target.store(i, y.equals(y).choose(y, 0.0) - shift, count)


def launch(planner: Planner, x: Tensor, quantizer: Quantizer, **columns: Any) -> dict[str, Tensor]:
    """Gives the codes of a matrix as `x`, and a scale and a zero for each live row as `notes`.

    `columns` are x_scales, x_zeros and live.
    """
    codes, notes = planner.empty(x.shape, torch.int8), planner.empty((len(x), 2), torch.float32)
    numbers, found = live.blocking(x.shape), None
    if quantizer.quantize in DYNAMIC and not quantizer.per_row:
        found = planner.empty((numbers["tasks"], 2), torch.float32)
        planner.kernel(write_reach, x=x, found=found)(**numbers)
    options = quantizer.quantize, quantizer.divide
    run = planner.kernel(write, *options, x=x, found=found, codes=codes, notes=notes, **columns)
    run(**numbers, **quantizer._asdict(), shift=quantizer.shift)
    return dict(x=codes, notes=notes)
