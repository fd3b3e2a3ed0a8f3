"""The values that a `.reshape(...)` in a pattern may stand on."""

from __future__ import annotations

from typing import Any

from rewrite.compiler import terms
from rewrite.compiler.terms import Term
from rewrite.engine.graph.facts import GraphFacts
from rewrite.ops.views import View, keeps_order


def chain(value: Any, facts: GraphFacts) -> tuple[list[Any], list[int]]:
    """The calls that lead to a value in row-major order, and the depths at which to stop.

    Two permutations that cancel are passed together, so there is no stopping between them.
    """
    values: list[Any] = []
    stops: list[int] = []
    while True:
        run = facts.calls.chain(value, View.IDENTITY, View.RESHAPE)
        stops += range(len(values), len(values) + len(run))
        values += run
        joint = facts.calls.two_permutations(run[-1])
        if not (joint and keeps_order(joint[1], facts.fakes.of(joint[0]), facts.sizes)):
            return values, stops
        values.append(facts.calls.source(run[-1]))
        value = joint[0]


def with_wildcards(shape: Term, sizes: list[Any]) -> list[Any]:
    """`sizes`, with -1 wherever the pattern has it."""
    parts = shape.args if type(shape) is terms.Seq else ()
    for at, part in enumerate(parts):
        if type(part) is terms.Const and part.value == -1:
            after_star = any(type(other) is terms.Star for other in parts[:at])
            place = at - len(parts) if after_star else at
            if -len(sizes) <= place < len(sizes):
                sizes[place] = -1
    return sizes
