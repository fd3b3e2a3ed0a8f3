"""Which calls could tell a tensor from a copy of it, or from one with other strides."""

from __future__ import annotations

from torch.fx import Node

from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.aliases import reads_metadata
from rewrite.engine.graph.facts import GraphFacts
from rewrite.ops import effects, schemas, traits


def ignores_layout(node: Node, facts: GraphFacts) -> bool:
    is_pure = effects.effect_of(node) is effects.Effect.PURE
    if not isinstance(node.target, OpOverload):
        return is_pure
    if reads_metadata(node):
        return schemas.by_name(node.target, node.args, node.kwargs).get("stride") is None
    call = facts.calls.of(node)
    if call is None or (call.name == "aten.view" and call.view is None):
        return False
    if not (is_pure and traits.ignores_layout(call.op, call.args)):
        return False
    return not effects.written_by(node) or facts.aliases.updates_privately(node)
