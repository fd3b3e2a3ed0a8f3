"""The calls into which PyTorch has decomposed an operator are one call of that operator.

`origins` tells which nodes may belong together, and `guesses` what the arguments may have been.
Both only make suggestions. `check` decomposes a suggested call, and compares it with the graph.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.elaboration.calls import literal
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.automaton import State
from rewrite.engine.match.equivalents.decompositions import check, origins
from rewrite.engine.match.equivalents.provider import Equivalent, Provider, Request
from rewrite.values import Value


class Decompositions(Provider):
    order, rounds = 5, False

    def prepare(self) -> None:
        self._operators: dict[Value, origins.Operators] = {}  # whose result a node may give
        for node in self.facts.graph.nodes:
            if any(found := origins.candidates(node, self.automaton.operators)):
                self.index.parts.add(node)
                self._operators[node] = origins.ending(node, *found, self.facts)

    def state(self, value: Value, call: NormalCall | None) -> State | None:
        found = self._operators.get(value)
        return self.automaton.of_operators(found) if found else None

    def of(self, value: Value, request: Request) -> Iterator[Equivalent]:
        term = request.term.args[0] if isinstance(request.term, terms.Item) else request.term
        if not (isinstance(term, terms.Call) and isinstance(value, Node)):
            return
        for op in filter(term.forms.__contains__, self._operators.get(value, ())):
            written = {name: literal(arg) for name, arg in term.forms[op].items()}
            known = {name: arg for name, arg in written.items() if not isinstance(arg, terms.Term)}
            for given in [known] if request.subpattern else [known, {}]:
                if found := check.recomposed(self, value, op, given):
                    yield found
                    return
