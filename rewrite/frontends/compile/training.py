"""Split a joint graph so that its forward half can be fused.

A fusion hides values that the backward half would read, such as attention weights. Those are
computed again on the way back, as the fused operators' own gradients do.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from rewrite.compat.dynamo import partitioners
from rewrite.compat.graphs import copy_graph, pytree
from rewrite.compat.operators import OpOverload
from rewrite.compiler.terms import Rule, post_order
from rewrite.engine.apply.legality import Plan
from rewrite.engine.driver import Observer, rewrite_graph
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.ops import effects
from rewrite.values import tensors_in


def partition(
    rules: Sequence[Rule],
    joint: GraphModule,
    inputs: Any,
    *,
    num_fwd_outputs: int,
    **options: Any,
) -> tuple[GraphModule, GraphModule]:
    hidden = _Hidden()
    forward = _forward_half(joint, num_fwd_outputs)
    kept = _reads_of_written_inputs(joint).intersection(node.name for node in forward.graph.nodes)
    rewrite_graph(forward, rules, Context(is_functional=True), hidden)
    for node in joint.graph.nodes:
        if hidden.names and node.name in kept:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        elif node.name in hidden.names:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    min_cut = partitioners.min_cut_rematerialization_partition
    split = min_cut if hidden.names else partitioners.default_partition
    return split(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)


def _reads_of_written_inputs(joint: GraphModule) -> set[str]:
    """The calls that cannot be repeated on the way back: their input has a new value by then."""
    calls = (node for node in joint.graph.nodes if isinstance(node.target, OpOverload))
    views = {target for node in calls for target in effects.written_by(node)}
    reads = set()
    for node in joint.graph.nodes:
        if not views.isdisjoint(node.all_input_nodes):
            if node.target is operator.getitem or getattr(node.target, "is_view", False):
                views.add(node)
            elif list(tensors_in(node.meta.get("val"))):
                reads.add(node.name)
    return reads


def _forward_half(joint: GraphModule, outputs: int) -> GraphModule:
    """A copy with only what the first outputs need. Each node holds its name in the original."""
    module = copy_graph(joint)
    output = module.graph.output_node()
    output.args = (pytree.tree_leaves(output.args)[:outputs],)
    needed = set(post_order([output], lambda node: node.all_input_nodes))
    for node in reversed(list(module.graph.nodes)):
        if node in needed or node.op == "placeholder":
            node.meta["custom"] = node.name  # a replacement inherits this key
        else:
            module.graph.erase_node(node)
    return module


class _Hidden(Observer):
    """Collects the names of the values that end up inside a replacement."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def before_rewrite(self, plan: Plan, facts: GraphFacts) -> None:
        inside = (node for node in plan.erased if node not in plan.match.roots)
        self.names.update(node.meta.get("custom", "") for node in inside)
