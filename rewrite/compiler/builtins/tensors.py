"""The functions and attributes of the rule language that ask about tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewrite.compiler.builtins.operators import check_length, flag
from rewrite.compiler.builtins.record import Graph, Mode, define
from rewrite.compiler.terms import Kind
from rewrite.kernels.strides import dense
from rewrite.ops.shapes import every, simplest, some

TENSOR = Kind.TENSOR
_OF_CONSTANTS = {"needs_graph": True, "takes_none": True, "reads_graph": True}
_MASK = (TENSOR, Kind.NUMBER, Kind.NUMBER)


def _attribute(name: str, gives: Kind, read: Callable[[torch.Tensor], Any]) -> None:
    define(name, (TENSOR,), gives, needs_graph=True)(lambda g, x: read(g.tensor(x, f"`{name}`")))


_attribute(".shape", Kind.LIST, lambda tensor: list(map(simplest, tensor.shape)))
_attribute(".ndim", Kind.NUMBER, lambda tensor: tensor.dim())
_attribute(".dtype", Kind.DTYPE, lambda tensor: tensor.dtype)
_attribute(".device", Kind.DEVICE, lambda tensor: tensor.device)
define("fold", (TENSOR,), TENSOR, only_in=Mode.BUILD, needs_graph=True)(lambda g, x: g.fold(x))
define("stacked", (Kind.LIST,), TENSOR, only_in=Mode.BUILD, needs_graph=True)(
    lambda g, items: g.stacked(items)
)
define("is_frozen", (TENSOR,), Kind.FLAG, **_OF_CONSTANTS)(lambda g, x: g.is_frozen(x))
define("has_codes", (), Kind.FLAG, **_OF_CONSTANTS)(lambda g: g.has_codes())
define("as_codes", (TENSOR,), Kind.ANY, **_OF_CONSTANTS)(lambda g, x: x and g.codes_of(x))
define("is_inference", (), Kind.FLAG, **_OF_CONSTANTS)(lambda g: g.is_inference())
define("module_path", (TENSOR,), Kind.STRING, Mode.TEST, needs_graph=True, reads_graph=True)(
    lambda graph, value: graph.module_path(value)
)
define("below_diagonal", _MASK, Kind.ANY, **_OF_CONSTANTS)(lambda *args: _triangles(*args)[0])
define("above_diagonal", _MASK, Kind.ANY, **_OF_CONSTANTS)(lambda *args: _triangles(*args)[1])


@define("fits", (TENSOR, Kind.LIST), Kind.FLAG, needs_graph=True, takes_none=True)
def _fits(graph: Graph, value: Any, shape: list[Any]) -> Any:
    """Whether a tensor, or None, broadcasts to a shape."""
    own = () if value is None else graph.tensor(value, "`fits`").shape
    return flag(graph.sizes.broadcasts(own, shape))


@define("is_contiguous/1", (TENSOR,), Kind.FLAG, needs_graph=True)
@define("is_contiguous/2", (TENSOR, Kind.ANY), Kind.FLAG, needs_graph=True)
def _is_contiguous(graph: Graph, value: Any, layout: Any = torch.contiguous_format) -> Any:
    tensor = graph.tensor(value, "`is_contiguous`")
    order, rank = list(range(tensor.dim())), {torch.channels_last: 4, torch.channels_last_3d: 5}
    if layout is not torch.contiguous_format:
        if rank[layout] != len(order):
            return False
        order = [0, *order[2:], 1]
    pairs = zip(tensor.shape, tensor.stride(), dense(tensor.shape, order), strict=True)
    equal = graph.sizes.equal
    return flag(every(some([equal(size, 1), equal(a, b)]) for size, a, b in pairs))


@define("stride/1", (TENSOR,), Kind.LIST, needs_graph=True)
def _strides(graph: Graph, value: Any) -> list[Any]:
    return list(map(simplest, graph.tensor(value, "`stride`").stride()))


define("stride/2", (TENSOR, Kind.NUMBER), Kind.NUMBER, needs_graph=True)(
    lambda graph, value, axis: _strides(graph, value)[axis]
)


def _contents(name: str, gives: Kind, read: Callable[[torch.Tensor], Any]) -> None:
    """A function of a constant's elements. It gives None for any other tensor."""

    @define(f"{name}/1", (TENSOR,), gives, **_OF_CONSTANTS)
    def body(graph: Graph, value: Any) -> Any:
        tensor = None if value is None else graph.read(value)
        return None if tensor is None or not tensor.numel() else read(tensor)


def _as_list(tensor: torch.Tensor) -> list[Any]:
    check_length(tensor.numel())
    return tensor.flatten().tolist()


def _only_value(tensor: torch.Tensor) -> Any:
    first = tensor[(0,) * tensor.dim()]
    return first.item() if (tensor == first).all() else None


_contents("only_value", Kind.ANY, _only_value)
_contents("least", Kind.NUMBER, lambda tensor: tensor.min().item())
_contents("greatest", Kind.NUMBER, lambda tensor: tensor.max().item())
_contents("elements", Kind.LIST, _as_list)


def _triangles(graph: Graph, value: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    """The one number on and below the diagonal of a constant, and the one above it.

    Both are None if either part holds several, or if the value is no constant.
    """
    if value is None or not (type(rows) is type(columns) is int):
        return None, None
    key = "triangles", value, rows, columns
    if key not in graph.memo and (tensor := graph.read(value)) is not None:
        graph.memo[key] = None, None
        if tensor.numel() and rows and columns:
            if (only := _only_value(tensor)) is not None:
                graph.memo[key] = only, only
            elif tensor.shape[-2:] == (rows, columns):
                top = tensor[(0,) * (tensor.dim() - 1)]
                below = torch.ones(rows, columns, dtype=torch.bool, device=tensor.device).tril()
                if (tensor == torch.where(below, top[0], top[-1])).all():
                    graph.memo[key] = top[0].item(), top[-1].item()
    return graph.memo.get(key, (None, None))
