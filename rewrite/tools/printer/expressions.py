"""The smallest parts of rule text: names, constants and arithmetic on sizes."""

from __future__ import annotations

import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from rewrite.compat.fakes import SYMBOLIC
from rewrite.compiler.builtins import constants
from rewrite.diagnostics import Source, Span
from rewrite.dsl import layout, syntax
from rewrite.dsl.syntax import Expression

NOWHERE = Span(Source("<draft>", ""), 1, 1, 1, 1)

_KEYWORDS = ("and", "else", "from", "if", "import", "in", "is", "not", "or", "return", "with")
# These are keywords at the start of a line, where the name of a step stands.
LINE_KEYWORDS = ("param", *map(str.lower, layout.LINE_KEYWORDS))
# By the name of the class in sympy, or among PyTorch's additions to it.
_SIGNS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "//"),
    **dict.fromkeys(("Mod", "PythonMod"), "%"),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "/"),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "**"),
    **{"And": "and", "Or": "or", "Equality": "==", "Unequality": "!="},
    **{"StrictLessThan": "<", "LessThan": "<=", "StrictGreaterThan": ">", "GreaterThan": ">="},
}
_FUNCTIONS = {"Abs": "abs", "OpaqueUnaryFn_sqrt": "sqrt", "exp": "exp", "log": "log"}


class Unspellable(Exception):
    """The rule language has no way to write this."""


class Names:
    """Gives out names that are valid in a rule, and each only once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {"_", *_KEYWORDS, *constants.RESERVED, *taken}

    def fresh(self, wish: str) -> str:
        plain = unicodedata.normalize("NFKD", wish).encode("ascii", "ignore").decode()
        stem = re.sub(r"\W+", "_", plain) or "x"
        found = stem = f"_{stem}" if stem[0].isdigit() else stem
        count = 1
        while found in self.taken:
            count += 1
            found = f"{stem}_{count}" if count > 2 or stem[-1].isdigit() else f"{stem}_"
        self.taken.add(found)
        return found

    def first_free(self, wishes: Iterable[str], otherwise: str) -> str:
        return self.fresh(next((wish for wish in wishes if wish not in self.taken), otherwise))


def symbol_of(size: Any) -> Any:
    """The symbol that a size is, if it is only that."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def name(text: str) -> syntax.Name:
    return syntax.Name(NOWHERE, text)


def binary(left: Expression, sign: str, right: Expression) -> Expression:
    return syntax.Binary(NOWHERE, left, sign, right)


def negative(operand: Expression) -> Expression:
    return syntax.Unary(NOWHERE, "-", operand)


def attribute(owner: Expression, text: str) -> Expression:
    return syntax.Attribute(NOWHERE, owner, name(text))


def listed(items: Iterable[Expression]) -> syntax.List:
    return syntax.List(NOWHERE, tuple(items))


def indexed(owner: Expression, *indices: Expression) -> Expression:
    return syntax.Index(NOWHERE, owner, indices)


def call(callee: Expression | str, /, *args: Expression, **keywords: Expression) -> Expression:
    bindings = tuple(syntax.Binding(NOWHERE, name(key), value) for key, value in keywords.items())
    return syntax.Call(NOWHERE, name(callee) if isinstance(callee, str) else callee, args, bindings)


def constant(value: Any) -> Expression:
    if value is None or isinstance(value, bool):
        return name(str(value))
    if isinstance(value, torch.dtype | torch.memory_format):
        return name(str(value).removeprefix("torch."))
    if isinstance(value, torch.device) and value.type in constants.DEVICES:
        return name(value.type)
    if isinstance(value, str) and value.isprintable() and not {'"', "'"} <= set(value):
        return syntax.String(NOWHERE, value)
    if not isinstance(value, int | float):
        raise Unspellable(f"the argument {value!r}")
    if math.isnan(value):
        return name("nan")
    if math.copysign(1, value) < 0:
        return negative(constant(-value))
    text = repr(int(value) if isinstance(value, int) else float(value))
    return name(text) if math.isinf(value) else syntax.Number(NOWHERE, text)


@dataclass(frozen=True)
class Numbers:
    """Writes numbers and symbolic sizes in a rule's variables.

    `symbols` names the sizes. `batch` is a run of them that `*B` stands for, under `batch_name`.
    `floats` gives the formula behind each number that was computed from a scalar variable.
    """

    symbols: dict[Any, str]
    batch: tuple[Any, ...] = ()
    batch_name: str = ""
    floats: dict[float, sympy.Expr] = field(default_factory=dict)

    def one(self, value: Any) -> Expression:
        if isinstance(value, Expression):
            return value
        if isinstance(value, SYMBOLIC):
            return self.formula(value.node.expr)
        is_computed = isinstance(value, float) and value in self.floats
        return self.formula(self.floats[value]) if is_computed else constant(value)

    def starred(self, items: Sequence[Any]) -> Sequence[Any]:
        """A list, with `*B` in the place of the sizes that it stands for."""
        symbols, count = tuple(map(symbol_of, items)), len(self.batch)
        for at in range(len(items)):
            if count and symbols[at : at + count] == self.batch:
                star = syntax.Star(NOWHERE, name(self.batch_name))
                return [*items[:at], star, *items[at + count :]]
        return items

    def shape(self, sizes: Sequence[Any]) -> tuple[Expression, ...]:
        return tuple(map(self.one, self.starred(sizes)))

    def formula(self, expr: Any) -> Expression:
        kind = type(expr).__name__
        if expr.is_Integer or expr.is_Float or (expr.is_Number and not expr.is_Rational):
            return constant(int(expr) if expr.is_Integer else float(expr))
        if expr.is_Symbol and expr in self.symbols and expr not in self.batch:
            return name(self.symbols[expr])
        if (expr.is_Mul or expr.is_Pow) and (parts := sympy.fraction(expr))[1] != 1:
            return binary(self.formula(parts[0]), "/", self.formula(parts[1]))
        if expr.is_Pow and expr.exp == sympy.S.Half:
            return call("sqrt", self.formula(expr.base))
        if expr.is_Mul or expr.is_Symbol:
            return self._product(expr)
        if expr.is_Add:
            return self._sum(expr)
        if expr.is_Rational:
            return binary(constant(int(expr.p)), "/", constant(int(expr.q)))
        args = list(map(self.formula, expr.args))
        if kind in ("ToFloat", "Identity"):
            return args[0]
        if kind in _SIGNS:
            return functools.reduce(lambda a, b: binary(a, _SIGNS[kind], b), args)
        if kind in ("Max", "Min"):
            return functools.reduce(lambda a, b: call(kind.lower(), a, b), args)
        if kind in _FUNCTIONS:
            return call(_FUNCTIONS[kind], *args)
        raise Unspellable(f"a size that is computed with `{kind}`")

    def _product(self, expr: Any) -> Expression:
        factors = list(sympy.Mul.make_args(expr))
        written = []
        if self.batch and set(self.batch) <= set(factors):
            factors = [factor for factor in factors if factor not in self.batch]
            written.append(call("prod", name(self.batch_name)))
        elif expr.is_Symbol:
            raise Unspellable("a size that no input has")
        is_negative = bool(factors) and factors[0] == -1
        written += map(self.formula, self._ordered(factors[is_negative:]))
        product = functools.reduce(lambda a, b: binary(a, "*", b), written)
        return negative(product) if is_negative else product

    def _sum(self, expr: Any) -> Expression:
        terms = sorted(self._ordered(expr.args), key=lambda t: (_is_negative(t), t.is_number))
        total = self.formula(terms[0])
        for term in terms[1:]:
            sign, size = ("-", -term) if _is_negative(term) else ("+", term)
            total = binary(total, sign, self.formula(size))
        return total

    def _ordered(self, parts: Iterable[Any]) -> list[Any]:
        """Sympy orders by the symbols' own names, which say nothing to a reader."""
        places = {symbol: at for at, symbol in enumerate(self.symbols)}
        return sorted(parts, key=lambda p: sorted(places.get(s, 0) for s in p.free_symbols))


def _is_negative(term: Any) -> bool:
    return bool(term.could_extract_minus_sign())
