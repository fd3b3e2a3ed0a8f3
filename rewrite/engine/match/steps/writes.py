"""Match what a statement leaves in its arguments, in a graph with writes or without.

The order of the writes and reads is not checked here, but in `engine/apply/writes.py`.
"""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.terms import Term
from rewrite.engine.graph import statements
from rewrite.engine.graph.aliases import OUTSIDE
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.search import Goal, Outcome
from rewrite.engine.match.steps.classes import Classes


class Writes(Classes):
    def _compound(self, term: Term, value: Any, frame: Frame, rest: Goal) -> Outcome:
        if not isinstance(term, terms.After):
            return super()._compound(term, value, frame, rest)
        chain, aliases, options = self.through_identities(value), self.facts.aliases, []
        for depth, held in enumerate(chain):
            if type(held) is not Node:
                continue
            parent = held.args[0] if held.target is operator.getitem else held
            writers = sorted(set(aliases.writers(aliases.storages(held) - {OUTSIDE})))
            self.seen.update(writers)
            for call in dict.fromkeys([parent, *writers]):
                if held in statements.holders(self.facts, call, term.slot, with_buffer=True):
                    options.append((call, chain[: depth + (call is parent)]))

        def attempt(option: tuple[Any, list[Any]]) -> Goal:
            self._cover(*option[1])
            return self.goal(term.args[0], option[0], frame, rest)

        return map(attempt, options) if options else self.miss(term, value, frame, None)
