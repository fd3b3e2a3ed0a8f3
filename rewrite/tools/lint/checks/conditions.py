"""Conditions that can never hold.

sympy expands each comparison into a sum. A product of sizes, and whatever else is not linear, is
then one more unknown, and the unknowns are eliminated one by one. So a finding is certain, while
a contradiction that needs more than linear reasoning is missed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import sympy

from rewrite.compiler import terms
from rewrite.compiler.axes import asks_for_sign, axis_variables
from rewrite.compiler.terms import Apply, Condition, Const, Kind, Pattern, Rule, Seq, Term, Var
from rewrite.diagnostics import Diagnostic
from rewrite.tools.lint.codes import check

_MAX_ALTERNATIVES = 256
_MAX_BOUNDS = 400
_MAX_TERMS = 200
_NEGATIONS = {"==": "!=", "<": ">=", ">": "<=", "in": "not in", "is": "is not"}
_NEGATIONS |= {negated: plain for plain, negated in _NEGATIONS.items()}

# A sum that is at least 0, or with the flag set, more than 0. Sums map unknowns to factors.
_Bound = tuple[dict[Any, Any], bool]
_Ways = list[list[_Bound]]  # alternatives, in each of which every bound holds


@check(Rule | Pattern, "never-true")
def _conditions(owner: Rule | Pattern) -> Iterator[Diagnostic]:
    if isinstance(owner, Rule):
        yield from never_true(owner.requires, axis_variables(*owner.outputs))
    for case in owner.cases if isinstance(owner, Pattern) else ():
        if case.condition:
            yield from never_true([case.condition], axis_variables(case.body))


def never_true(
    conditions: Sequence[Condition], axes: Collection[Term] = ()
) -> Iterator[Diagnostic]:
    reader = _Reader(axes)
    together: _Ways = [[]]
    for condition in conditions:
        if sum(1 for _ in terms.walk(condition.test)) > _MAX_TERMS:
            continue
        alone = reader.ways(condition.test, True)
        joined = _both(together, alone)
        for ways, why in ((alone, ""), (joined, " together with the conditions above it")):
            if not any(_is_feasible([*way, *reader.facts]) for way in ways):
                message = f"`{condition.text}` can never hold{why}"
                yield Diagnostic("never-true", message, condition.span, "so this never matches")
                break
        else:
            together = joined


def _both(left: _Ways, right: _Ways) -> _Ways:
    if len(left) * len(right) > _MAX_ALTERNATIVES:
        return left
    return [a + b for a, b in itertools.product(left, right)]


class _Reader:
    def __init__(self, axes: Collection[Term]) -> None:
        self._axes = axes
        self.facts: list[_Bound] = []
        self._unknowns: dict[Hashable, sympy.Symbol] = {}
        self._labels: dict[Any, int] = {}

    def ways(self, test: Term, holds: bool) -> _Ways:
        if isinstance(test, Const):
            return [[]] if bool(test.value) == holds else []
        name = test.function if isinstance(test, Apply) else ""
        if name == "not":
            return self.ways(test.parts[0], not holds)
        if name in ("and", "or"):
            left, right = (self.ways(part, holds) for part in test.parts)
            return _both(left, right) if (name == "and") == holds else left + right
        if asks_for_sign(test) and any(part in self._axes for part in test.parts):
            return [[]]
        if name in _NEGATIONS:
            return self._comparison(name if holds else _NEGATIONS[name], *test.parts)
        # Only a flag is 1 when it is true.
        truth = self._unknown(test if test.kind is Kind.FLAG else ("is true", test), integer=True)
        return _compared("==", truth, sympy.Integer(holds))

    def _comparison(self, sign: str, left: Term, right: Term) -> _Ways:
        if sign in ("is", "is not"):
            may_be_none = not isinstance(left, Var) or bool(left.declared.default)
            if not may_be_none and isinstance(left, Var) and left.declared.type:
                return [[]] if sign == "is not" else []
            absent = self._unknown(("is None", left), integer=True)
            return _compared("==", absent, sympy.Integer(sign == "is"))
        if sign in ("in", "not in"):
            if not isinstance(right, Seq) or any(type(p) is terms.Star for p in right.args):
                return [[]]
            if sign == "in":
                return [way for item in right.args for way in self._comparison("==", left, item)]
            ways: _Ways = [[]]
            for item in right.args:
                ways = _both(ways, self._comparison("!=", left, item))
            return ways
        # An axis is counted from the same end as the number that it is compared with.
        if (left in self._axes) != (right in self._axes):
            axis, other = (left, right) if left in self._axes else (right, left)
            if not (isinstance(other, Const) and other.kind is Kind.NUMBER):
                return [[]]
            front = self._unknown(("from the front", axis), integer=True, nonnegative=True)
            pair = [self._number(axis) if other.value < 0 else front, self._number(other)]
            return _compared(sign, *(pair if axis is left else pair[::-1]))
        a, b = self._number(left), self._number(right)
        # NaN is unequal to itself, and a device equals both "cuda" and "cuda:0".
        if (sign == "!=" and a == b and not a.is_integer) or Kind.DEVICE in (left.kind, right.kind):
            return [[]]
        return _compared(sign, a, b)

    def _number(self, term: Term) -> sympy.Expr:
        if isinstance(term, Const):
            value = term.value
            if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
                return sympy.Rational(int(value) if isinstance(value, int) else repr(value))
            if term.kind in (Kind.DTYPE, Kind.STRING):
                return sympy.Integer(self._labels.setdefault(value, len(self._labels)))
        if isinstance(term, Var) and term.declared.type in ("Int", "Flag"):
            is_size = {"nonnegative": True} if term.implicit else {}
            return self._unknown(term, integer=True, **is_size)
        name = term.function if isinstance(term, Apply) else ""
        of_sizes = name == "prod" and getattr(term.parts[0], "implicit", False)
        if name in ("len", ".ndim") or of_sizes:
            return self._unknown(term, integer=True, nonnegative=True)
        if name in ("+", "-", "*", "neg", "//", "%", "abs") and term.kind is Kind.NUMBER:
            args = [self._number(part) for part in term.parts]
            if (result := self._arithmetic(name, *args)) is not None:
                return result
        return self._unknown(term, real=True)

    def _arithmetic(self, name: str, a: Any, b: Any = None) -> sympy.Expr | None:
        match name:
            case "+" | "-":
                return a + b if name == "+" else a - b
            case "*" if len(sympy.Add.make_args(a)) * len(sympy.Add.make_args(b)) <= _MAX_TERMS:
                return sympy.expand(a * b)
            case "neg":
                return -a
            case "abs":
                return self._unknown(("abs", a), nonnegative=True)
            case "//" | "%" if a.is_integer and b.is_Integer and b > 0:
                rest = self._unknown(("%", a, b), integer=True, nonnegative=True)
                times = self._unknown(("//", a, b), integer=True)
                self.facts += _compared("<", rest, b)[0] + _compared("==", a, times * b + rest)[0]
                return rest if name == "%" else times
        return None

    def _unknown(self, key: Hashable, **assumptions: bool) -> sympy.Symbol:
        if key not in self._unknowns:
            self._unknowns[key] = sympy.Symbol(f"u{len(self._unknowns)}", **assumptions)
        return self._unknowns[key]


@lru_cache(maxsize=4096)  # an editor asks again after each key. No caller changes a result.
def _compared(sign: str, a: sympy.Expr, b: sympy.Expr) -> _Ways:
    if sign == "!=":
        return _compared("<", a, b) + _compared(">", a, b)
    if sign == "==":
        return _both(_compared("<=", a, b), _compared(">=", a, b))
    excess = sympy.expand(a - b if sign.startswith(">") else b - a)
    return [[_tightened(dict(excess.as_coefficients_dict()), sign in ("<", ">"))]]


def _tightened(factors: dict[Any, Any], strict: bool) -> _Bound:
    """Over whole numbers, `2 * n > 3` is `n >= 2`."""
    factors = {unknown: factor for unknown, factor in factors.items() if factor}
    unknowns = {unknown: f for unknown, f in factors.items() if unknown is not sympy.S.One}
    if not unknowns or not all(unknown.is_integer for unknown in unknowns):
        return factors, strict
    unit = abs(sympy.gcd_list(list(unknowns.values())))
    offset = factors.get(sympy.S.One, 0) / unit
    offset = sympy.ceiling(offset) - 1 if strict else sympy.floor(offset)
    return {**{unknown: f / unit for unknown, f in unknowns.items()}, sympy.S.One: offset}, False


def _is_feasible(bounds: list[_Bound]) -> bool:
    """Fourier-Motzkin elimination. True also where that would take too long."""
    unknowns = dict.fromkeys(u for factors, _ in bounds for u in factors if u is not sympy.S.One)
    bounds = bounds + [({u: sympy.S.One}, False) for u in unknowns if u.is_nonnegative]
    for unknown in unknowns:
        lower = [bound for bound in bounds if bound[0].get(unknown, 0) > 0]
        upper = [bound for bound in bounds if bound[0].get(unknown, 0) < 0]
        if len(lower) * len(upper) > _MAX_BOUNDS:
            return True
        bounds = [bound for bound in bounds if not bound[0].get(unknown)]
        for (a, a_strict), (b, b_strict) in itertools.product(lower, upper):
            summed = {u: b.get(u, 0) * a[unknown] - a.get(u, 0) * b[unknown] for u in {**a, **b}}
            bounds.append(_tightened(summed, a_strict or b_strict))
    offsets = ((factors.get(sympy.S.One, 0), strict) for factors, strict in bounds)
    return all(offset > 0 if strict else offset >= 0 for offset, strict in offsets)
