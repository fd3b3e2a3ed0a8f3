"""The state of one search for one rule. The functions in `steps/` take it further."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.terms import Rule, Term, Use
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.evaluate import Evaluator
from rewrite.engine.match.equivalents.provider import Equivalent, Request
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.index import Index
from rewrite.engine.match.search import DONE, Goal, Outcome, Search
from rewrite.ops.views import View
from rewrite.values import Declined, Value

Step = Callable[["Matcher", Any, Any, Frame, Goal], Outcome]
"""Matches one term against one value, and gives the goals to go on with."""
Taken = tuple[terms.Pattern | terms.Either, int]
_S = TypeVar("_S", bound=Step)

STEPS: dict[type, Step] = {}
"""By the type of the term."""
NODES_PER_STEP = 8
"""Walking along a chain counts towards the limit too, at about its real cost."""


def step(*kinds: type) -> Callable[[_S], _S]:
    def register(function: _S) -> _S:
        STEPS.update(dict.fromkeys(kinds, function))
        return function

    return register


class Matcher(Search):
    """`explain` overrides `miss`, `may_match` and `goal`, to see or to forgive a mismatch."""

    is_strict = True

    def __init__(self, rule: Rule, index: Index) -> None:
        super().__init__()
        self.rule, self.index, self.facts = rule, index, index.facts
        self.builder, self.top = Builder(self.facts), Frame(instance=index.automaton.top)
        self.roots: dict[Node, None] = {}
        self.covered: dict[Node, None] = {}
        self.path: dict[tuple[Frame, Term], Taken] = {}
        self.seen: set[object] = set()
        """The nodes that the search looked at: if none changes, neither does its outcome."""
        self.refused = 0  # matches that the driver has declined
        self.may_round = False
        self.requests: list[tuple[Value, Request]] | None = []
        """While the graph is matched as it is written, where an equivalent might have helped."""

    def miss(self, wanted: object, found: object, frame: Frame, rest: Goal | None) -> Goal | None:
        """A term, type or condition does not hold. `rest` is given if the search could go on."""
        return None

    def failed(self, failure: Declined) -> None:
        if failure.check == "limit":
            self.builder.limit = failure.reason

    def may_match(self, term: Term | terms.Case, value: object, frame: Frame) -> bool:
        wanted = frame.instance.subpatterns.get(term)
        if wanted is None or wanted in self.index.state(value):
            return True
        if type(value) is Node:
            self.seen.add(value)
        return False

    def goal(self, term: Term, value: object, frame: Frame, rest: Goal) -> Goal:
        if type(term) is terms.Anything:
            return rest
        return Goal(STEPS[type(term)], term, value, frame, rest, self.cause)

    def cover(self, values: Iterable[object]) -> None:
        for value in values:
            if type(value) is Node:
                self.record(self.covered, value, None)

    def through_identities(self, value: object) -> list[Any]:
        """A value, and those of which it is only a copy. A root must be matched itself."""
        chain = self.facts.calls.chain(value, View.IDENTITY)
        if isinstance(value, Value):
            self.seen.update(chain)
            self.steps += len(chain) // NODES_PER_STEP
        is_root = type(value) is Node and value in self.roots
        return chain[:1] if is_root and value not in self.covered else chain

    def or_equivalents(
        self, take: Step, term: Term, chain: list[Any], frame: Frame, rest: Goal
    ) -> Outcome:
        """Take a step on a value and its sources, and then on each equivalent of the last."""
        value = chain[-1]
        if not isinstance(value, Value) or value not in self.index.ambiguous:
            return take(self, term, chain, frame, rest)
        # Where a root is only a view, the rule has its turn at the call under it.
        may_round = self.may_round and (value not in self.roots or self.facts.calls.computes(value))
        wanted = frame.instance.subpatterns.get(term) if self.is_strict else None
        request = Request(term, wanted, may_round and term not in self.rule.old_writes.calls)
        if self.requests is not None:
            self.requests.append((value, request))
            return take(self, term, chain, frame, rest)

        def attempt(other: Equivalent | None) -> Goal:
            self.cover([*chain[:-1], *other.covers] if other else ())
            return self.then(take, term, [other.value] if other else chain, frame, rest)

        return map(attempt, [None, *self.equivalents(value, request)])

    def equivalents(self, value: Value, request: Request) -> list[Equivalent]:
        """Those whose last call is of the term's kind."""
        found = self.index.equivalents.of(value, request)
        calls, term = self.facts.calls, request.term
        self.steps += len(found)
        self.seen.update(node for other in found for node in other.covers)
        if isinstance(term, terms.Call):
            return [other for other in found if calls.op(other.value) in term.forms]
        view = View.CAST if isinstance(term, terms.Cast) else None
        return [other for other in found if calls.view(other.value) is view]

    def evaluator(self, frame: Frame) -> Evaluator:
        def read(var: Term) -> object:
            source, home = frame.resolve(var)
            if source in home.values:
                return self.bound(source, home)
            return self.evaluator(home).value(source)

        return Evaluator(self.builder, read, self.ask)

    def ask(self, use: Use, value: object, given: list[object]) -> bool:
        """Whether a value matches a fragment, in a search of its own. A None in `given` is open."""
        search, frame = Matcher(self.rule, self.index), Frame()
        search.seen, search.builder = self.seen, self.builder
        for arg, known in zip(use.args, given, strict=True):
            if known is not None:
                search.bind(arg, known, frame)
        goal = search.goal(use, value, frame, search.then(Search.retry, True, None, frame, DONE))
        return any(True for _ in search.solutions(goal))
