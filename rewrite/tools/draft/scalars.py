"""Follow a number through the Python arithmetic of a traced function.

A graph holds only the number that an operator was given. So each scalar is traced with a value that
nothing else has, and a table says which formula every value derived from it stands for.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import sympy

from rewrite.tools.draft.functions import DraftError

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_STEPWISE = ("int", "round", "trunc", "floor", "ceil", "floordiv", "rfloordiv", "divmod", "rdivmod")


@dataclass
class Ledger:
    """What each traced value stands for, and what the functions have asked about them."""

    values: dict[float, sympy.Expr] = field(default_factory=dict)
    conditions: list[sympy.Basic] = field(default_factory=list)

    def variable(self, name: str, example: float, salt: int) -> Scalar:
        """`salt` makes the traced value unlike those of other variables, and of other traces."""
        near = example if math.isfinite(example) and example else 2**-10
        return Scalar(near * (1 - math.sqrt(2 + salt) / 1009), example, sympy.Symbol(name), self)


class Scalar(float):
    """A number in a trace. Comparisons go by its `example`, so the trace takes that branch."""

    example: float
    formula: sympy.Expr
    ledger: Ledger

    def __new__(cls, value: float, example: float, formula: sympy.Expr, ledger: Ledger) -> Any:
        self = super().__new__(cls, value)
        self.example, self.ledger = example, ledger
        self.formula = ledger.values.setdefault(value, formula)
        return self

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = float.__hash__


def _parts(number: Any) -> tuple[float, float, sympy.Expr]:
    if isinstance(number, Scalar):
        return float.__float__(number), number.example, number.formula
    return number, number, sympy.sympify(number + 0)


def computed(function: Callable[..., Any], *numbers: Any, symbolic: Any = None) -> Any:
    if not all(isinstance(number, int | float) for number in numbers):
        return NotImplemented
    values, examples, formulas = zip(*map(_parts, numbers), strict=True)
    ledger = next(number.ledger for number in numbers if isinstance(number, Scalar))
    if (name := function.__name__) in _COMPARISONS:
        test = sympy.Rel(*formulas, name, evaluate=False)
        ledger.conditions.append(test if function(*examples) else test.negated)
        return function(*examples)
    return Scalar(function(*values), function(*examples), (symbolic or function)(*formulas), ledger)


def _method(name: str, order: int) -> Callable[..., Any]:
    return lambda *numbers: computed(getattr(operator, name), *numbers[::order])


def _stepwise(self: Scalar, *_: Any) -> NoReturn:
    """Two traced values would round alike, so the result would pass for a constant."""
    raise DraftError("a number that is rounded cannot be followed")


for _name in _STEPWISE:
    setattr(Scalar, f"__{_name}__", _stepwise)
for _name in (*_ARITHMETIC, *_COMPARISONS, "neg", "abs"):
    setattr(Scalar, f"__{_name}__", _method(_name, 1))
for _name in _ARITHMETIC:
    setattr(Scalar, f"__r{_name}__", _method(_name, -1))
