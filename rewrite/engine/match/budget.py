"""How much searching a rule may do, so that a long chain does not cost the limit at every node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from torch.fx import Node

from rewrite.compiler.terms import Rule

# Both are in units of one search that goes up to its limits.
WASTE_ALLOWED = 2.0
REDUCED_SHARE = 0.01


class Budget:
    """Each node is charged with the failed searches that passed it on their way from another."""

    def __init__(self) -> None:
        self._wasted: dict[tuple[Rule, object], float] = defaultdict(float)

    def share(self, rule: Rule, root: Node) -> float:
        """The part of the usual limits that a search from this node gets."""
        return REDUCED_SHARE if self._wasted.get((rule, root), 0) >= WASTE_ALLOWED else 1.0

    def waste(self, rule: Rule, root: Node, seen: Iterable[object], used: float) -> None:
        if used > REDUCED_SHARE:
            for node in seen:
                if node is not root:
                    self._wasted[rule, node] += used
