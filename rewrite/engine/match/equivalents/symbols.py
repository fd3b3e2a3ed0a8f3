"""A number that is known only at run time, such as the root of a size, is a tensor of rank 0."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.automaton import State
from rewrite.engine.match.equivalents.provider import Equivalent, Provider, Request
from rewrite.ops import traits
from rewrite.values import Value


class Symbols(Provider):
    order = 4

    def state(self, value: Value, call: NormalCall | None) -> State | None:
        other = call.args["other"] if call and call.name in traits.TAKES_NUMBERS else None
        held = self.facts.fakes.of(other) if isinstance(other, Value) else other
        return self.automaton.tensor if type(held) in (torch.SymInt, torch.SymFloat) else None

    def of(self, value: Value, request: Request) -> Iterator[Equivalent]:
        call, result = self.facts.calls.of(value), self.builder.tensor(value, "a number")
        if call and self.state(value, call) and result.is_floating_point() and result.dim():
            op = torch.ops.aten.scalar_tensor.default
            dtype = torch.promote_types(result.dtype, torch.float32)
            number = self.builder.call(op, call.args["other"], dtype=dtype, device=result.device)
            found = self.virtual.named(call.op, call.args | {"other": number})
            if self.facts.fakes.have_one_type(value, found):
                yield Equivalent(found, [value])
