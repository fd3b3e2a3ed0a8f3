"""Backtracking with an explicit stack, so that the depth of a graph costs no Python stack.

The search works through a list of goals. A goal's step returns the goals to go on with, None to
fail, or an iterator of alternatives, which is a choice.

After a failure it goes back to the latest choice that had a part in that failure, and skips those
in between (conflict-directed backjumping). So in a sum of 16 operands, a condition that fails on
one of them does not try every order of the others. A `cause` is a set of choices, with one bit for
each place on the stack.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from rewrite.compiler.terms import Term
from rewrite.engine.graph.evaluate import Unbound
from rewrite.engine.match.frames import Frame
from rewrite.values import Declined

_T = TypeVar("_T")
_V = TypeVar("_V")

MAX_STEPS = 200_000
EVERY_CHOICE = -1


@dataclass(eq=False, slots=True)
class Goal:
    """A call of `step` that is still to be made, with its arguments, and the goals after it."""

    step: Callable[..., Outcome]
    term: object
    value: object
    frame: Frame
    rest: Goal
    cause: int


Outcome = Goal | Iterator[Goal | None] | None
DONE, _EXHAUSTED = object.__new__(Goal), object.__new__(Goal)


def choice(attempt: Callable[[_T], Goal | None], options: Sequence[_T]) -> Outcome:
    return attempt(options[0]) if len(options) == 1 else map(attempt, options)


@dataclass(slots=True)
class _Choice:
    alternatives: Iterator[Goal | None]
    cause: int
    trail_length: int
    waiting: tuple[Goal, ...]
    blamed: int = 0  # the earlier choices that had a part in its alternatives' failures


class Search:
    """A step that reads or writes the state does so through `record`, `bind` and `bound`."""

    def __init__(self) -> None:
        self.steps = 0
        self.share = 1.0  # of the usual limits; see `budget.py`
        self.cause = 0  # of the running step, with that of all it has read
        self.waiting: tuple[Goal, ...] = ()  # for a variable that nothing has bound yet
        self._trail: list[dict[Any, Any]] = []
        self._choices: list[_Choice] = []

    def then(
        self,
        step: Callable[[Self, _T, _V, Frame, Goal], Outcome],
        term: _T,
        value: _V,
        frame: Frame,
        rest: Goal,
    ) -> Goal:
        return Goal(step, term, value, frame, rest, self.cause)

    def record(self, table: dict[_T, _V], key: _T, value: _V) -> None:
        """Add an entry, which backtracking will take out again."""
        if key not in table:
            table[key] = value
            self._trail.append(table)

    def bind(self, term: Term, value: object, frame: Frame) -> None:
        frame.values[term], frame.causes[term] = value, self.cause
        self._trail.append(frame.values)

    def bound(self, term: Term, frame: Frame) -> Any:
        self.cause |= frame.causes[term]
        return frame.values[term]

    @property
    def depth(self) -> int:
        return len(self._choices)

    def cut(self, depth: int) -> None:
        """Keep what the choices above `depth` have chosen: their other ways are never tried."""
        for choice in self._choices[depth:]:
            choice.alternatives, choice.cause = iter(()), EVERY_CHOICE

    def restart(self) -> None:
        """Take back all that the last search has recorded. Its steps still count."""
        while self._trail:
            self._trail.pop().popitem()
        self.cause, self.waiting = 0, ()

    def solutions(self, goal: Goal | None) -> Iterator[None]:
        """Yield each time that every goal holds. To reject that, the caller may narrow `cause`."""
        choices = self._choices = []
        most = int(MAX_STEPS * self.share)
        while self.steps < most:
            self.steps += 1
            if goal is DONE:
                self.cause = EVERY_CHOICE
                yield
            elif goal is not None:
                self.cause = goal.cause
                try:
                    outcome = goal.step(self, goal.term, goal.value, goal.frame, goal.rest)
                except Unbound:
                    self.waiting += (goal,)
                    outcome = goal.rest
                except Declined as failure:
                    self.failed(failure)
                    outcome = None
                if outcome is None or isinstance(outcome, Goal):
                    goal = outcome
                    continue
                choices.append(_Choice(outcome, self.cause, len(self._trail), self.waiting))
                self.cause = 1 << (len(choices) - 1)
            if self.cause >= 0:
                del choices[self.cause.bit_length() :]
            if not choices:
                return
            goal = self._next_alternative(choices)
        raise Declined("limit", f"matching gave up after {most:,} steps of backtracking")

    def _next_alternative(self, choices: list[_Choice]) -> Goal | None:
        choice, bit = choices[-1], 1 << (len(choices) - 1)
        choice.blamed |= self.cause & (bit - 1)
        while len(self._trail) > choice.trail_length:
            self._trail.pop().popitem()
        self.waiting, self.cause = choice.waiting, choice.cause | bit
        goal = next(choice.alternatives, _EXHAUSTED)
        if goal is not _EXHAUSTED:
            return goal
        self.cause = choices.pop().cause | choice.blamed
        return None

    def failed(self, failure: Declined) -> None:
        """Called when a step cannot compute what it needs."""

    def retry(self, must_finish: bool, progress: object, frame: Frame, rest: Goal) -> Outcome:
        """The step that runs the waiting goals again, until none is left or none gets further."""
        self.cause, now = EVERY_CHOICE, (len(self._trail), len(self.waiting))
        if not self.waiting or progress == now:
            return None if self.waiting and must_finish else rest
        rest = self.then(Search.retry, must_finish, now, frame, rest)
        for goal in reversed(self.waiting):
            rest = self.then(goal.step, goal.term, goal.value, goal.frame, rest)
        self.waiting = ()
        return rest
