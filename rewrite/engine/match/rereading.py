"""The second search at a node, for a rule that has not matched as written."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.elaboration.calls import literal
from rewrite.compiler.terms import Term
from rewrite.engine.graph.evaluate import Evaluator
from rewrite.engine.match.equivalents import axes, reassociation, roots, symbols
from rewrite.engine.match.equivalents.decompositions.check import whole
from rewrite.engine.match.equivalents.provider import Reading, needs_virtual
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Match, Matcher
from rewrite.engine.match.search import Goal, Outcome
from rewrite.ops.views import View
from rewrite.values import Built, Declined, Value


def after(first: Matcher, root: Node) -> Matcher | None:
    """The second search, if the first has met a value with another reading.

    What a rewrite has made is not rearranged, so two rules cannot feed each other that way.
    """
    index, met = first.index, (root, *first.seen)
    if index.facts.calls.view(root) is View.IDENTITY:
        return None  # at a copy, the rule has its turn at the source
    may_round = first.rule.numerics == "rounding" and root not in index.facts.made
    if may_round and (not index.ambiguous.isdisjoint(met) or Built in map(type, met)):
        second: Matcher = Rereader(first.rule, index)
    elif not index.wholes.keys().isdisjoint(met):
        second = Recomposer(first.rule, index)
    else:
        return None
    second.share, second.seen, second.steps = first.share, first.seen, first.steps
    return second


class Recomposer(Matcher):
    """A search that also sees a decomposed call as the call that it was.

    This rounds nothing, so it serves rules of any numerics.
    """

    def _call(self, term: terms.Call, value: Any, frame: Frame, rest: Goal) -> Outcome:
        return self._or_whole(super()._call, term, term, value, frame, rest)

    def _item(self, term: terms.Item, value: Any, frame: Frame, rest: Goal) -> Outcome:
        return self._or_whole(super()._item, term, term.args[0], value, frame, rest)

    def _or_whole(
        self,
        step: Callable[..., Outcome],
        term: Any,
        call: Any,
        value: Any,
        frame: Frame,
        rest: Goal,
    ) -> Outcome:
        chain = self.through_identities(value)
        suspects = self.index.wholes.get(chain[-1], ()) if type(chain[-1]) is Node else ()
        wanted = [op for op in suspects if op in getattr(call, "forms", ())]
        if not wanted:
            return step(term, value, frame, rest)

        def attempts() -> Iterator[Goal]:
            yield self.then(step, term, value, frame, rest)
            for op in wanted:
                written = {name: literal(arg) for name, arg in call.forms[op].items()}
                known = {name: arg for name, arg in written.items() if not isinstance(arg, Term)}
                if reading := whole(self.builder, chain[-1], op, known):
                    self._cover(*chain, *reading.covers)
                    self.seen.update(reading.covers)
                    yield self.then(step, term, reading.value, frame, rest)
                    return

        return attempts()


class Rereader(Recomposer):
    """Where a pattern has a call, this also tries the value's other readings."""

    _arranged: Reading | None = None

    def matches(self, root: Node) -> Iterator[Match]:
        yield from self._computable(super().matches(root))
        output, *others = self.rule.outputs
        is_single = not (others or isinstance(output, terms.Each) or self.rule.old_writes.calls)
        options = roots.options(self.builder, root) if is_single else ()
        for arrangement, reading in options:
            self.restart()
            self._arranged = reading
            for match in self._computable(super().matches(root)):
                # One call between two permutations would only be slower than it was.
                if sum(map(self.facts.calls.computes, match.covered)) > 1:
                    yield dataclasses.replace(match, finish=arrangement.undo)

    def _computable(self, matches: Iterator[Match]) -> Iterator[Match]:
        return (match for match in matches if not needs_virtual(dict(match.bindings)))

    def _output(self, term: Term, root: Node | None, frame: Frame, rest: Goal) -> Outcome:
        if self._arranged is None or root is None:
            return super()._output(term, root, frame, rest)
        self.record(self.roots, root, None)
        self._cover(*self._arranged.covers)
        return self.goal(term, self._arranged.value, frame, rest)

    def _call(self, term: terms.Call, value: Any, frame: Frame, rest: Goal) -> Outcome:
        *copies, inner = self.through_identities(value)
        if term in self.rule.old_writes.calls:
            return super()._call(term, value, frame, rest)
        readings = self._readings(term, inner)
        others = [r for r in readings if self.facts.calls.op(r.value) in term.forms]
        if not others:
            return super()._call(term, value, frame, rest)

        def attempt(reading: Reading | None) -> Goal:
            self._cover(*(copies + reading.covers if reading else ()))
            step = super(Rereader, self)._call
            return self.then(step, term, reading.value if reading else value, frame, rest)

        return map(attempt, [None, *others])

    def _rearranged(self, term: terms.Compound, value: Any, frame: Frame, rest: Goal) -> Outcome:
        reading = self._pushed(value) if type(term) is terms.Cast else None
        if reading is None or self.facts.calls.view(reading.value) is not View.CAST:
            return super()._rearranged(term, value, frame, rest)

        def attempt(is_read: bool) -> Goal:
            self._cover(*reading.covers if is_read else ())
            step = super(Rereader, self)._rearranged
            return self.then(step, term, reading.value if is_read else value, frame, rest)

        return map(attempt, (True, False))

    def _pushed(self, value: Any) -> Reading | None:
        if type(value) is Node and value in self.roots:
            return None  # the rule has its turn at the call under these views
        try:
            reading = axes.pushed(self.builder, value)
        except Declined:
            return None
        self.seen.update(reading.covers if reading else ())
        return reading

    def _readings(self, term: terms.Call, value: Any) -> list[Reading]:
        if not isinstance(value, Value):
            return []
        pushed = self._pushed(value)
        covers, value = (pushed.covers, pushed.value) if pushed else ([], value)
        try:
            found = [*reassociation.readings(self.builder, value, list(term.forms), self._pushed)]
            found = [*map(self._stripped, [Reading(self.builder, [value], value), *found])]
            found = [r for r in found if r.value is not value] + [*self._curves(term, value)]
            found += symbols.readings(self.builder, value)
        except Declined:
            found = []
        self.steps += len(found)
        self.seen.update(node for reading in found for node in reading.covers)
        further = [Reading(self.builder, covers + r.covers, r.value) for r in found]
        return [pushed, *further] if pushed else further

    def _stripped(self, reading: Reading) -> Reading:
        stripped = axes.Arranging(self.builder, list(reading.covers), reading.value)
        if self.facts.calls.of(reading.value):
            stripped.strip_vectors()
        return stripped

    def _curves(self, term: terms.Call, value: Any) -> Iterator[Reading]:
        """The pattern's own formula, on each tensor of which the value is that function."""
        for curve in self.index.curves(value).get(term, ()):
            variable = self.index.automaton.curves[term][1]
            written = Evaluator(self.builder, {variable: curve.source}.get)
            yield Reading(self.builder, curve.covers, written.value(term))
