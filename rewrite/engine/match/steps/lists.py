"""Match a list of a call's arguments against a comprehension."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from rewrite.compiler.elaboration.expressions import COMPUTED
from rewrite.compiler.terms import Each, Var
from rewrite.engine.graph.evaluate import Unbound
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.search import Goal, Outcome
from rewrite.engine.match.steps.variables import step_once

Known = dict[int, Sequence[object]]
"""Some of the lists that a comprehension runs over, by their places."""


@step_once(Each)
def _each(m: Matcher, term: Each, value: object, frame: Frame, rest: Goal) -> Outcome:
    if not isinstance(value, list):
        return m.miss(term, value, frame, None)
    rest = m.then(collect, term, range(len(value)), frame, rest)
    for at, item in reversed(list(enumerate(value))):
        rest = m.goal(term.element(at)[0], item, frame, rest)
    for place, known in known_sources(m, term, frame).items():
        if len(known) != len(value):
            return None
        for at, item in enumerate(known):
            rest = m.goal(term.element(at)[1][place], item, frame, rest)
    return rest


def known_sources(m: Matcher, term: Each, frame: Frame) -> Known:
    """The lists that can be computed already."""
    known = {}
    for place, source in enumerate(term.args):
        with contextlib.suppress(Unbound):
            if isinstance(source, COMPUTED) and (items := m.evaluator(frame).value(source)):
                known[place] = items
    return known


def collect(m: Matcher, term: Each, order: Sequence[int], frame: Frame, rest: Goal) -> Outcome:
    """Match each list that a comprehension runs over with the items that have been found."""

    def item(var: Var) -> object:
        if var not in frame.values and var.declared.default is None:
            raise Unbound
        return m.bound(var, frame) if var in frame.values else None

    for place, source in enumerate(term.args):
        rest = m.goal(source, [item(term.element(at)[1][place]) for at in order], frame, rest)
    return rest
