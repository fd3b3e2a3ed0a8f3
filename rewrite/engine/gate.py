"""Lets a run's steps through one by one, so that a wrong one can be found and left out.

Compilers call this optimisation fuel; LLVM's is `-opt-bisect-limit`.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from rewrite.engine.report import Place


@dataclass(frozen=True)
class Step:
    """A rewrite, a fold or a pass. `name` is a phrase for users, such as "the rule `silu`"."""

    name: str
    node: Node | None = None
    number: int | None = None
    """That of a rewrite."""

    def __str__(self) -> str:
        return f"{self.name} at {Place.of(self.node, True)}" if self.node else self.name


@dataclass
class Gate:
    """Admits the first `limit` steps whose names are not in `without`, and lists them.

    It also numbers the rewrites, and admits none that is `skipped` or comes after the `last`.
    """

    without: Collection[str] = ()
    limit: int | None = None
    last: int | None = None
    skipped: Collection[int] = ()
    number: int = 0
    """That of the latest rewrite."""
    steps: list[Step] = field(default_factory=list)
    _passed_over: set[tuple[str, Node]] = field(default_factory=set)

    @property
    def ends_rewriting(self) -> bool:
        return len(self.steps) == self.limit or (self.last is not None and self.number >= self.last)

    def admits(self, name: str, node: Node | None = None, number: int | None = None) -> bool:
        if len(self.steps) == self.limit or name in self.without:
            return False
        self.steps.append(Step(name, node, number))
        return True

    def admits_rewrite(self, rule: str, node: Node) -> bool:
        name = f"the rule `{rule}`"
        # The driver may come back to a node, and a skipped rewrite must not get a second number.
        if name in self.without or (rule, node) in self._passed_over:
            return False
        self.number += 1
        if self.number in self.skipped:
            self._passed_over.add((rule, node))
            return False
        return self.admits(name, node, self.number)
