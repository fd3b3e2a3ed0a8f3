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
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.evaluate import Unbound, from_the_front
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.search import DONE, EVERY_CHOICE
from rewrite.engine.match.steps import siblings
from rewrite.engine.match.steps.basic import Taken
from rewrite.engine.match.steps.outputs import Outputs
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
    ask: Callable[[terms.Use, Any, list[Any]], bool]
    finish: Callable[[Builder, Value], Value] | None = None
    """If the root was read with its axes rearranged, this puts the replacement's back."""

    @property
    def anchor(self) -> Node:
        """The node that stands for the match in a report."""
        return (self.roots or self.statements)[0]


class Matcher(Outputs):
    """One search for one rule. Each step matches one term against one value.

    `explain` overrides `miss`, `may_match` and `goal`, to see or to forgive a mismatch.
    """

    def matches(self, root: Node) -> Iterator[Match]:
        rule, top = self.rule, self.top
        goal = self.then(self._test, rule.selects, None, top, DONE) if rule.selects else DONE
        goal = self.then(self.retry, True, None, top, goal)
        goal = self.then(self._defaults, rule.variables, None, top, goal)
        goal = self.then(self.retry, False, None, top, goal)
        for at in reversed(range(len(rule.outputs))):
            goal = self.then(self._output, rule.outputs[at], None if at else root, top, goal)
        for _ in self.solutions(goal):
            if self.roots.keys() <= self.covered.keys() and (match := self._match()):
                yield match

    def _match(self) -> Match | None:
        rule, values = self.rule, self.top.values
        written = tuple(map(self._call_of, rule.old_writes.calls))
        if not statements.are_alike(self.facts, written):
            return None
        first = next(iter(self.roots))  # this may have been matched under another reading
        results = [nodes for term in rule.replaced for nodes in self._results(term, first)]
        places: dict[Node, int] = {}
        for at, nodes in enumerate(results):
            places |= {node: at for node in nodes if node not in places}
        found: dict[Term, Any] = {var: values[var] for var in rule.variables if var in values}
        if len(places) > 1:
            found = {var: siblings.earliest(v, self.covered) for var, v in found.items()}
        if not (places or written):
            return None
        return Match(
            rule,
            roots=tuple(places),
            places=tuple(places.values()),
            count=len(results),
            statements=written,
            covered=tuple({**self.covered, **places}),
            bindings=found,
            steps=dict(values) if written or rule.requires else {},
            path=tuple(self._path.values()),
            ask=self.ask,
        )

    def _results(self, term: Term, first: Node) -> list[list[Node]]:
        """For each result that a term stands for, the nodes that hold it."""
        facts = self.facts
        if isinstance(term, terms.After):
            call = self._call_of(term.args[0])
            holders = statements.holders(facts, call, term.slot, with_buffer=True)
            own = statements.holders(facts, call, term.slot, with_buffer=False)
            return [own or [node for node in holders if node in self.covered]]
        if isinstance(term, terms.Some):
            start, stop = (from_the_front(self._evaluator(self.top), end) for end in term.args[1:])
            return statements.results(facts, self._call_of(term.args[0]))[start:stop]
        if isinstance(term, terms.Each):
            return [[node] for node in self.top.values[term]]
        node = first if term is self.rule.outputs[0] else self._call_of(term)
        is_several = isinstance(facts.fakes.of(node), list | tuple)
        return statements.results(facts, node) if is_several else [[node]]

    def blame_conditions(self) -> None:
        """The last match failed a `require`. Skip those that would fail it in the same way."""
        causes = []
        for test in (t for required in self.rule.requires for t in terms.conjuncts(required.test)):
            self.cause = 0
            with contextlib.suppress(Declined, Unbound):
                if not truth(self._evaluate(test, self.top)) and self.cause != EVERY_CHOICE:
                    causes.append(self.cause)
        self.cause = min(causes, default=EVERY_CHOICE)

    def ask(self, use: terms.Use, value: Any, given: list[Any]) -> bool:
        search, frame = Matcher(self.rule, self.index), Frame()
        search.seen = self.seen
        for arg, known in zip(use.args, given, strict=True):
            if known is not None:
                search.bind(arg, known, frame)
        goal = search.goal(use, value, frame, search.then(search.retry, True, None, frame, DONE))
        return any(True for _ in search.solutions(goal))
