"""For any one call that is left in a rewritten graph, the rule that comes nearest to taking it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch.fx import Node

from rewrite.compat.symbols import NeedsGuard
from rewrite.compiler.terms import Rule
from rewrite.engine.driver import plan_rewrite
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.match import pattern_analysis
from rewrite.engine.match.budget import Budget
from rewrite.engine.match.index import Index
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.matches import matches
from rewrite.tools.explain import forgiving, leftovers, wording
from rewrite.values import Declined


def nearest_rule(node: Node, rules: Sequence[Rule], context: Context) -> tuple[str, str]:
    """A rule's name, which is empty if none comes near, and what stands in its way."""
    module = node.graph.owning_module
    assert module is not None
    with (fakes := Fakes(module, context.ranges)).session():
        index = Index(rules, GraphFacts(module, fakes, replace(context, log=None, gate=None)))
        found = []
        for rule in rules:
            with contextlib.suppress(Declined, NeedsGuard):
                found += [(rank, rule.name, why) for rank, why in _misses(rule, node, index)]
    nothing = (), "", "no rule comes near to matching it"
    return max(found, key=lambda miss: miss[0], default=nothing)[1:]


def _misses(rule: Rule, node: Node, index: Index) -> Iterator[tuple[tuple[int, int], str]]:
    """They rank by the steps that match, and then a declined match comes first."""
    facts, last = index.facts, rule.outputs[0]
    for root in (root for root in leftovers.following(node) if index.may_be_root(last, root)):
        if (match := next(matches(Matcher(rule, index), root), None)) and node in match.covered:
            try:
                plan_rewrite(match, facts)
            except Declined as declined:
                steps = sum(map(facts.calls.computes, match.covered))
                is_easy = declined.check == "frozen" and not facts.constants.freeze
                reason = declined.reason + "; try `freeze`" * is_easy
                yield (steps, 2 + is_easy), f"it matches, and is declined: {reason}"
        near = forgiving.nearest(rule, root, index, Budget())
        if near and node in near.match.covered:
            yield (near.steps - 1, 1), wording.sentence(near.mismatch, facts)
    is_named = facts.calls.name(node) in pattern_analysis.operators(last)
    stuck = leftovers.furthest(rule, node, index) if is_named else None
    if stuck and stuck.progress[0] and (steps := stuck.progress[1] // 3) > 1:
        yield (steps, 0), wording.stuck_at(stuck, facts)
