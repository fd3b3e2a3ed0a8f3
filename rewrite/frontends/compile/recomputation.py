"""Gradients for a user's rules, whose replacements may have none.

The value comes from the replacement, and the gradient from computing what it replaced again.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from rewrite.compat.graphs import copy_graph
from rewrite.compiler.terms import post_order
from rewrite.engine.apply.legality import Plan
from rewrite.engine.apply.splice import Change
from rewrite.engine.driver import Observer
from rewrite.ops import effects, traits
from rewrite.patterns.loader import builtin
from rewrite.replacements.selection.recompute import recomputed
from rewrite.values import leaves, mapped


class Recomputation(Observer):
    """Watches the rewriting of one graph. `attach` then gives it the original's gradients."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._original = module, copy_graph(module)
        # The original's node for each one that has the same value.
        self._old = dict(zip(module.graph.nodes, self._original.graph.nodes, strict=True))
        self._foreign: set[Node] = set()  # the calls whose own gradients are not relied on

    def after_rewrite(self, plan: Plan, change: Change) -> None:
        match = plan.match
        for root, result in zip(match.roots, change.results, strict=True):
            if root in self._old:
                self._old.setdefault(result, self._old[root])
        # A write or an effect cannot be repeated, so there the replacement needs a gradient.
        acts = any(map(effects.written_by, match.statements)) or set(plan.waivers) - {"shared"}
        if not acts and (match.rule not in builtin() or self._foreign.intersection(plan.erased)):
            self._foreign.update(n for n in change.made if not getattr(n.target, "is_view", False))

    def attach(self) -> None:
        graph = self._module.graph
        ends = (leaves(each.output_node().args) for each in (graph, self._original.graph))
        old = dict(zip(*ends, strict=True)) | self._old
        linked: dict[Node, Node] = {}  # for a node of the original, its value with its history
        loose: set[Node] = set()  # values without one
        waiting: list[Node] = []  # one result of a rule may have been computed from a later one
        for node in list(graph.nodes):
            is_loose = node in self._foreign or not loose.isdisjoint(node.all_input_nodes)
            if (node in old and not is_loose) or set(waiting).intersection(node.all_input_nodes):
                for result in sorted(waiting, key=old.__getitem__):
                    with graph.inserting_before(node):
                        linked[old[result]] = self._attached(result, old[result], linked)
                waiting.clear()
            if is_loose and node.op != "output":
                with graph.inserting_before(node):
                    for arg in [arg for arg in node.all_input_nodes if arg not in loose]:
                        node.replace_input_with(arg, graph.call_function(_detached, (arg,)))
                is_result = node in old and isinstance(node.meta.get("val"), Tensor)
                (waiting.append if is_result else loose.add)(node)
            elif node in old:
                linked[old[node]] = node
        self._module.recompile()

    def _attached(self, node: Node, old: Node, linked: Mapping[Node, Node]) -> Node:
        """Compute `old` from the nearest values that the rewritten graph still has."""
        steps = sorted(post_order([old], lambda n: () if n in linked else n.all_input_nodes))
        inputs, part = [step for step in steps if step in linked], Graph()
        copies = {step: part.placeholder(step.name) for step in inputs}
        if any(effects.written_by(step) for step in steps if step not in linked):
            copies = {step: part.call_function(_copied, (copies[step],)) for step in inputs}
        for step in (step for step in steps if step not in linked):
            copies[step] = part.node_copy(step, copies.__getitem__)
            if step.target in traits.STRICT_VIEWS:  # an input may have other strides now
                copies[step].target = torch.ops.aten.reshape.default
        part.output(copies[old])
        self._module.add_submodule(name := f"was_{node.name}", GraphModule(self._original, part))
        given = node.graph.get_attr(name), node, *map(linked.get, inputs)
        result = node.graph.call_function(_with_gradient_of, given)
        node.replace_all_uses_with(result, lambda user: user is not result)
        return result


def _with_gradient_of(original: GraphModule, value: Tensor, *inputs: Any) -> Tensor:
    return recomputed(lambda *_: value.detach(), original.forward, inputs)


def _detached(value: Any) -> Any:
    return mapped(value, lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
