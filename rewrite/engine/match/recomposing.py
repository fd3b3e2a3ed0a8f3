"""A search that also sees a decomposed call as the call that it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.calls import literal
from rewrite.compiler.terms import Term
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.search import Goal, Outcome
from rewrite.engine.match.wholes.check import whole


class Recomposer(Matcher):
    """This rounds nothing, so it serves rules of any numerics."""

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
