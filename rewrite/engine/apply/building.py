"""A match's conditions, and its replacement built on fake tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from rewrite.compiler.builtins.operators import truth
from rewrite.compiler.terms import TensorType, post_order
from rewrite.engine.graph import statements
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.evaluate import Evaluator
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.matches import Match
from rewrite.values import FOLD, Built, Declined, Value, leaves


@dataclass(frozen=True)
class Replacement:
    """The calls that would take the place of a match. None of them is in the graph yet."""

    results: tuple[Value, ...]
    calls: tuple[Built, ...]  # each after its arguments
    operands: tuple[Node, ...]  # the nodes that it reads when the program runs
    sizes: Mapping[Any, Value | float]  # what computes each symbolic size among its arguments


def evaluator_for(match: Match, facts: GraphFacts) -> Evaluator:
    rule, builder = match.rule, Builder(facts)
    if rule.new_writes.calls or rule.waivers.keys() - {"shared", "dtype"}:
        builder.shares, builder.wrapper = False, statements.form_for(facts, match.statements)
    return Evaluator(builder, {**match.steps, **match.bindings}.get, match.ask)


def check_conditions(match: Match, evaluator: Evaluator) -> None:
    for condition in match.rule.requires:
        holds = truth(evaluator.value(condition.test))
        if not holds and evaluator.builder.limit:
            raise Declined("limit", f"`{condition.text}` is not known: {evaluator.builder.limit}")
        if not holds:
            false = condition.message or f"`{condition.text}` is false"
            unknown = f"`{condition.text}` is not known to hold for every size"
            raise Declined("condition", unknown if holds is None else false, condition.text)


def check_frozen(match: Match, facts: GraphFacts) -> None:
    unknown = [
        (var, value)
        for var in match.rule.variables
        if isinstance(var.declared.type, TensorType) and var.declared.type.frozen
        for value in leaves(match.bindings.get(var))
        if value is not None and not (facts.constants.freeze and facts.constants.is_known(value))
    ]
    if unknown:
        # Name the obstacle that freezing would not remove, if there is one.
        var, value = max(unknown, key=lambda pair: facts.constants.origin(pair[1]))
        raise Declined("frozen", f"`{var.name}` {facts.constants.why_unknown(value)}")


def build(match: Match, evaluator: Evaluator, facts: GraphFacts) -> Replacement:
    rule, builder = match.rule, evaluator.builder
    evaluator.prepare(rule.steps)
    written = list(map(evaluator.value, rule.new_writes.calls))
    given = leaves([builder.listed(evaluator.value(result)) for result in rule.results])
    if len(given) != match.count:
        reason = f"the match has {match.count} results, the replacement {len(given)}"
        raise Declined("result", reason)
    results = tuple(given[at] for at in match.places)
    if not all(isinstance(result, Value) for result in results):
        raise Declined("build", "the replacement does not return a tensor")
    if match.undo:
        results = (match.undo(builder, results[0]),)
    sizes: dict[Any, Value | float] = {}

    def arguments(value: Value) -> list[Value]:
        if isinstance(value, Node) or value.op == FOLD:
            return []
        found = leaves([value.args, value.kwargs])
        for size in [leaf for leaf in found if isinstance(leaf, torch.SymInt | torch.SymFloat)]:
            found.append(sizes.setdefault(size.node.expr, facts.size_nodes.computing(size)))
        return [leaf for leaf in found if isinstance(leaf, Value)]

    order = list(post_order([*written, *results], arguments))
    if written:  # what a statement overwrites must be read before it
        order = list(post_order([*evaluator.known(rule.steps, set(order)), *order], arguments))
    calls = tuple(value for value in order if isinstance(value, Built))
    return Replacement(results, calls, tuple(v for v in order if isinstance(v, Node)), sizes)
