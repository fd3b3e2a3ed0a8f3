"""The functions of the rule language on numbers, lists and dtypes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rewrite.compiler.builtins.operators import ValueOf, check_length, flag, truth
from rewrite.compiler.builtins.record import Graph, Mode, define
from rewrite.compiler.builtins.types import DTYPE_FAMILIES
from rewrite.compiler.terms import Kind, Term
from rewrite.ops.shapes import every, some
from rewrite.values import Absent

NUMBER, LIST, DTYPE = Kind.NUMBER, Kind.LIST, Kind.DTYPE

# People type a constant such as sqrt(2 / pi) with five digits or more.
ABOUT = 5e-5


@define("about", (NUMBER,), NUMBER, only_in=Mode.MATCH)
@dataclass(frozen=True)
class About:
    """In a match, any number near this one."""

    value: float


def _extreme(plain: Any, symbolic: Any, items: Sequence[Any]) -> Any:
    return functools.reduce(symbolic, items) if torch.SymInt in map(type, items) else plain(items)


_max = functools.partial(_extreme, max, torch.sym_max)
_min = functools.partial(_extreme, min, torch.sym_min)

define("abs", (NUMBER,), NUMBER, on_tensors="abs")(abs)
define("exp", (NUMBER,), NUMBER, on_tensors="exp")(math.exp)
define("log", (NUMBER,), NUMBER, on_tensors="log")(math.log)
define("sqrt", (NUMBER,), NUMBER, on_tensors="sqrt")(torch.sym_sqrt)
define("max", (NUMBER,) * 2, NUMBER, on_tensors="max", commutes=True)(lambda *pair: _max(pair))
define("min", (NUMBER,) * 2, NUMBER, on_tensors="min", commutes=True)(lambda *pair: _min(pair))
define("finite", (NUMBER,), Kind.FLAG)(lambda n: isinstance(n, torch.SymInt) or math.isfinite(n))
define("is_static", (NUMBER,), Kind.FLAG)(lambda n: not isinstance(n, torch.SymInt))
define("len", (LIST,), NUMBER, needs_graph=True)(lambda graph, items: len(graph.listed(items)))
define("prod", (LIST,), NUMBER, on_tensors="prod")(math.prod)
define("broadcast", (LIST, LIST), LIST, needs_graph=True)(lambda g, a, b: g.sizes.broadcast(a, b))
define("epsilon", (DTYPE,), NUMBER)(lambda dtype: torch.finfo(dtype).eps)
define("promote", (DTYPE, DTYPE), DTYPE, commutes=True)(torch.promote_types)
define(".type", (Kind.DEVICE,), Kind.STRING)(lambda device: device.type)
define(".index", (Kind.DEVICE,), Kind.ANY)(lambda device: device.index)

define("sum/1", (LIST,), NUMBER, on_tensors="sum")(sum)
define("max/1", (LIST,), NUMBER, on_tensors="max")(_max)
define("min/1", (LIST,), NUMBER, on_tensors="min")(_min)
define("all/1", (LIST,), Kind.FLAG, on_tensors="all")(lambda tests: flag(every(map(truth, tests))))
define("any/1", (LIST,), Kind.FLAG, on_tensors="any")(lambda tests: flag(some(map(truth, tests))))
define("sorted/1", (LIST,), LIST)(sorted)
define("reversed/1", (LIST,), LIST, needs_graph=True)(lambda g, items: g.listed(items)[::-1])
define("index/2", (LIST, Kind.ANY), NUMBER, on_tensors="index")(list.index)
define("join/2", (Kind.STRING, LIST), Kind.STRING)(str.join)


@define("range", (NUMBER,), LIST)
@define("range/2", (NUMBER, NUMBER), LIST)
def _range(*bounds: int) -> list[int]:
    check_length(len(numbers := range(*bounds)))
    return list(numbers)


@define("[:]", needs_graph=True, takes_none=True)
def _sliced(graph: Graph, items: Any, start: Any, stop: Any, step: Any) -> Any:
    if isinstance(items := graph.listed(items), list):
        return items[start:stop:step]
    graph.tensor(items, "a slice")
    step = 1 if step is None else step
    return graph.call(torch.ops.aten.slice.Tensor, items, 0, start, stop, step)


@define("default", (Kind.ANY, Kind.ANY), is_lazy=True)
def _default(value_of: ValueOf, first: Term, otherwise: Term) -> Any:
    """The first value, unless it is None or is computed from None."""
    with contextlib.suppress(Absent):
        if (found := value_of(first)) is not None:
            return found
    return value_of(otherwise)


@define("holds", (DTYPE, DTYPE), Kind.FLAG)
def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` has every value of `narrow`."""
    if (wide.is_floating_point or wide.is_complex) and DTYPE_FAMILIES["Integer"](narrow):
        return torch.iinfo(narrow).max <= 2 / torch.finfo(wide).eps
    return torch.promote_types(wide, narrow) == wide


@define("same_padding", (LIST, LIST), LIST)
def _same_padding(window: list[int], dilation: list[int]) -> list[Any]:
    """Padding for both ends of each axis, and the argument of `pad` for what is left over."""
    gaps = dilation * len(window) if len(dilation) == 1 else dilation
    totals = [gap * (size - 1) for size, gap in zip(window, gaps, strict=True)]
    extra = [amount for total in reversed(totals) for amount in (0, total % 2)]
    return [[total // 2 for total in totals], extra if any(extra) else None]
