"""Match a list of a call's arguments against a comprehension, or against a call's results."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.elaboration.expressions import COMPUTED
from rewrite.compiler.terms import Each, Term, Var
from rewrite.engine.graph.evaluate import Unbound, from_the_front
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.search import Goal, Outcome
from rewrite.engine.match.steps.operator_variables import Classes
from rewrite.ops.views import View


class Lists(Classes):
    def _compound(self, term: Term, value: Any, frame: Frame, rest: Goal) -> Outcome:
        if not isinstance(term, Each | terms.Some):
            return super()._compound(term, value, frame, rest)
        if not isinstance(value, list):
            return self.miss(term, value, frame, None)
        if isinstance(term, terms.Some):
            return self._run_of_results(term.args[0], term.args[1:], value, frame, rest)
        rest = self.then(self._collect, term, range(len(value)), frame, rest)
        for at, item in reversed(list(enumerate(value))):
            rest = self.goal(term.element(at)[0], item, frame, rest)
        for place, known in self._known_sources(term, frame).items():
            if len(known) != len(value):
                return None
            for at, item in enumerate(known):
                rest = self.goal(term.element(at)[1][place], item, frame, rest)
        return rest

    def _known_sources(self, term: Each, frame: Frame) -> dict[int, list[Any]]:
        """The lists that a comprehension runs over, as far as they are known already."""
        known = {}
        for place, source in enumerate(term.args):
            with contextlib.suppress(Unbound):
                if isinstance(source, COMPUTED) and (items := self._evaluate(source, frame)):
                    known[place] = items
        return known

    def _collect(self, term: Each, order: Sequence[int], frame: Frame, rest: Goal) -> Outcome:
        """Match each list that a comprehension runs over with the items that have been found."""
        for place, source in enumerate(term.args):
            items = [self._item_of(term.element(at)[1][place], frame) for at in order]
            rest = self.goal(source, items, frame, rest)
        return rest

    def _item_of(self, var: Var, frame: Frame) -> Any:
        if var in frame.values:
            return self.bound(var, frame)
        if var.declared.default is None:
            raise Unbound
        return None

    def _call(self, term: terms.Call, value: Any, frame: Frame, rest: Goal) -> Outcome:
        if isinstance(value, list):
            return self._run_of_results(term, (), value, frame, rest)
        return super()._call(term, value, frame, rest)

    def _again(self, term: Term, known: Any, value: Any, frame: Frame, rest: Goal) -> Outcome:
        if isinstance(term, terms.Call) and isinstance(known, list) != isinstance(value, list):
            items, call = (known, value) if isinstance(known, list) else (value, known)
            run = self._results_in(items)
            is_all = run is not None and run[:3] == (call, 0, len(self.facts.fakes.of(call)))
            self._cover(*run[3] if run and is_all else ())
            return rest if is_all else self.miss(term, value, frame, None)
        return super()._again(term, known, value, frame, rest)

    def _results_in(self, items: list[Any]) -> tuple[Node, int, int, list[Any]] | None:
        """If a list is a run of one call's results: the call, the run's ends, and its nodes."""
        chains = [self.facts.calls.chain(item, View.IDENTITY) for item in items]
        ends = [chain[-1] for chain in chains]
        if not ends or any(getattr(end, "target", None) is not operator.getitem for end in ends):
            return None
        call, start = ends[0].args
        if any(end.args != (call, start + at) for at, end in enumerate(ends)):
            return None
        self.seen.update(ends)
        return call, start, start + len(ends), [node for chain in chains for node in chain]

    def _call_of(self, term: Term) -> Any:
        """The node of a call of the rule's, also where the list of its results was matched."""
        value = self.top.values[term]
        return (self._results_in(value) or [None])[0] if isinstance(value, list) else value

    def _run_of_results(
        self, term: Term, bounds: Sequence[Term], items: list[Any], frame: Frame, rest: Goal
    ) -> Outcome:
        if (run := self._results_in(items)) is None:
            return self.miss(term, items, frame, None)
        call, start, stop, nodes = run
        count = len(self.facts.fakes.of(call))
        if not bounds and (start, stop) != (0, count):
            return self.miss(term, items, frame, None)
        self._cover(*nodes)
        for bound, end in zip(bounds, [(start, 0, count), (stop, count, count)], strict=False):
            rest = self.then(self._end, bound, end, frame, rest)
        if bounds:
            return self.goal(term, call, frame, rest)
        assert isinstance(term, terms.Call)
        return self._call(term, call, frame, rest)

    def _end(self, bound: Term, end: tuple[int, int, int], frame: Frame, rest: Goal) -> Outcome:
        found, if_open, count = end
        if isinstance(bound, Var | terms.Anything) and bound not in frame.values:
            return self.goal(bound, found, frame, rest)
        wanted = from_the_front(self._evaluator(frame), bound)
        wanted = if_open if wanted is None else slice(wanted, None).indices(count)[0]
        return rest if wanted == found else self.miss(bound, found, frame, None)
