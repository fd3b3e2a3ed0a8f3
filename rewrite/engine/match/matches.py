"""Every way in which a rule matches at a node, best first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.builtins.operators import truth
from rewrite.compiler.terms import Rule, Term
from rewrite.engine.graph import statements
from rewrite.engine.graph.builder import Builder, needs_virtual
from rewrite.engine.graph.evaluate import Ask, Unbound, from_the_front
from rewrite.engine.match.equivalents.provider import Equivalent
from rewrite.engine.match.matcher import Matcher, Taken
from rewrite.engine.match.search import DONE, EVERY_CHOICE
from rewrite.engine.match.steps import outputs, patterns, siblings
from rewrite.ops.views import View
from rewrite.values import Declined, Value


@dataclass(frozen=True)
class Match:
    """`roots` are the nodes that the rule's results replace, and `covered` all that it matched."""

    rule: Rule
    roots: tuple[Node, ...]
    places: tuple[int, ...]
    """For each root, which of the `count` results replaces it. An unused result has no root."""
    count: int
    statements: tuple[Node, ...]
    covered: tuple[Node, ...]
    bindings: Mapping[Term, Any]
    """The variables."""
    steps: Mapping[Term, Any]
    """What each term of the rule has matched, if a statement or a condition needs that."""
    path: tuple[Taken, ...]
    """The number of the case that each use of a pattern took, and the same for `maybe` steps."""
    ask: Ask
    undo: Callable[[Builder, Value], Value] | None
    """If the root was matched with its axes rearranged, this puts the replacement's back."""

    @property
    def anchor(self) -> Node:
        """The node that stands for the match in a report."""
        return (self.roots or self.statements)[0]


def matches(m: Matcher, root: Node) -> Iterator[Match]:
    """Those in the graph as it is written. If there are none, those through equivalents."""
    rule, facts, is_found = m.rule, m.facts, False
    # What a rewrite has made is not rearranged, so two rules cannot feed each other that way.
    m.may_round = rule.numerics == "rounding" and root not in facts.made
    for match in _search(m, root):
        is_found = m.is_strict
        yield match
    if is_found or facts.calls.view(root) is View.IDENTITY:
        return  # at a copy, the rule has its turn at the source
    requests, m.requests = m.requests or (), None
    if any(m.equivalents(*request) for request in requests):
        yield from _search(m, root)
    output, *others = rule.outputs
    if m.may_round and not (others or isinstance(output, terms.Each) or rule.old_writes.calls):
        for arranged in m.index.equivalents.of_root(root):
            m.restart()
            if m.may_match(output, arranged.value, m.top):
                found = _search(m, root, arranged)
                # One call between two permutations would only be slower than it was.
                yield from (x for x in found if sum(map(facts.calls.computes, x.covered)) > 1)


def _search(m: Matcher, root: Node, arranged: Equivalent | None = None) -> Iterator[Match]:
    rule, top = m.rule, m.top
    m.restart()
    goal = m.then(patterns.test, rule.selects, None, top, DONE) if rule.selects else DONE
    goal = m.then(Matcher.retry, True, None, top, goal)
    goal = m.then(patterns.defaults, rule.variables, None, top, goal)
    goal = m.then(Matcher.retry, False, None, top, goal)
    for output in rule.outputs[:0:-1]:
        goal = m.then(outputs.output, output, None, top, goal)
    if arranged:
        m.record(m.roots, root, None)
        m.cover(arranged.covers)
        goal = m.goal(rule.outputs[0], arranged.value, top, goal)
    else:
        goal = m.then(outputs.output, rule.outputs[0], root, top, goal)
    for _ in m.solutions(goal):
        match = m.roots.keys() <= m.covered.keys() and _match(m, arranged)
        if match and not (m.requests is None and needs_virtual(match.bindings)):
            yield match


def _match(m: Matcher, arranged: Equivalent | None) -> Match | None:
    rule, values = m.rule, m.top.values
    written = tuple(outputs.call_of(m, call) for call in rule.old_writes.calls)
    if not statements.are_alike(m.facts, written):
        return None
    results = [nodes for term in rule.replaced for nodes in _results(m, term)]
    places: dict[Node, int] = {}
    for at, nodes in enumerate(results):
        places |= {node: at for node in nodes if node not in places}
    found: dict[Term, object] = {var: values[var] for var in rule.variables if var in values}
    if len(places) > 1:
        found = {var: siblings.earliest(value, m.covered) for var, value in found.items()}
    if not (places or written):
        return None
    return Match(
        rule,
        roots=tuple(places),
        places=tuple(places.values()),
        count=len(results),
        statements=written,
        covered=tuple({**m.covered, **places}),
        bindings=found,
        steps=dict(values) if written or rule.requires else {},
        path=tuple(m.path.values()),
        ask=m.ask,
        undo=arranged.undo if arranged else None,
    )


def _results(m: Matcher, term: Term) -> list[list[Node]]:
    """For each result that a term stands for, the nodes that hold it."""
    facts = m.facts
    if isinstance(term, terms.After):
        call = outputs.call_of(m, term.args[0])
        holders = statements.holders(facts, call, term.slot, with_buffer=True)
        own = statements.holders(facts, call, term.slot, with_buffer=False)
        return [own or [node for node in holders if node in m.covered]]
    if isinstance(term, terms.Updated):
        return [[m.top.values[scatter] for scatter in term.args if scatter in m.top.values]]
    if isinstance(term, terms.Some):
        start, stop = (from_the_front(m.evaluator(m.top), end) for end in term.args[1:])
        return statements.results(facts, outputs.call_of(m, term.args[0]))[start:stop]
    if isinstance(term, terms.Each):
        return [[node] for node in m.top.values[term]]
    # The first may have been matched through an equivalent.
    node = next(iter(m.roots)) if term is m.rule.outputs[0] else outputs.call_of(m, term)
    is_several = isinstance(facts.fakes.of(node), list | tuple)
    return statements.results(facts, node) if is_several else [[node]]


def blame_conditions(m: Matcher) -> None:
    """The last match failed a `require`. Skip those that would fail it in the same way."""
    causes = []
    for test in (t for required in m.rule.requires for t in terms.conjuncts(required.test)):
        m.cause = 0
        with contextlib.suppress(Declined, Unbound):
            if not truth(m.evaluator(m.top).value(test)) and m.cause != EVERY_CHOICE:
                causes.append(m.cause)
    m.cause = min(causes, default=EVERY_CHOICE)
