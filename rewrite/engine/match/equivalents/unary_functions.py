"""An elementwise function of one tensor is known by its values, whatever its formula.

Both the graph's calls and a pattern's are computed in float64 at the same points: densely near
zero, where such functions bend, out to the ends of the range, and at infinity and NaN. Where
gradients may be taken, the slopes must agree too, also at each corner.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from rewrite.compat.operators import OpOverload
from rewrite.compiler import terms
from rewrite.compiler.builtins.record import BUILTINS
from rewrite.compiler.terms import Term, Var
from rewrite.engine.graph.evaluate import Evaluator
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.automaton import Automaton, State
from rewrite.engine.match.equivalents.provider import Equivalent, Provider, Request
from rewrite.ops import schemas, traits
from rewrite.ops.views import View
from rewrite.values import Value

MAX_CALLS = 16
# Relative. A constant that has passed through float32 is that far from the one that is meant.
TOLERANCE, FLOAT64_TOLERANCE = 1e-6, 1e-12
_CANCELLED = 1e-14  # times x: what float64 loses in a formula such as 1 + erf(x)
_SLOPE_TOLERANCE = 1e-4
_ARITHMETIC = frozenset(f"aten.{name}" for name in ("add", "sub", "mul", "div", "neg"))
_PLAIN = {int, bool, float, str, type(None)}


class Formula:
    """A call whose arguments are formulas, plain values, or `...` for the tensor."""

    def __init__(self, op: OpOverload, args: tuple[object, ...]) -> None:
        self.op, self.args = op, args
        self.parts: set[Formula] = {self}.union(*(a.parts for a in args if type(a) is Formula))
        self.is_nonlinear = any(schemas.name_of(part.op) not in _ARITHMETIC for part in self.parts)
        self.is_compound = self.is_nonlinear and len(self.parts) > 1

    def at(self, x: Tensor) -> Tensor:
        args = [x if a is ... else a.at(x) if type(a) is Formula else a for a in self.args]
        return self._on(args)

    @functools.cached_property
    def values(self) -> Tensor | None:
        args = [_points() if a is ... else a.values if type(a) is Formula else a for a in self.args]
        with contextlib.suppress(RuntimeError):
            return result if (result := self._on(args)).dtype == torch.float64 else None
        return None

    def _on(self, args: list[object]) -> Tensor:
        positional, named = schemas.as_written(self.op, schemas.by_name(self.op, args, {}))
        return self.op(*positional, **named)


@functools.lru_cache(maxsize=1 << 14)
def _formula(op: OpOverload, args: tuple[object, ...], floats: str) -> Formula:
    """The text of the floats is part of the key, since 0.0 equals -0.0."""
    return Formula(op, args)


class UnaryFunctions(Provider):
    order = 3

    def prepare(self) -> None:
        self._patterns = _patterns(self.automaton)
        self._formulas: dict[object, dict[Node, Formula]] = {}  # of each source, the nearest first

    def state(self, value: Value, call: NormalCall | None) -> State | None:
        if not (call and self._patterns and type(value) is Node):
            return None
        found = self._functions(value, call)
        if self._formulas.setdefault(value, found) != found:
            self._formulas[value] = found
            self.index.stale |= value.users
        like = [term for f in found.values() if f.is_compound for term in self._like(value, f)]
        return self.automaton.of_terms(*like) if like and not call.view else None

    def _like(self, value: Value, formula: Formula) -> list[Term]:
        return _like(self.automaton, formula, self.facts.fakes.of(value).dtype is torch.float64)

    def of(self, value: Value, request: Request) -> Iterator[Equivalent]:
        """The pattern's own formula, on each tensor of which the value is that function."""
        if (pattern := self._patterns.get(request.term)) is None:
            return
        for source, found in self._formulas.get(value, {}).items():
            if not (found.is_compound and request.term in self._like(value, found)):
                continue
            if not self.facts.has_gradients or _slopes_agree(found, pattern[0]):
                written = Evaluator(self.virtual, {pattern[1]: source}.get).value(request.term)
                yield Equivalent(written, self._between(value, source))

    def _between(self, value: Value, source: Node) -> list[Value]:
        def parts(node: Value) -> list[Value]:
            return [x for x in node.all_input_nodes if source in self._formulas.get(x, ())]

        return list(terms.post_order([value], parts))

    def _functions(self, node: Node, call: NormalCall) -> dict[Node, Formula]:
        """A node's formulas, from those of its operands."""
        if call.view is View.IDENTITY:
            return self._formulas.get(call.source, {})
        fakes = self.facts.fakes
        if not _is_pure(call.op) or (fake := fakes.tensor(node)) is None:
            return {}
        args, tables = list(call.args.values()), dict[int, dict[Node, object]]()
        for at, arg in enumerate(args):
            if (held := fakes.tensor(arg)) is not None and not held.ndim:
                args[at] = arg = self.facts.constants.number(arg)
            if type(arg) not in _PLAIN:
                if held is None or held.dtype is not fake.dtype:
                    return {}
                arg = self.facts.calls.chain(arg, View.IDENTITY)[-1]
                tables[at] = {arg: ..., **self._formulas.get(arg, {})}
        found, floats = {}, repr([arg for arg in args if type(arg) is float])
        for source in next(iter(tables.values()), ()) if fake.is_floating_point() else ():
            for at, table in tables.items():
                if (part := table.get(source)) is None:
                    break
                args[at] = part
            else:
                if len((formula := _formula(call.op, tuple(args), floats)).parts) <= MAX_CALLS:
                    found[source] = formula
        return found


@functools.cache
def _is_pure(op: OpOverload) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    # `detach` has the same values, but other gradients.
    is_other = is_random or schemas.name_of(op) in (*traits.CASTS, "aten.detach")
    return op.namespace == "aten" and traits.is_elementwise(op) and not is_other


@functools.lru_cache(maxsize=32)
def _patterns(automaton: Automaton) -> dict[Term, tuple[Formula, Var]]:
    """The terms that are fixed functions of one variable."""
    return {term: found for term in automaton.calls if (found := _of_term(term))}


def _of_term(term: Term) -> tuple[Formula, Var] | None:
    known: dict[Term, object] = {}
    for part in terms.post_order([term], terms.operands):
        if isinstance(part, terms.Const):
            known[part] = part.value
        elif isinstance(part, Var) and part.kind in (terms.Kind.TENSOR, terms.Kind.ANY):
            known[part] = ...
        elif isinstance(part, terms.Call):
            op = next(iter(part.forms))  # the overload that fits the written arguments best
            given = part.forms[op].values()
            if not _is_pure(op) or not all(isinstance(a, terms.Const) or a in known for a in given):
                return None
            args = (a.value if isinstance(a, terms.Const) else known[a] for a in given)
            known[part] = Formula(op, tuple(args))
        elif isinstance(part, terms.Apply) and (number := _number(part, known)) is not None:
            known[part] = number
        else:
            return None
    formula, variables = known[term], [part for part in known if isinstance(part, Var)]
    assert isinstance(formula, Formula)
    return (formula, variables[0]) if len(variables) == 1 and formula.is_nonlinear else None


def _number(term: terms.Apply, known: dict[Term, object]) -> float | None:
    builtin, args = BUILTINS[term.function], [known[arg] for arg in term.args]
    if builtin.needs_graph or builtin.is_lazy or not all(type(a) in (int, float) for a in args):
        return None
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        return result if type(result := builtin.body(*args)) in (int, float) else None
    return None


@functools.lru_cache(maxsize=1 << 14)
def _like(automaton: Automaton, found: Formula, is_double: bool) -> list[Term]:
    """The terms that are the same function."""
    a, x = found.values, _points()
    known = {t: b for t, (f, _) in _patterns(automaton).items() if (b := f.values) is not None}
    if a is None or not known:
        return []
    b = torch.stack(list(known.values()))
    # Near zero, a small difference may be all that an added epsilon is there for.
    lost = _CANCELLED * x.abs().where(x.abs() > 1, 0).clamp(max=64)
    is_near = (a - b).abs() <= (FLOAT64_TOLERANCE if is_double else TOLERANCE) * b.abs() + lost
    agree = (is_near & b.isfinite() | (a == b) | a.isnan() & b.isnan()).all(1)
    return [term for term, is_same in zip(known, agree.tolist(), strict=True) if is_same]


@functools.cache
def _points() -> Tensor:
    powers = [10.0**power for power in (*range(-40, 41), -100, 100)]
    sizes = [0.0, torch.inf, *(n / 16 + 0.0137 * (n % 2) for n in range(1, 200)), *powers]
    points = [torch.nan, *sizes, *(-size for size in sizes)]
    with torch.inference_mode(False):
        return torch.tensor(points, dtype=torch.float64, device="cpu")


@functools.lru_cache(maxsize=1 << 12)
def _slopes_agree(found: Formula, wanted: Formula) -> bool:
    """For two formulas with the same values. `clamp` and `relu` differ only where they bend."""
    numbers = [n for f in found.parts | wanted.parts for n in f.args if type(n) in (int, float)]
    with torch.inference_mode(False), torch.enable_grad():
        corners = _points().new_tensor(numbers)
        x = torch.cat([_points(), corners, -corners])
        x = x[x.abs() < 1e6].requires_grad_()  # further out, a slope is lost in rounding
        try:
            a, b = (torch.autograd.grad(f.at(x).sum(), x)[0] for f in (found, wanted))
        except RuntimeError:
            return False
    return bool(((a - b).abs() <= _SLOPE_TOLERANCE * (1 + b.abs()))[a.isfinite()].all())
