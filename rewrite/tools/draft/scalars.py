"""Follow a number through the Python arithmetic of a traced function.

A graph holds only the number that an operator was given. So each scalar is traced with a value that
nothing else has, and a table says which expression every value derived from it stands for.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, NoReturn

import torch

from rewrite.compat import process
from rewrite.dsl import syntax
from rewrite.dsl.syntax import Expression
from rewrite.tools.draft.functions import DraftError
from rewrite.tools.printer import expressions

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_STEPWISE = ("int", "round", "trunc", "floor", "ceil", "floordiv", "rfloordiv", "divmod", "rdivmod")
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


@dataclass
class Ledger:
    """What each traced value stands for, and what the functions have asked about them."""

    values: dict[float, Expression] = field(default_factory=dict)
    conditions: list[Expression] = field(default_factory=list)

    def variable(self, name: str, example: float, salt: int) -> Scalar:
        """`salt` makes the traced value unlike those of other variables, and of other traces."""
        near = example if math.isfinite(example) and example else 2**-10
        return Scalar(
            near * (1 - math.sqrt(2 + salt) / 1009), example, expressions.name(name), self
        )


class Scalar(float):
    """A number in a trace. Comparisons go by its `example`, so the trace takes that branch."""

    example: float
    expression: Expression
    ledger: Ledger

    def __new__(cls, value: float, example: float, expression: Expression, ledger: Ledger) -> Any:
        self = super().__new__(cls, value)
        self.example, self.ledger = example, ledger
        self.expression = ledger.values.setdefault(value, expression)
        return self

    def __neg__(self) -> Any:
        return _computed(operator.neg, expressions.negative, self)

    def __abs__(self) -> Any:
        return _computed(abs, lambda x: expressions.call("abs", x), self)

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = float.__hash__


def _parts(number: Any) -> tuple[Any, Any, Expression]:
    if isinstance(number, Scalar):
        return float.__float__(number), number.example, number.expression
    return number, number, expressions.constant(number)


def _computed(function: Any, write: Callable[..., Expression], *numbers: Any) -> Any:
    values, examples, trees = zip(*map(_parts, numbers), strict=True)
    ledger = next(number.ledger for number in numbers if isinstance(number, Scalar))
    return Scalar(function(*values), function(*examples), write(*trees), ledger)


def _arithmetic(name: str, is_reflected: bool) -> Any:
    def method(self: Scalar, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pair = (other, self) if is_reflected else (self, other)
        sign = _ARITHMETIC[name]
        return _computed(
            getattr(operator, name), lambda a, b: expressions.binary(a, sign, b), *pair
        )

    return method


def _comparison(name: str) -> Any:
    def method(self: Scalar, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        _, example, expression = _parts(other)
        holds, sign = getattr(operator, name)(self.example, example), _COMPARISONS[name]
        test = expressions.binary(self.expression, sign if holds else _OPPOSITES[sign], expression)
        self.ledger.conditions.append(test)
        return holds

    return method


def _stepwise(self: Scalar, *_: Any) -> NoReturn:
    """Two traced values would round alike, so the result would pass for a constant."""
    raise DraftError("a number that is rounded cannot be followed")


for _name in _STEPWISE:
    setattr(Scalar, f"__{_name}__", _stepwise)
for _name in _ARITHMETIC:
    setattr(Scalar, f"__{_name}__", _arithmetic(_name, False))
    setattr(Scalar, f"__r{_name}__", _arithmetic(_name, True))
for _name in _COMPARISONS:
    setattr(Scalar, f"__{_name}__", _comparison(_name))


@contextlib.contextmanager
def following_math() -> Iterator[None]:
    """`math.sqrt` would turn a size or a scalar into a plain number. Others pass as before."""

    def follower(name: str, plain: Any) -> Any:
        def function(*args: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], Scalar):
                return _computed(plain, lambda x: expressions.call(name, x), *args)
            is_size = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
            return torch.sym_sqrt(*args) if is_size and name == "sqrt" else plain(*args)

        return function

    with contextlib.ExitStack() as stack:
        for name in ("sqrt", "exp", "log"):
            stack.enter_context(process.replaced(math, name, follower(name, getattr(math, name))))
        yield


def substituted(tree: Any, changes: dict[Expression, Expression]) -> Any:
    """An expression with these parts changed. The largest part that fits is the one changed."""
    if isinstance(tree, tuple):
        return tuple(substituted(part, changes) for part in tree)
    if not isinstance(tree, Expression):
        return tree
    if tree in changes:
        return changes[tree]
    inner = (part.name for part in fields(tree) if part.name not in ("span", "callee"))
    return replace(tree, **{name: substituted(getattr(tree, name), changes) for name in inner})


def solved(tree: Expression, name: str, value: Expression) -> Expression | None:
    """The variable `name`, given that `tree` has this value. None if that is not settled."""
    if list(syntax.mentions(tree)).count(name) != 1:
        return None
    match tree:
        case syntax.Name():
            return value
        case syntax.Unary():
            return solved(tree.operand, name, expressions.negative(value))
        case syntax.Call(callee=syntax.Name(text="sqrt"), args=(inner,)):
            return solved(inner, name, expressions.binary(value, "**", expressions.constant(2)))
        case syntax.Call(callee=syntax.Name(text="exp" | "log" as function), args=(inner,)):
            return solved(
                inner, name, expressions.call("log" if function == "exp" else "exp", value)
            )
        case syntax.Binary(left=left, operator=sign, right=right):
            undone = {"+": "-", "-": "+", "*": "/", "/": "*"}
            if name in syntax.mentions(left):
                root = expressions.binary(
                    value, "**", expressions.binary(expressions.constant(1), "/", right)
                )
                found = expressions.binary(value, undone[sign], right) if sign in undone else root
                return solved(left, name, found)
            if sign in ("+", "*"):
                return solved(right, name, expressions.binary(value, undone[sign], left))
            if sign in ("-", "/"):
                return solved(right, name, expressions.binary(left, sign, value))
    return None
