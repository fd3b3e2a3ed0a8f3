"""The functions of the rule language that move a selection of rows across a call."""

from __future__ import annotations

from typing import Any

import torch

from rewrite.compiler.builtins.classes import Function, Operand
from rewrite.compiler.builtins.record import Graph, Mode, define
from rewrite.compiler.terms import Kind
from rewrite.ops import axes
from rewrite.values import Value, leaves, mapped

aten = torch.ops.aten
_ANY, _NUMBER = Kind.ANY, Kind.NUMBER


@define("operand_axes", (Kind.FUNCTION, Kind.LIST, _NUMBER), _ANY, needs_graph=True)
def _operand_axes(graph: Graph, f: Function, operands: list[Value], axis: int) -> Any:
    """For an axis of a call's result, that of each operand, or None where it is broadcast.

    None instead of the list, unless the call treats the entries along that axis independently.
    """
    (op, args), tensors = f.steps[-1], [graph.tensor(x, "`operand_axes`") for x in operands]
    if len(f.steps) > 1 or any(isinstance(leaf, Value) for leaf in leaves(args)):
        return None
    found = axes.map_of(op, mapped(args, lambda x: tensors[x.at] if type(x) is Operand else x))
    if not found or len(found.operands) != len(tensors) or len(found.result) < -axis:
        return None
    places = [found.carried(at).get(int(axis)) for at in range(len(tensors))]
    pairs = zip(tensors, places, strict=True)
    places = [None if a is None or graph.sizes.equal(x.shape[a], 1) else a for x, a in pairs]
    return places if any(places) else None


@define(
    "take_rows",
    (Kind.TENSOR, _NUMBER, _ANY, _ANY, _ANY),
    Kind.TENSOR,
    Mode.BUILD,
    needs_graph=True,
    takes_none=True,
)
def _take_rows(graph: Graph, x: Value, axis: int, start: Any, stop: Any, at: Value | None) -> Value:
    """A slice; or, if there is a matrix `at`, the entries `at[b]` of each `x[b]`."""
    if at is None:
        return graph.call(aten.slice.Tensor, x, axis, start, stop)
    shape = list(graph.tensor(x, "`take_rows`").shape)
    spread, (batch, count) = [1] * len(shape), graph.tensor(at, "`take_rows`").shape
    spread[0], spread[axis] = batch, count
    if not graph.sizes.equal(batch, 1) and graph.sizes.equal(shape[0], 1):
        shape[0] = batch
        x = graph.call(aten.expand.default, x, shape[:])
    shape[axis] = count
    index = graph.call(aten.expand.default, graph.call(aten.reshape.default, at, spread), shape)
    return graph.call(aten.gather.default, x, axis, index)
