"""From an example on which a draft fails, to the conditions that might leave that example out.

Each holds for the caller's own examples, so the rule still fires there.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from rewrite.compat.tracers.tracing import example_of
from rewrite.dsl.syntax import Expression
from rewrite.tools.draft import samples
from rewrite.tools.draft.functions import Inputs, Pair, changed
from rewrite.tools.draft.rule_draft import RuleDraft, Text
from rewrite.tools.draft.traces import Trace
from rewrite.tools.printer import expressions
from rewrite.tools.printer.expressions import Unspellable, symbol_of
from rewrite.tools.verify.closeness import are_finite
from rewrite.tools.verify.trial import Trial
from rewrite.values import leaves

_ASSUMED = {
    "finite": "The two sides differ where a value is NaN or infinite.",
    "no_grad": "The two sides differ in their gradients.",
}


@dataclass(frozen=True)
class Limit:
    """One way to make a rule narrower. It has one of these."""

    condition: Expression | None = None
    assumption: str = ""
    dtype: torch.dtype | None = None

    def applied(self, sketch: RuleDraft) -> RuleDraft:
        if self.condition:
            return replace(sketch, conditions=(*sketch.conditions, self.condition))
        if self.assumption:
            assumptions = *sketch.assumptions, self.assumption
            notes = *sketch.notes, _ASSUMED[self.assumption]
            return replace(sketch, assumptions=assumptions, notes=notes)
        return replace(sketch, dtypes=tuple(d for d in sketch.dtypes if d != self.dtype))


def limits(sketch: RuleDraft, failure: Trial) -> Iterator[Limit]:
    """The likeliest first."""
    text, program = Text(sketch), failure.program
    assert program
    if failure.of_gradients:
        yield Limit(assumption="no_grad")
    shapes = {
        str(leaf.target): x.shape for leaf, x in zip(program.inputs, failure.tensors, strict=True)
    }
    sizes = list(_sizes(sketch, text, shapes))
    yield from (_compared(name, ">", 0) for name, found, _ in sizes if found == 0)
    yield from _of_operators(sketch, text, shapes)
    numbers = [n for call in program.calls for n in leaves([call.args, call.kwargs])]
    yield from _of_scalars(sketch, text, [n for n in numbers if type(n) in (int, float)])
    if not are_finite(failure.tensors):
        yield Limit(assumption="finite")
    for dtype in dict.fromkeys(tensor.dtype for tensor in failure.tensors):
        if dtype in sketch.dtypes and dtype != sketch.dtype:
            yield Limit(dtype=dtype)
    yield from (_compared(name, ">", 1) for name, found, own in sizes if found == 1 and own > 1)


def _compared(left: Expression, sign: str, right: Any) -> Limit:
    return Limit(expressions.binary(left, sign, expressions.constant(right)))


def _sizes(
    sketch: RuleDraft, text: Text, shapes: dict[str, Any]
) -> Iterator[tuple[Expression, int, int]]:
    """Each size variable, with its value in the failure and the least that the examples have."""
    examples = {given.name: given.example for given in sketch.trace.inputs}
    for name, tensor in text.tensors.items():
        found, own = list(shapes.get(name, ())), examples[name].shape
        count = len(sketch.batch) * (text.numbers.batch_at(tensor.shape).stop > 0)
        rest = tensor.dim() - count
        for at in range(-1, -1 - min(rest, len(found)), -1):
            if symbol_of(tensor.shape[at]) and own[at]:
                yield text.numbers.one(tensor.shape[at]), found[at], own[at]
        if count and math.prod(own[:count]):
            batch = expressions.call("prod", expressions.name(text.batch))
            yield batch, math.prod(found[: len(found) - rest]), math.prod(own[:count])


def _of_operators(sketch: RuleDraft, text: Text, shapes: dict[str, Any]) -> Iterator[Limit]:
    """What the replacement's operators ask of sizes, and that sizes divide without a remainder."""
    found = {
        symbol_of(size): number
        for name, tensor in text.tensors.items()
        for size, number in zip(tensor.shape[::-1], shapes.get(name, ())[::-1], strict=False)
        if symbol_of(size)
    }
    given = zip(sketch.trace.inputs, sketch.trace.values, strict=True)
    arguments = {symbol_of(value) for number, value in given if number.role == "size"}
    for guard in (*sketch.trace.needed, *_whole_quotients(sketch.trace)):
        with contextlib.suppress(Unspellable, ArithmeticError):
            if guard.subs(found) == sympy.false or guard.free_symbols & arguments:
                yield Limit(text.numbers.formula(guard))


def _whole_quotients(trace: Trace) -> Iterator[Any]:
    nodes = (node for side in (trace.before, trace.after) for node in side.module.graph.nodes)
    for node in (node for node in nodes if node.target is operator.floordiv):
        a, b = (arg.meta["val"] if isinstance(arg, Node) else arg for arg in node.args)
        if isinstance(rest := a % b, torch.SymInt) and example_of(rest) == 0:
            yield sympy.Eq(rest.node.expr, 0)


def _of_scalars(sketch: RuleDraft, text: Text, numbers: list[float]) -> Iterator[Limit]:
    examples = {given.name: given.example for given in sketch.trace.inputs}
    traced = {str(formula): value for value, formula in text.numbers.floats.items()}
    own = {
        expressions.name(name): examples[name] if name == scalar else traced[name]
        for scalar, name in text.scalars.items()
    }
    if any(number <= 0 for number in numbers):
        sizes = (given.name for given in sketch.trace.inputs if given.role == "size")
        yield from (_compared(expressions.name(name), ">", 0) for name in sizes)
    if not all(map(math.isfinite, numbers)):
        yield from (
            Limit(expressions.call("finite", s)) for s, v in own.items() if math.isfinite(v)
        )
    if 0 in numbers:
        yield from (_compared(s, "!=", 0) for s, value in own.items() if value)
    if any(number < 0 for number in numbers):
        yield from (_compared(s, ">" if v else ">=", 0) for s, v in own.items() if v >= 0)
    if any(number > 0 for number in numbers):
        yield from (_compared(s, "<", 0) for s, value in own.items() if value < 0)


def with_pins(pair: Pair, sketch: RuleDraft) -> Inputs | None:
    """The inputs, with each size and number pinned at whose double the functions differ."""
    trace, pinned = sketch.trace, None
    tensors = {at: trace.values[at] for at, x in enumerate(trace.inputs) if x.role == "tensor"}
    for symbol in dict.fromkeys(s for x in tensors.values() for s in map(symbol_of, x.shape) if s):
        doubled, fixed = trace.inputs, pinned or trace.inputs
        for at, tensor in tensors.items():
            axes = {
                axis
                for axis, size in enumerate(tensor.shape)
                if isinstance(size, torch.SymInt) and symbol in size.node.expr.free_symbols
            }
            shape = (example_of(n) * (1 + (axis in axes)) for axis, n in enumerate(tensor.shape))
            doubled = changed(doubled, at, shape=tuple(shape))
            fixed = changed(fixed, at, pinned=fixed[at].pinned | axes)
        if samples.difference(pair, doubled):
            pinned = fixed
    for at, given in enumerate(trace.inputs):
        other = given.example * 2 or 1 if given.is_number else None
        if other and samples.difference(pair, changed(trace.inputs, at, example=other)):
            pinned = changed(pinned or trace.inputs, at, role="fixed", pinned=frozenset({0}))
    return pinned
