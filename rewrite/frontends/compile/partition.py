"""Cut Dynamo's graph at the layers that repeat, so that each kind is traced and rewritten once."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from rewrite.compat import wrappers
from rewrite.compat.fakes import FakeTensor, is_symbolic
from rewrite.compat.operators import short_name
from rewrite.compat.tracers import aot
from rewrite.compat.tracers.dynamo import value_of
from rewrite.engine.graph.facts import ORIGIN
from rewrite.engine.report import modules_of
from rewrite.runtime.program import Slot
from rewrite.values import leaves, tensors_in

MIN_REPEATS, MIN_CALLS = 6, 24
"""No rule matches across a cut. Only so many layers, of so many calls, are worth that."""

_IN_PLACE = {"setitem", *(f"i{name}" for name in ("add", "sub", "mul", "truediv", "and", "or"))}
_RESHAPING = {"unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "set_"}
_RESHAPING |= {"resize_", "resize_as_", "as_strided_"}


def calls_of(graph: Graph) -> list[Node]:
    calls = (node for node in graph.nodes if node.op not in ("placeholder", "output"))
    return [node for node in calls if node.target is not aot.LOGS_USE]


def is_plain(graph: Graph) -> bool:
    """Whether it only calls PyTorch's own functions, on plain values."""
    inputs, calls = graph.find_nodes(op="placeholder"), calls_of(graph)
    if not all(map(_is_plain_input, map(value_of, inputs))):
        return False
    results = leaves(graph.output_node().args)
    if not all(isinstance(node, Node) and _may_leave(node) for node in results):
        return False
    return all(is_own(node) and node.target != "item" for node in calls) and _is_closed(calls)


def _may_leave(node: Node) -> bool:
    """A size that depends on data stays inside one piece."""
    return is_plain_value(value_of(node)) and is_known(node)


def is_known(node: Node) -> bool:
    """Whether a call's sizes and numbers do not depend on data."""
    unknown = (is_symbolic(v) and has_free_unbacked_symbols(v) for v in leaves(value_of(node)))
    return node.target != "item" and not any(unknown)  # Dynamo passes a float as a tensor


def is_own(node: Node) -> bool:
    """Whether a call runs no Python of the user's."""
    return node.op in ("call_function", "call_method") and bool(_name(node))


def _name(node: Node) -> str | None:
    return node.target if isinstance(node.target, str) else aot.name_of(node.target)


def _is_plain_input(value: Any) -> bool:
    if wrappers.is_wrapper(value):  # such as a quantised weight
        inner = (getattr(value, name) for name in wrappers.inner_tensors(value)[0])
        return not is_symbolic(value) and all(map(_is_plain_input, inner))
    return is_plain_value(value)


def is_plain_value(value: Any) -> bool:
    if type(value) is not FakeTensor:
        return type(value) in (torch.SymInt, int)
    is_lazy = value.is_conj() or value.is_neg() or value.is_nested or value.is_quantized
    return value.layout is torch.strided and not is_lazy


def seems_to_write(node: Node) -> list[Node]:
    """The tensors that a call writes, as far as its name and keywords tell."""
    name = short_name(node.target)
    writes = name in _IN_PLACE or (name.endswith("_") and name not in ("and_", "or_"))
    first = node.args[:1] if writes or node.kwargs.get("inplace") else ()
    given = leaves([first, node.kwargs.get("out")])
    return [arg for arg in given if isinstance(arg, Node) and type(value_of(arg)) is FakeTensor]


def changes_shape(node: Node) -> bool:
    """Dynamo's fake tensor of a value shows only its last shape, which a piece may not be given."""
    return short_name(node.target) in _RESHAPING or "out" in node.kwargs


def _is_closed(calls: Sequence[Node]) -> bool:
    targets = [node.target for node in calls]
    return targets.count(aot.OPENS_AUTOCAST) == targets.count(aot.CLOSES_AUTOCAST)


class Piece:
    """Some calls in a row. Two pieces with the same `text` compute the same function."""

    def __init__(self, graph: Graph, calls: Sequence[Node], contexts: list[Any]) -> None:
        inside, given = set(calls), graph.find_nodes(op="placeholder")
        sizes = (node for node in given if type(value_of(node)) is torch.SymInt)
        used = dict.fromkeys(n for call in calls for n in call.all_input_nodes if n not in inside)
        symbols = set(free_symbols([v for n in used for v in _sizes_in(value_of(n))]))
        self.calls = calls
        self.inputs = list({n: None for n in sizes if symbols & free_symbols(value_of(n))} | used)
        self.outputs = [node for node in calls if not inside.issuperset(node.users)]
        names = {node: Slot(at) for at, node in enumerate((*self.inputs, *calls))}
        lines = [_described(value_of(node), contexts) for node in self.inputs]
        lines += [
            (n.op, _name(n), torch.fx.map_arg((n.args, n.kwargs), names.__getitem__)) for n in calls
        ]
        self.text = repr((lines, [names[node] for node in self.outputs]))

    @property
    def path(self) -> str:
        """The innermost module that holds all of it."""
        paths = zip(*(modules_of(node).values() for node in self.calls), strict=False)
        return ["", *(same[0] for same in paths if len(set(same)) == 1)][-1]

    def graph(self) -> Graph:
        """A graph of its own, which refers to no real tensor."""
        graph = Graph()
        copies = {node: graph.placeholder(f"given_{at}") for at, node in enumerate(self.inputs)}
        for node in self.calls:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {key: node.meta[key] for key in ORIGIN if key in node.meta}
        graph.output(tuple(copies[node] for node in self.outputs))
        return graph


def _sizes_in(value: Any) -> list[Any]:
    if not (is_symbolic(value) and isinstance(value, Tensor)):
        return [value] if is_symbolic(value) else []
    return [*value.shape, *value.stride(), value.storage_offset()]


def _described(value: Any, contexts: list[Any]) -> Any:
    if not isinstance(value, Tensor):
        return value
    layout = value.shape, value.stride(), value.dtype, value.device
    if not wrappers.is_wrapper(value):
        return *layout, value.storage_offset(), value.requires_grad
    names, context = wrappers.inner_tensors(value)
    if (kind := (type(value), names, context)) not in contexts:
        contexts.append(kind)
    inner = [_described(getattr(value, name), contexts) for name in names]
    return *layout, contexts.index(kind), inner


def cuts(graph: Graph, at_layers: bool) -> Iterator[list[Piece]]:
    """The ways to compile a graph, the best first."""
    if at_layers and (pieces := _at_layers(graph)):
        yield pieces
    yield [Piece(graph, calls_of(graph), [])]


def _at_layers(graph: Graph) -> list[Piece] | None:
    """None if too little repeats, or if a cut would cost more than the matches across it."""
    calls = calls_of(graph)
    kinds = Counter(kind for kind, _ in _layers(calls, 0, lambda _: False))
    repeated = _layers(calls, 0, lambda kind: kinds[kind] >= MIN_REPEATS)
    numbers = {
        node: at
        for at, (kind, run) in enumerate(repeated)
        if kinds[kind] >= MIN_REPEATS
        for node in run
    }
    runs = [list(run) for _, run in itertools.groupby(calls, numbers.get)]
    if not (numbers and all(map(_is_closed, runs))) or any(map(changes_shape, calls)):
        return None
    contexts: list[Any] = []
    pieces = [Piece(graph, run, contexts) for run in runs]
    # A constant must stay with its users, so that it is folded.
    varying = {n for n in graph.find_nodes(op="placeholder") if not aot.is_static(n)}
    for node in calls:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    crossing = [node for piece in pieces for node in piece.outputs]
    if not all(node in varying and _may_leave(node) for node in crossing):
        return None
    most = max(Counter(piece.text for piece in pieces).values())
    return pieces if 2 * most >= MIN_REPEATS else None


def _layers(
    calls: Sequence[Node], depth: int, is_last: Callable[[Any], bool]
) -> Iterator[tuple[Any, list[Node]]]:
    """The class and calls of each module that may be cut out; unless `is_last`, its parts' too."""

    def visit(node: Node) -> Any:
        stack = list((node.meta.get("nn_module_stack") or {}).items())
        return stack[depth] if depth < len(stack) else None

    for entry, group in itertools.groupby(calls, visit):
        if entry and len(run := list(group)) >= MIN_CALLS:
            kind = entry[1][1]
            # Images stay channels-last between convolutions only within one graph.
            if may_be_cut := not any(map(_is_convolution, run)):
                yield kind, run
            if not (may_be_cut and is_last(kind)):
                yield from _layers(run, depth + 1, is_last)


def _is_convolution(node: Node) -> bool:
    is_image = any(tensor.dim() > 3 for tensor in tensors_in(value_of(node)))
    return is_image and node.target is not operator.getitem and "conv" in short_name(node.target)
