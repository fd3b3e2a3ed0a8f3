"""A mixture of experts: two grouped products, the gate between them, and the weighted sum."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rewrite.kernels.cpu import elementwise, live
from rewrite.kernels.cpu.elementwise import dense
from rewrite.kernels.cpu.jit import operands
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import Activation
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.values import Real
from rewrite.kernels.launch import Launcher


@dataclass(frozen=True)
class Gate:
    """The function between the products, as the operator has it."""

    activation: Activation
    gated: bool
    interleaved: bool
    limit: float | None
    offset: float

    def operands(self, hidden: Tensor) -> Sequence[Tensor]:
        if self.gated and self.interleaved:
            return hidden[..., ::2], hidden[..., 1::2]
        return hidden.chunk(1 + self.gated, -1)

    def __call__(self, y: Real, partner: Real | None = None) -> Real:
        if partner is None:
            return self.activation(y)
        if (limit := self.limit) is not None:
            y, partner = y.at_most(limit), partner.at_most(limit).at_least(-limit)
        return self.activation(y) * (partner + self.offset if self.offset else partner)


def for_each(function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """Packs or unpacks each matrix of a stack."""
    first = function(stack[0])
    result = operands.on_huge_pages(first.new_empty(len(stack), *first.shape))
    for at, place in enumerate(result):
        place.copy_(function(stack[at]) if at else first)
    return result


def write_sum(k: Builder) -> None:
    rows, (slots, experts) = live.Rows(k), k.integers("slots experts")
    y, chosen, shares, out = k.tensors("y chosen shares out")
    with k.tasks() as task, rows.each(task) as row:
        for i, n in k.along(rows.width):
            total = k.cell(k.vector(0.0))
            with (
                k.loop(row * slots, (row + 1) * slots) as slot,
                k.when(chosen.integer(slot).is_index_of(experts)),
            ):
                own = (y + slot * rows.width).vector(i, n)
                total.set(own.fma(shares.scalar(slot), total.get()))
            out.store(row * rows.width + i, total.get(), n)


def launch(
    planner: Planner, x: Tensor, layers: Mapping[str, Launcher], gate: Gate, **given: Any
) -> Tensor:
    """`given` are the operator's other tensors. The `layers` launch the products up and down."""
    chosen, shares = dense(planner, given["chosen"]), dense(planner, given["shares"])

    def through(name: str, x: Tensor) -> Tensor:
        terms = {term: given[f"{name}_{term}"] for term in ("scales", "zeros", "bias")}
        return layers[name](planner, x=x, weight=given[name], chosen=chosen, **terms)

    parts = gate.operands(through("up", x))
    gated = elementwise.launch(planner, gate, planner.empty(parts[0].shape, x.dtype), *parts)
    y = through("down", gated)
    out = planner.empty((*x.shape[:-1], y.shape[-1]), x.dtype)
    run = planner.kernel(write_sum, y=y, chosen=chosen, shares=shares, out=out)
    run(slots=chosen.shape[-1], experts=len(given["up"]), **live.blocking(out.shape))
    return out
