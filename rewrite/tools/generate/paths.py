"""Which case of each pattern, and which `maybe` steps, one attempt at a program takes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from rewrite.compiler import terms
from rewrite.compiler.terms import Case, Either, Pattern, Rule, Term, Use
from rewrite.tools.generate import cases
from rewrite.tools.generate.cases import Alternative
from rewrite.tools.generate.choices import Choices
from rewrite.tools.generate.frames import Bindings, CaseFrame

_MAX_RECURSION = 2


class Path:
    """`aim` is None once it has been met. `keys` numbers the uses of patterns in every attempt."""

    def __init__(
        self, rule: Rule, aim: Alternative | None, choices: Choices, keys: dict[Hashable, int]
    ) -> None:
        self.rule, self.aim, self.choices, self.keys = rule, aim, choices, keys
        self._repeats = choices.recipe.depth
        self._chosen: dict[Hashable, int] = {}

    def side(self, term: Either, frame: CaseFrame) -> Term:
        return term.args[self._choose((frame.key, term), term, [1, 0], term.args)]

    def key_of(self, use: Use, caller: CaseFrame) -> tuple[Hashable, ...]:
        """Under an aim, two uses with the same arguments are one choice, so that they agree."""
        return (caller.key, use.pattern, *use.args) if self.choices.aim else (caller.key, use)

    def enter(self, use: Use, caller: CaseFrame, bindings: Bindings) -> tuple[Case, CaseFrame]:
        """The case to make for one use of a pattern, and its frame."""
        pattern, choices, aim = use.pattern, self.choices, self.aim
        order, frame = cases.plainest_first(pattern), CaseFrame(use, caller)
        order = [at for at in order if _may_give(pattern.cases[at], frame, bindings)] or order
        if _recursion(pattern, caller) >= _MAX_RECURSION:
            order = order[:1]
        bodies = [case.body for case in pattern.cases]
        own = self.key_of(use, caller)
        case = frame.case = pattern.cases[self._choose(own, pattern, order, bodies)]
        # What a rule stacks must be alike, so each step of its recursion makes the same choices.
        is_step = caller.use and cases.recurs(caller.use.pattern) and not cases.recurs(pattern)
        place = (0, pattern) if is_step and cases.stacks(self.rule) else own
        frame.key = self.keys.setdefault((*place, case), len(self.keys) + 1)
        if aim and not self.aim:
            choices.focus = frame.key
        elif choices.focus and caller.key in (choices.focus, *choices.inner):
            choices.inner.add(frame.key)
        return case, frame

    def _choose(
        self, key: Hashable, owner: Pattern | Either, order: list[int], bodies: Sequence[Term]
    ) -> int:
        if key not in self._chosen:
            self._chosen[key] = self._draw(key, owner, order, bodies)
        return self._chosen[key]

    def _draw(
        self, key: Hashable, owner: Pattern | Either, order: list[int], bodies: Sequence[Term]
    ) -> int:
        if aim := self.aim:
            away = {at: cases.within(bodies[at]).get(aim.owner, math.inf) for at in order}
            leading = [at for at in order if away[at] == min(away.values()) < math.inf]
            # The first place that leads to the aim may not be one where it can be met.
            is_near = aim.owner is owner or bool(leading)
            if is_near and self.choices.quirk((key, "aim"), (True, False)):
                if aim.owner is owner:
                    self._repeats -= 1
                    self.aim = aim if self._repeats else None
                    return aim.index
                order = leading
        is_step = isinstance(owner, Either)
        return (self.choices.variant if is_step else self.choices.case)(key, order)


def _may_give(case: Case, frame: CaseFrame, bindings: Bindings) -> bool:
    """Whether a case's `with` can be computed without a graph, and has the constants wanted."""
    for param, formula in case.bindings:
        if cases.asks_about_graph(formula):
            return False
        if isinstance(formula, terms.Const) and frame.argument(param):
            wanted = bindings.peek(param, frame)
            if wanted is not None and wanted != formula.value:
                return False
    return True


def _recursion(pattern: Pattern, frame: CaseFrame | None) -> int:
    count = 0
    while frame and frame.use:
        count += frame.use.pattern is pattern
        frame = frame.caller
    return count
