"""Read a number that is known only at run time, such as the root of a size, as a tensor."""

from __future__ import annotations

import torch

from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.equivalents.provider import Reading
from rewrite.ops import traits
from rewrite.values import Value


def has_symbol(facts: GraphFacts, call: NormalCall) -> bool:
    """Whether a call is arithmetic of a tensor with such a number."""
    other = call.args["other"] if call.name in traits.TAKES_NUMBERS else None
    held = facts.fakes.of(other) if isinstance(other, Value) else other
    return type(held) in (torch.SymInt, torch.SymFloat)


def readings(builder: Builder, value: Value) -> list[Reading]:
    call, result = builder.facts.calls.of(value), builder.facts.fakes.tensor(value)
    if not (call and has_symbol(builder.facts, call)) or result is None:
        return []
    if not result.is_floating_point() or not result.dim():
        return []
    kind = dict(dtype=torch.promote_types(result.dtype, torch.float32), device=result.device)
    number = builder.call(torch.ops.aten.scalar_tensor.default, call.args["other"], **kind)
    reading = Reading(builder, [value])
    reading.value = reading.call(call.op, call.args | {"other": number})
    return [reading] if builder.tensor(reading.value, "a number").dtype == result.dtype else []
