"""Carry out a plan. Everything that can fail is done before the graph is touched."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from rewrite.compat.graphs import is_erased
from rewrite.compiler.terms import post_order
from rewrite.engine.apply.legality import Plan
from rewrite.engine.graph.facts import GraphFacts
from rewrite.values import AFTER, FOLD, Built, Value, mapped


@dataclass(frozen=True)
class Change:
    """The nodes that a rewrite has affected, around which rules may match now."""

    made: list[Node]
    rewired: list[Node]  # they have a new argument
    touched: list[Node]  # they are gone, or their users have changed
    results: list[Node]  # what has taken the place of each root


def splice(plan: Plan, facts: GraphFacts, announce: Callable[[Plan, GraphFacts], None]) -> Change:
    match, replacement = plan.match, plan.replacement
    lowered = facts.autocast.lowered_operands(replacement.calls)
    folds = (call for call in replacement.calls if call.op == FOLD)
    folded = {call: facts.constants.fold(call, call in lowered) for call in folds}
    announce(plan, facts)
    facts.autocast.remember()

    for node in facts.dead:
        facts.erase(node)
    facts.dead.clear()
    made: list[Node] = []
    rewired = [user for root in match.roots for user in root.users]
    touched = list(replacement.operands)
    nodes: dict[Value, Node] = {}

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, torch.SymInt | torch.SymFloat):
            leaf = replacement.sizes[leaf.node.expr]
        return nodes.get(leaf, leaf) if isinstance(leaf, Value) else leaf

    def emit(calls: Iterable[Built], like: Node) -> None:
        for call in calls:
            if call.op == AFTER:
                nodes[call] = argument(call.args[0])
                continue
            if call in folded:
                node = facts.constants.store(folded[call])
            else:
                args, kwargs = mapped((call.args, call.kwargs), argument)
                node = facts.add_call(call.target, args, kwargs, call.meta["val"], like)
                facts.aliases.note_writes(node)
            nodes[call] = node
            made.append(node)

    for node, held in plan.retyped.items():
        facts.retype(node, held)
        rewired.append(node)
    with facts.graph.inserting_before(plan.before):
        emit(replacement.calls, match.anchor)
        for root, result in zip(match.roots, replacement.results, strict=True):
            new = argument(result)
            if root in plan.copied:
                held = facts.fakes.like(facts.fakes.of(root))
                new = facts.add_call(torch.ops.aten.clone.default, (new,), {}, held, root)
                facts.copies.add(new)
                made.append(new)
            facts.aliases.adopt(new, root, made)
            facts.redirect(root, new)
            nodes[root] = new
    for query, size in plan.queries.items():
        if not is_erased(query):
            with facts.graph.inserting_before(query):
                steps = post_order([size], lambda v: v.all_input_nodes if type(v) is Built else ())
                emit((step for step in steps if isinstance(step, Built)), query)
            if isinstance(answer := nodes.setdefault(query, argument(size)), Node):
                facts.aliases.adopt(answer, query, [answer])
            facts.redirect(query, answer)
            touched += [query, *query.all_input_nodes]
    for node in sorted(plan.erased, reverse=True):
        for user in list(node.users):
            facts.erase(user)  # a query, which has been answered
        touched += [node, *node.all_input_nodes]
        facts.erase(node)
    touched += facts.sweep(touched)
    rewired = [node for node in rewired if not is_erased(node)]
    return Change(made, rewired, touched, [nodes[root] for root in match.roots])
