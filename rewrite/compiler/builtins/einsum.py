"""Read an einsum: as a batched matrix product, or whatever its letters are."""

from __future__ import annotations

import math
from typing import Any

import torch

from rewrite.compiler.builtins.record import Graph, define
from rewrite.compiler.terms import Kind
from rewrite.ops.axes import labels
from rewrite.values import Declined, Value


@define("as_matmul", (Kind.STRING, Kind.TENSOR, Kind.TENSOR), Kind.LIST, needs_graph=True)
def as_matmul(graph: Graph, equation: str, x: Value, y: Value) -> list[Any]:
    """`[a, b, axes]` such that the einsum is `(a @ b).permute(axes)`; None for no permutation."""
    shapes = [graph.tensor(operand, "`as_matmul`").shape for operand in (x, y)]
    left, right, result = labels(equation, list(map(len, shapes)))
    summed = [label for label in dict.fromkeys(left + right) if label not in result]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    distinct = all(len(set(own)) == len(own) for own in (left, right))
    if not (distinct and rows and columns and len(summed) == 1 and {*summed} <= {*left} & {*right}):
        raise Declined("build", f"the einsum `{equation}` is not a matrix product")
    # Of several free axes, the longest is the matrix's, and the others broadcast. A dynamic one may
    # be of any length.
    sizes = zip(left + right, shapes[0] + shapes[1], strict=True)
    lengths = {label: size if type(size) is int else math.inf for label, size in sizes}
    row, column = (max(reversed(free), key=lengths.__getitem__) for free in (rows, columns))
    if result.index(row) > result.index(column):
        x, y, left, right, row, column = y, x, right, left, column, row
    batch = [label for label in result if label not in (row, column)]
    a = _arranged(graph, x, left, [*batch, row, *summed])
    b = _arranged(graph, y, right, [*batch, *summed, column])
    axes = [[*batch, row, column].index(label) for label in result]
    return [a, b, None if axes == sorted(axes) else axes]


@define("same_einsum", (Kind.STRING, Kind.STRING), Kind.FLAG)
def same_einsum(*equations: str) -> bool:
    """Whether they differ only in their letters, and in spaces."""
    texts = (equation.replace(" ", "") for equation in equations)
    first, second = ([text.index(c) if c.isalpha() else c for c in text] for text in texts)
    return first == second


def _arranged(graph: Graph, value: Value, own: list[str], wanted: list[str]) -> Value:
    value = graph.permute(value, [own.index(label) for label in wanted if label in own])
    first = next(at for at, label in enumerate(wanted) if label in own)
    for axis, label in enumerate(wanted[first:]):  # leading axes broadcast by themselves
        if label not in own:
            value = graph.call(torch.ops.aten.unsqueeze.default, value, axis)
    return value
