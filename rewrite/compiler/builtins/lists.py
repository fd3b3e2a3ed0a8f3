"""The functions of the rule language on lists."""

from __future__ import annotations

import functools
from typing import Any

import torch

from rewrite.compiler.builtins.operators import check_length, flag, truth
from rewrite.compiler.builtins.record import Graph, define
from rewrite.compiler.terms import Kind
from rewrite.ops.shapes import every, some

NUMBER, LIST = Kind.NUMBER, Kind.LIST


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
    return graph.call(torch.ops.aten.slice.Tensor, items, 0, start, stop, step or 1)


def _extreme(plain: Any, symbolic: Any, items: list[Any]) -> Any:
    return functools.reduce(symbolic, items) if torch.SymInt in map(type, items) else plain(items)


define("sum/1", (LIST,), NUMBER, on_tensors="sum")(sum)
define("max/1", (LIST,), NUMBER, on_tensors="max")(functools.partial(_extreme, max, torch.sym_max))
define("min/1", (LIST,), NUMBER, on_tensors="min")(functools.partial(_extreme, min, torch.sym_min))
define("all/1", (LIST,), Kind.FLAG, on_tensors="all")(lambda tests: flag(every(map(truth, tests))))
define("any/1", (LIST,), Kind.FLAG, on_tensors="any")(lambda tests: flag(some(map(truth, tests))))
define("sorted/1", (LIST,), LIST)(sorted)
define("reversed/1", (LIST,), LIST, needs_graph=True)(lambda g, items: g.listed(items)[::-1])
define("index/2", (LIST, Kind.ANY), NUMBER, on_tensors="index")(list.index)
define("join/2", (Kind.STRING, LIST), Kind.STRING)(str.join)
