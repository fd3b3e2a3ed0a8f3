"""Lets a run's steps through one by one, so that a wrong one can be found and left out.

Compilers call this optimisation fuel; LLVM's is `-opt-bisect-limit`.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from rewrite.engine.report import Place


@dataclass(frozen=True)
class Step:
    """A rewrite, a fold or a pass. `name` is a phrase for users, such as "the rule `silu`"."""

    name: str
    place: Place | None = None

    def __str__(self) -> str:
        return f"{self.name} at {self.place}" if self.place else self.name


@dataclass
class Gate:
    """Admits the first `limit` steps whose names are not in `without`, and lists them."""

    without: Collection[str] = ()
    limit: int | None = None
    steps: list[Step] = field(default_factory=list)

    @property
    def is_shut(self) -> bool:
        return len(self.steps) == self.limit

    def admits(self, name: str, place: Place | None = None) -> bool:
        if self.is_shut or name in self.without:
            return False
        self.steps.append(Step(name, place))
        return True
