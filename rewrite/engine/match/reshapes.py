"""The values that a `.reshape(...)` in a pattern may stand on."""

from __future__ import annotations

from typing import Any

from rewrite.compiler import terms
from rewrite.compiler.terms import Term
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.normal_form import Step, keeps_order, permutation
from rewrite.ops import traits


def chain(value: Any, facts: GraphFacts) -> tuple[list[Any], list[int]]:
    """The calls that lead to a value in row-major order, and the depths at which to stop.

    Two permutations that cancel are passed together, so there is no stopping between them.
    """
    values: list[Any] = []
    stops: list[int] = []
    while True:
        run = facts.calls.chain(value, Step.IDENTITY, Step.RESHAPE)
        stops += range(len(values), len(values) + len(run))
        values += run
        outer = facts.calls.of(run[-1])
        inner = facts.calls.of(outer.source) if outer and outer.name in traits.PERMUTES else None
        source = facts.fakes.tensor(inner.source) if inner else None
        if not (outer and inner and inner.name in traits.PERMUTES) or source is None:
            return values, stops
        first, second = (permutation(call, source.dim()) for call in (inner, outer))
        if not keeps_order([first[axis] for axis in second], source, facts.sizes):
            return values, stops
        values.append(outer.source)
        value = inner.source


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
