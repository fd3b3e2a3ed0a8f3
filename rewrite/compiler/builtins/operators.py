"""What the signs and keywords of the rule language compute."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from rewrite.compiler.builtins.record import define
from rewrite.compiler.terms import Term
from rewrite.ops.schemas import Axis
from rewrite.ops.shapes import Sizes, Truth, every, negated, some
from rewrite.values import Declined

MAX_ITEMS = 4096
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
ValueOf = Callable[[Term], Any]

# The third truth value. None is taken: it is the value of an absent tensor.
UNKNOWN = object()


def truth(value: Any) -> Truth:
    return None if value is UNKNOWN else bool(value)


def flag(value: Truth) -> Any:
    return UNKNOWN if value is None else value


def definite(value_of: ValueOf, term: Term) -> Any:
    value = value_of(term)
    if value is UNKNOWN:
        raise Declined("size", f"the flag at {term.span} depends on sizes that are not known")
    return value


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """Two values, with an axis counted from the same end as the other."""
    return (
        a.counted_like(b) if isinstance(a, Axis) else a,
        b.counted_like(a) if isinstance(b, Axis) else b,
    )


def equal(sizes: Sizes, a: Any, b: Any) -> Truth:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and every(equal(sizes, x, y) for x, y in zip(a, b, strict=True))
    if a is UNKNOWN or b is UNKNOWN:
        return None
    a, b = _comparable(a, b)
    if isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt):
        return all(isinstance(n, int | float | torch.SymInt) for n in (a, b)) and sizes.equal(a, b)
    if isinstance(a, str) and isinstance(b, torch.device):
        a, b = b, a
    if isinstance(a, torch.device) and isinstance(b, str):
        return b in (a.type, str(a))
    return bool(a == b)


def _comparison(sign: str, test: Callable[[Sizes, Any, Any], Truth], **traits: Any) -> None:
    define(sign, needs_graph=True, **traits)(lambda graph, a, b: flag(test(graph.sizes, a, b)))


def _is_among(sizes: Sizes, value: Any, items: list[Any] | str) -> Truth:
    if isinstance(items, str):
        return value in items
    return some(equal(sizes, value, item) for item in items)


_comparison("==", equal, on_tensors="eq", commutes=True, takes_none=True)
_comparison("!=", lambda *a: negated(equal(*a)), on_tensors="ne", commutes=True, takes_none=True)
_comparison("<", lambda sizes, a, b: sizes.less(*_comparable(a, b)), on_tensors="lt")
_comparison(">", lambda sizes, a, b: sizes.less(*_comparable(b, a)), on_tensors="gt")
_comparison("<=", lambda sizes, a, b: sizes.at_most(*_comparable(a, b)), on_tensors="le")
_comparison(">=", lambda sizes, a, b: sizes.at_most(*_comparable(b, a)), on_tensors="ge")
_comparison("in", _is_among, takes_none=True)
_comparison("not in", lambda *a: negated(_is_among(*a)), takes_none=True)
define("is", takes_none=True)(operator.is_)
define("is not", takes_none=True)(operator.is_not)

define("not")(lambda value: flag(negated(truth(value))))
define("and", is_lazy=True, commutes=True)(lambda of, *ts: flag(every(truth(of(t)) for t in ts)))
define("or", is_lazy=True, commutes=True)(lambda of, *ts: flag(some(truth(of(t)) for t in ts)))
define("if", is_lazy=True)(lambda of, test, a, b: of(a if definite(of, test) else b))

define("-", on_tensors="sub")(operator.sub)
define("/", on_tensors="div")(operator.truediv)
define("//", on_tensors="floor_divide")(operator.floordiv)
define("%", on_tensors="remainder")(operator.mod)
define("@", on_tensors="matmul")(operator.matmul)
define("neg", on_tensors="neg")(operator.neg)
define("[]")(operator.getitem)


@define("+", on_tensors="add", commutes=True)
def _plus(a: Any, b: Any) -> Any:
    if isinstance(a, list) and isinstance(b, list):
        check_length(len(a) + len(b))
    return a + b


@define("*", on_tensors="mul", commutes=True)
def _times(a: Any, b: Any) -> Any:
    if isinstance(a, list) or isinstance(b, list):
        items, count = (a, b) if isinstance(a, list) else (b, a)
        check_length(len(items) * count)
        return [item for _ in range(count if items else 0) for item in items]
    return a * b


@define("**", on_tensors="pow")
def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, torch.SymInt | torch.SymFloat):
        return base**exponent
    # A float cannot grow until it fills the memory.
    return base**exponent if abs(exponent) <= 64 and abs(base) < 2**64 else math.pow(base, exponent)


@define("unpack")
def _unpack(items: list[Any], count: int) -> list[Any]:
    if len(items) != count:
        raise ValueError(f"{count} names cannot take {len(items)} values")
    return items


def check_length(count: int) -> None:
    if count > MAX_ITEMS:
        raise Declined("limit", f"a list of {count:,} items is longer than {MAX_ITEMS:,}")
