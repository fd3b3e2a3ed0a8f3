"""Recognise an elementwise function of one tensor by its values, whatever its formula.

Both the graph's calls and a pattern's are computed in float64 at the same points: densely near
zero, where such functions bend, out to the ends of the range, and at infinity and NaN. Where
gradients may be taken, the slopes must agree too, also at each corner.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from rewrite.compat.operators import OpOverload
from rewrite.compiler import terms
from rewrite.compiler.builtins.record import BUILTINS
from rewrite.compiler.terms import Term, Var
from rewrite.engine.graph.facts import GraphFacts
from rewrite.ops import schemas, traits
from rewrite.ops.views import View
from rewrite.values import Value, leaves

MAX_CALLS = 16
# Relative. A constant that has passed through float32 is that far from the one that is meant.
TOLERANCES = {torch.float64: 1e-12, None: 1e-6}
_CANCELLED = 1e-14  # times x: what float64 loses in a formula such as 1 + erf(x)
_SLOPE_TOLERANCE = 1e-4
_ARITHMETIC = frozenset(f"aten.{name}" for name in ("add", "sub", "mul", "div", "neg"))
_PLAIN = (int, float, str, type(None))


class Formula(NamedTuple):
    """A call whose arguments are formulas, plain values, or `...` for the tensor."""

    op: OpOverload
    args: tuple[Any, ...]


class Curve(NamedTuple):
    """A value as a function of `source`, by the calls that it `covers`."""

    formula: Formula
    source: Value
    covers: list[Value]


@functools.cache
def is_pure(op: OpOverload) -> bool:
    return (
        op.namespace == "aten"
        and traits.is_elementwise(op)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and schemas.name_of(op) not in traits.CASTS
        and schemas.name_of(op) != "aten.detach"  # it has the same values, but other gradients
    )


@functools.cache
def is_nonlinear(op: OpOverload) -> bool:
    """Whether a call does more than arithmetic. Only functions with such a call are recognised."""
    return is_pure(op) and schemas.name_of(op) not in _ARITHMETIC


def of_node(facts: GraphFacts, node: Node) -> Iterator[Curve]:
    """For each tensor of which a node is a function, by two calls or more; the nearest first."""
    fake, covers, inputs, count = facts.fakes.tensor(node), list[Node](), {node}, 0
    while fake is not None and fake.is_floating_point() and count < MAX_CALLS and inputs:
        latest = max(inputs)
        call = facts.calls.of(latest)
        if call is None or not (is_pure(call.op) or call.view is View.IDENTITY):
            return
        given = [call.source] if call.view else map(facts.constants.number, call.args.values())
        operands = [arg for arg in given if not isinstance(arg, _PLAIN)]
        fakes = map(facts.fakes.tensor, operands)
        if any(getattr(operand, "dtype", None) != fake.dtype for operand in fakes):
            return
        covers.append(latest)
        inputs, count = inputs - {latest} | set(operands), count + (not call.view)
        if len(inputs) == 1 and count > 1:
            (source,) = inputs
            yield Curve(_formula(facts, covers, source), source, list(covers))


def _formula(facts: GraphFacts, calls: list[Node], source: Node) -> Formula:
    known: dict[Node, Any] = {source: ...}
    for node in reversed(calls):
        call: Any = facts.calls.of(node)
        given = map(facts.constants.number, call.args.values())
        args = tuple(known[arg] if isinstance(arg, Node) else arg for arg in given if not call.view)
        known[node] = known[call.source] if call.view else Formula(call.op, args)
    return known[calls[0]]


def of_term(term: Term) -> tuple[Formula, Var] | None:
    """If a pattern's term is a fixed function of one variable, that function and that variable."""
    known: dict[Term, Any] = {}
    for part in terms.post_order([term], terms.operands):
        if isinstance(part, terms.Const):
            known[part] = part.value
        elif isinstance(part, Var) and part.kind in (terms.Kind.TENSOR, terms.Kind.ANY):
            known[part] = ...
        elif isinstance(part, terms.Call):
            op = next(iter(part.forms))  # the overload that fits the written arguments best
            given = part.forms[op].values()
            if not is_pure(op) or not all(isinstance(a, terms.Const) or a in known for a in given):
                return None
            args = (a.value if isinstance(a, terms.Const) else known[a] for a in given)
            known[part] = Formula(op, tuple(args))
        elif isinstance(part, terms.Apply) and (number := _number(part, known)) is not None:
            known[part] = number
        else:
            return None
    variables = [part for part in known if isinstance(part, Var)]
    is_bent = any(isinstance(found, Formula) and is_nonlinear(found.op) for found in known.values())
    return (known[term], variables[0]) if len(variables) == 1 and is_bent else None


def _number(term: terms.Apply, known: dict[Term, Any]) -> float | None:
    builtin, args = BUILTINS[term.function], [known[arg] for arg in term.args]
    if builtin.needs_graph or builtin.is_lazy or not all(type(a) in (int, float) for a in args):
        return None
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        result = builtin.body(*args)
        return result if type(result) in (int, float) else None
    return None


@functools.lru_cache(maxsize=1 << 14)
def agree(found: Formula, wanted: Formula, dtype: torch.dtype) -> bool:
    a, b, x = _values(found), _values(wanted), _points()
    if a is None or b is None:
        return False
    tolerance = TOLERANCES.get(dtype, TOLERANCES[None])
    # Near zero, a small difference may be all that an added epsilon is there for.
    lost = _CANCELLED * x.abs().where(x.abs() > 1, 0).clamp(max=64)
    is_near = ((a - b).abs() <= tolerance * b.abs() + lost) & b.isfinite()
    return bool((is_near | (a == b) | (a.isnan() & b.isnan())).all())


@functools.cache
def _points() -> Tensor:
    powers = [10.0**power for power in (*range(-40, 41), -100, 100)]
    sizes = [0.0, torch.inf, *(n / 16 + 0.0137 * (n % 2) for n in range(1, 200)), *powers]
    points = [torch.nan, *sizes, *(-size for size in sizes)]
    with torch.inference_mode(False):
        return torch.tensor(points, dtype=torch.float64, device="cpu")


@functools.lru_cache(maxsize=1 << 12)
def slopes_agree(found: Formula, wanted: Formula) -> bool:
    """For two formulas with the same values. `clamp` and `relu` differ only where they bend."""
    numbers = [n for n in leaves([found, wanted]) if type(n) in (int, float)]
    with torch.inference_mode(False), torch.enable_grad():
        corners = _points().new_tensor(numbers)
        x = torch.cat([_points(), corners, -corners])
        x = x[x.abs() < 1e6].requires_grad_()  # further out, a slope is lost in rounding
        try:
            a, b = (torch.autograd.grad(_at(x, f).sum(), x)[0] for f in (found, wanted))
        except RuntimeError:
            return False
    return bool(((a - b).abs() <= _SLOPE_TOLERANCE * (1 + b.abs()))[a.isfinite()].all())


@functools.lru_cache(maxsize=1 << 12)
def _values(formula: Formula) -> Tensor | None:
    try:
        result = _at(_points(), formula)
    except RuntimeError:
        return None
    return result if result.dtype == torch.float64 else None


def _at(x: Tensor, formula: Formula) -> Tensor:
    args = [x if a is ... else _at(x, a) if isinstance(a, Formula) else a for a in formula.args]
    names = [p.name for p in schemas.parameters(formula.op)]
    positional, named = schemas.as_written(formula.op, dict(zip(names, args, strict=True)))
    return formula.op(*positional, **named)
