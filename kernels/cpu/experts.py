"""A mixture of experts: two grouped products, the gate between them, and the weighted sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.cpu import live
from rewrite.kernels.cpu.elementwise import dense
from rewrite.kernels.cpu.jit import operands
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import activation
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.launch import Launcher


class Gate(NamedTuple):
    """As the operator has it."""

    activation: str
    slope: float
    gated: bool
    interleaved: bool
    limit: float | None
    offset: float


def for_each(function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """Packs or unpacks each matrix of a stack."""
    first = function(stack[0])
    result = operands.on_huge_pages(first.new_empty(len(stack), *first.shape))
    for at, place in enumerate(result):
        place.copy_(function(stack[at]) if at else first)
    return result


def write_gate(k: Builder, spec: tuple[torch.dtype, Gate]) -> None:
    (dtype, gate), rows = spec, live.Rows(k, False)
    alternates = gate.gated and gate.interleaved
    hidden, out = k.tensor(dtype, k.integer(2) if alternates else None), k.tensor(dtype)
    with k.tasks() as task, rows.each(task) as row:
        gates = hidden + row * rows.width * (1 + gate.gated)

        def compute(i: Int, n: Int | None) -> None:
            y, partner = gates.vector(i, n), k.vector(1.0)
            if gate.gated:
                partner = (gates + (1 if alternates else rows.width)).vector(i, n)
                if (limit := gate.limit) is not None:
                    y, partner = y.at_most(limit), partner.at_most(limit).at_least(-limit)
                partner = partner + gate.offset if gate.offset else partner
            out.store(row * rows.width + i, activation(*gate[:2])(y) * partner, n)

        k.along(rows.width, compute)


def write_sum(k: Builder, dtypes: tuple[torch.dtype, ...]) -> None:
    rows, (slots, experts) = live.Rows(k, False), k.integers("slots experts")
    y, chosen, shares, out = map(k.tensor, dtypes)
    with k.tasks() as task, rows.each(task) as row:

        def compute(i: Int, n: Int | None) -> None:
            total = k.cell(k.vector(0.0))
            with (
                k.loop(row * slots, (row + 1) * slots) as slot,
                k.when(chosen.integer(slot).is_index_of(experts)),
            ):
                own = (y + slot * rows.width).vector(i, n)
                total.set(own.fma(shares.scalar(slot), total.get()))
            out.store(row * rows.width + i, total.get(), n)

        k.along(rows.width, compute)


def launch(
    planner: Planner, *tensors: Any, layers: Sequence[Launcher], gate: Gate, **_: Any
) -> Any:
    """Each of the `layers` takes its input, weight, scales, zeros and bias, and `chosen`."""
    x, up, down, *rest = tensors
    chosen, shares = (dense(planner, t) for t in rest[:2])
    biases = [t if t is None else dense(planner, t) for t in rest[2:4]]
    hidden = layers[0](planner, x, up, *rest[4:6], biases[0], chosen=chosen)
    gated = planner.empty((*chosen.shape, up.shape[1] // (1 + gate.gated)), x.dtype)
    numbers = live.blocking(planner, None, gated.shape)[1]
    planner.launch(write_gate, (x.dtype, gate), None, hidden, gated, **numbers)
    y = layers[1](planner, gated, down, *rest[6:], biases[1], chosen=chosen)
    given = y, chosen, shares, planner.empty((*x.shape[:-1], down.shape[1]), x.dtype)
    numbers = live.blocking(planner, None, given[-1].shape)[1]
    numbers |= dict(slots=chosen.shape[-1], experts=len(up))
    planner.launch(write_sum, tuple(t.dtype for t in given), None, *given, **numbers)
    return given[-1]
