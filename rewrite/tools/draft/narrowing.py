"""From an example on which a draft fails, to the conditions that might leave that example out.

Each holds for the caller's own examples, so the rule still fires there.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node

from rewrite.compat.tracers.tracing import example_of
from rewrite.dsl.syntax import Expression
from rewrite.tools.draft import samples
from rewrite.tools.draft.functions import Inputs, Pair, changed
from rewrite.tools.draft.rule_draft import Limit, RuleDraft, Text
from rewrite.tools.draft.traces import Trace
from rewrite.tools.printer import expressions
from rewrite.tools.printer.expressions import Unspellable, symbol_of
from rewrite.tools.verify.closeness import are_finite
from rewrite.tools.verify.trial import Trial
from rewrite.values import leaves


def limits(sketch: RuleDraft, failure: Trial) -> Iterator[Limit]:
    """The likeliest first."""
    text, program = Text(sketch), failure.program
    assert program
    if failure.of_gradients:
        yield "no_grad"
    shapes = {
        str(leaf.target): x.shape for leaf, x in zip(program.inputs, failure.tensors, strict=True)
    }
    examples = {x.name: x.example.shape for x in sketch.trace.inputs if x.role == "tensor"}
    found, own = _sizes(sketch, shapes), _sizes(sketch, examples)

    def larger_than(size: int) -> Iterator[Limit]:
        too_small = (key for key in found if found[key] == size < own[key])
        return (_compared(text.numbers.formula(key), ">", size) for key in too_small)

    yield from larger_than(0)
    yield from _of_operators(sketch, text, found)
    numbers = [n for call in program.calls for n in leaves([call.args, call.kwargs])]
    yield from _of_scalars(sketch, text, [n for n in numbers if type(n) in (int, float)])
    if not are_finite(failure.tensors):
        yield "finite"
    yield from (x.dtype for x in failure.tensors if x.dtype in set(sketch.dtypes) - {sketch.dtype})
    yield from larger_than(1)


def _compared(left: Expression, sign: str, right: Any) -> Limit:
    return expressions.binary(left, sign, expressions.constant(right))


def _sizes(sketch: RuleDraft, shapes: dict[str, Any]) -> dict[Any, int]:
    """The value of each size variable, and of `prod(B)`, for tensors of these shapes."""
    found: dict[Any, int] = {}
    for name, tensor in sketch.trace.tensors.items():
        if name not in shapes:
            continue
        symbols = [symbol for symbol in map(symbol_of, tensor.shape) if symbol not in sketch.batch]
        sizes = shapes[name][::-1]
        found |= {symbol: n for symbol, n in zip(symbols[::-1], sizes, strict=False) if symbol}
        if len(symbols) < tensor.dim():
            found[sympy.Mul(*sketch.batch)] = math.prod(sizes[len(symbols) :])
    return found


def _of_operators(sketch: RuleDraft, text: Text, found: dict[Any, int]) -> Iterator[Limit]:
    """What the replacement's operators ask of sizes, and that sizes divide without a remainder."""
    given = zip(sketch.trace.inputs, sketch.trace.values, strict=True)
    arguments = {symbol_of(value) for number, value in given if number.role == "size"}
    for guard in (*sketch.trace.needed, *_whole_quotients(sketch.trace)):
        with contextlib.suppress(Unspellable, ArithmeticError):
            if guard.subs(found) == sympy.false or guard.free_symbols & arguments:
                yield text.numbers.formula(guard)


def _whole_quotients(trace: Trace) -> Iterator[Any]:
    nodes = (node for side in (trace.before, trace.after) for node in side.module.graph.nodes)
    for node in (node for node in nodes if node.target is operator.floordiv):
        a, b = (arg.meta["val"] if isinstance(arg, Node) else arg for arg in node.args)
        if isinstance(rest := a % b, torch.SymInt) and example_of(rest) == 0:
            yield sympy.Eq(rest.node.expr, 0)


def _of_scalars(sketch: RuleDraft, text: Text, numbers: list[float]) -> Iterator[Limit]:
    examples = {sympy.Symbol(x.name): x.example for x in sketch.trace.inputs if x.role == "scalar"}
    own = {expressions.name(name): float(x.subs(examples)) for name, x in text.meanings.items()}
    if any(number <= 0 for number in numbers):
        sizes = (given.name for given in sketch.trace.inputs if given.role == "size")
        yield from (_compared(expressions.name(name), ">", 0) for name in sizes)
    if not all(map(math.isfinite, numbers)):
        yield from (expressions.call("finite", s) for s, v in own.items() if math.isfinite(v))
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
