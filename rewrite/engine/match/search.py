"""Backtracking with an explicit stack, so that the depth of a graph costs no Python stack.

A goal is a tuple `(step, term, value, frame, rest)`, where `rest` is the goals after it. A step
returns the goals to go on with, None to fail, or an iterator of alternatives. What a step adds to
`bound` and `covered` is taken back when the search returns to an earlier choice.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from rewrite.values import Declined

Goals = tuple[Any, ...]
Outcome = Goals | Iterator[Goals | None] | None

DONE: Goals = ()
MAX_STEPS = 200_000
_EXHAUSTED: Goals = (None,)


class Unbound(Exception):
    """A step needs a variable that nothing has bound yet. It is tried again at the end."""


class Search:
    def __init__(self) -> None:
        self.bound: dict[Any, Any] = {}
        self.covered: dict[Node, None] = {}
        self.waiting: tuple[Goals, ...] = ()
        self.steps = 0
        self.share = 1.0  # of the usual limits; see `effort.py`

    def solutions(self, start: Goals) -> Iterator[None]:
        """Yield each time that every goal holds, with the state as it is then."""
        bound, covered = self.bound, self.covered
        choices: list[tuple[Iterator[Goals | None], int, int, tuple[Goals, ...]]] = []
        goals: Any = start
        most = int(MAX_STEPS * self.share)
        while self.steps < most:
            self.steps += 1
            if goals:
                step, term, value, frame, rest = goal = goals
                try:
                    goals = step(self, term, value, frame, rest)
                except Unbound:
                    self.waiting += (goal[:4],)
                    goals = rest
                except Declined as failure:
                    self.failed(failure, term, value, frame)
                    goals = None
                if goals is None or type(goals) is tuple:
                    continue
                choices.append((goals, len(bound), len(covered), self.waiting))
            elif goals is not None:
                yield
            if not choices:
                return
            alternatives, bindings, nodes, self.waiting = choices[-1]
            while len(bound) > bindings:
                bound.popitem()
            while len(covered) > nodes:
                covered.popitem()
            goals = next(alternatives, _EXHAUSTED)
            if goals is _EXHAUSTED:
                choices.pop()
                goals = None
        raise Declined("limit", f"matching gave up after {most:,} steps of backtracking")

    def failed(self, failure: Declined, term: Any, value: Any, frame: Any) -> None:
        """Called when a step cannot compute what it needs."""

    def retry(self, must_finish: bool, progress: Any, _: None, rest: Goals) -> Outcome:
        """The step that runs the waiting goals again, until none is left or none gets further."""
        now = len(self.bound), len(self.waiting)
        if not self.waiting or progress == now:
            return None if self.waiting and must_finish else rest
        goals: Goals = (Search.retry, must_finish, now, None, rest)
        for goal in reversed(self.waiting):
            goals = (*goal, goals)
        self.waiting = ()
        return goals
