"""A graph as a function that goes around the dispatcher, and replays its runs of fused calls."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from rewrite.compat.graphs import pytree
from rewrite.compat.operators import short_name
from rewrite.engine.graph.aliases import reads_metadata
from rewrite.ops import effects, schemas
from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.operators.record import Operator
from rewrite.replacements.runtime import selector
from rewrite.replacements.runtime.replay import Stretch, crossing
from rewrite.replacements.runtime.tape import Gap
from rewrite.values import leaves

aten = torch.ops.aten

MOST_CALLS = 64
"""Fused calls in one stretch. One call that needs a copy or the library keeps it from a tape."""

GROWS = "grows"
"""In the `meta` of a node that has no fake tensor, whether `growing` is to include it."""

# Their methods take the operator's own arguments, in a third of the time.
_METHODS = {
    *(aten.view.default, aten.reshape.default, aten.expand.default, aten.transpose.int),
    *(aten.permute.default, aten.unsqueeze.default, aten.select.int, aten.split_with_sizes.default),
    aten.contiguous.default,
}
# Where these give a view, their arguments' layouts alone decide which.
_VIEWS = {
    *_METHODS,
    *(aten.slice.Tensor, aten.split.Tensor, aten.chunk.default, aten.unbind.int, aten.squeeze.dim),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.mT.default, operator.getitem),
    *(aten.t.default, aten._unsafe_view.default),
}


def function(source: Graph, weights: Collection[Node] = ()) -> Callable[..., Any]:
    """It takes `selector.settings()`, the graph's inputs and then its attributes.

    `weights` are the inputs that, like the attributes, seldom change their layout.
    """
    attributes = source.find_nodes(op="get_attr")
    code, steady = (
        _Code([*source.find_nodes(op="placeholder"), *attributes]),
        {*weights, *attributes},
    )
    gaps = growing(source)
    for step in _steps(source, gaps):
        if isinstance(step, Node):
            code.add(step)
        else:
            code.add_stretch(step, steady, gaps)
    return code.finish(pytree.tree_leaves(source.output_node().args))


def _steps(source: Graph, gaps: Collection[Node]) -> Iterator[Node | list[Node]]:
    """The calls in an order in which they can run, with stretches of fused calls and views."""
    stretch: dict[Node, None] = {}
    calls = 0
    for node in source.nodes:
        if node.op not in ("call_function", "output"):
            continue
        is_fused, grows = _fused_call(node) is not None, node in gaps
        inside = [used for used in node.all_input_nodes if used in stretch]
        if not is_fused and _reads_layouts_only(node):
            if not inside:
                yield node  # a stretch writes nothing, so this may go first
                continue
            # A gap must give no view of a tape's own memory.
            if not grows or all(used in gaps for used in inside):
                stretch[node] = None
                continue
        elif grows and (is_fused or node.target is aten.cat.default):
            stretch[node] = None
            continue
        if not is_fused or calls == MOST_CALLS:
            yield from _closed(list(stretch), gaps) if calls > 1 else stretch
            stretch, calls = {}, 0
        if is_fused:
            stretch[node], calls = None, calls + 1
        elif node.op != "output":
            yield node


def _closed(stretch: list[Node], gaps: Collection[Node]) -> Iterator[Node | list[Node]]:
    """A tape can give no view of what a gap has made, so views at its end come after it."""
    end = len(stretch)
    if any(node in gaps for node in stretch):
        while stretch[end - 1] not in gaps and not _fused_call(stretch[end - 1]):
            end -= 1
    yield stretch[:end]
    yield from stretch[end:]


def growing(graph: Graph) -> set[Node]:
    """The calls with an axis like that of a cache, which would need a new tape for each token.

    That is a dynamic size which some fused call reads, and which its result does not have.
    """
    calls = [node for node in graph.nodes if node.op == "call_function"]
    fused = (node for node in calls if "val" in node.meta and _fused_call(node))
    axes = {axis for node in fused for axis in _symbols(node.all_input_nodes) - _symbols([node])}
    return {
        node
        for node in calls
        if node.meta.get(GROWS) or (axes and axes & _symbols([node, *node.all_input_nodes]))
    }


def _symbols(nodes: Sequence[Node]) -> set[Any]:
    held = leaves([node.meta.get("val") for node in nodes])
    sizes = [value.shape if isinstance(value, Tensor) else [value] for value in held]
    return set(
        free_symbols([size for some in sizes for size in some if type(size) is torch.SymInt])
    )


def _reads_layouts_only(node: Node) -> bool:
    is_view = node.target in _VIEWS or _is_idle_dropout(node)
    return is_view or reads_metadata(node) or effects.is_size_arithmetic(node)


def _is_idle_dropout(node: Node) -> bool:
    """Such a call gives back its very argument."""
    return node.target is aten.dropout.default and node.args[2:] == (False,)


def _fused_call(node: Node) -> tuple[Operator[Any], Any] | None:
    overload: Any = node.target
    is_ours = getattr(overload, "namespace", None) == "rewrite"
    fused = OPERATORS.get(short_name(overload)) if is_ours else None
    if fused is None:
        return None
    named = schemas.by_name(overload, node.args, node.kwargs)
    scalars = [arg for name, arg in named.items() if not fused.types[name].startswith("Tensor")]
    # A size that is computed in the graph differs from call to call.
    if any(isinstance(leaf, Node) for leaf in pytree.tree_leaves(scalars)):
        return None
    return fused, fused.call(*(named[name] for name in fused.types))


class _Code:
    """A function of the settings and some nodes' values, while it is being written."""

    def __init__(self, given: Sequence[Node]) -> None:
        self._graph = graph = Graph()
        self._settings = graph.placeholder("settings")
        self._copies = {node: graph.placeholder(f"given_{at}") for at, node in enumerate(given)}

    def add(self, node: Node) -> None:
        copies = self._copies
        if _is_idle_dropout(node):
            copies[node] = copies[node.all_input_nodes[0]]
            return
        copy = copies[node] = self._graph.node_copy(node, copies.__getitem__)
        copy.type = None
        if found := _fused_call(copy):
            copy.target, copy.kwargs = selector.site(*found), {}
            copy.args = self._settings, *found[0].tensors(found[1])
        elif node.target in _METHODS:
            copy.op, copy.target = "call_method", short_name(node.target)
        elif node.target in _FUNCTIONS:
            copy.target = _FUNCTIONS[node.target]

    def add_stretch(
        self, nodes: Sequence[Node], weights: Collection[Node], gaps: Collection[Node]
    ) -> None:
        given, results = _ends(nodes)
        read = {used for node in nodes if node not in gaps for used in node.all_input_nodes}
        varying = [node for node in given if node in read and node not in weights]
        steady = [node for node in given if node in read and node in weights]
        given = [*varying, *steady, *(node for node in given if node not in read)]
        body, values = _Code(given), {node: 1 + at for at, node in enumerate(given)}
        for grows, group in itertools.groupby(nodes, gaps.__contains__):
            if grows:
                body.add_gap(list(group), values, read)
            for node in () if grows else group:
                body.add(node)
        sources = list(map(values.get, results))
        stretch = Stretch(body.finish(results), len(varying), len(steady), sources)
        self._call(stretch.run, given, results)

    def add_gap(self, nodes: Sequence[Node], values: dict[Node, int], read: set[Node]) -> None:
        """`values` numbers what no tape computes, after the settings. It gets the results."""
        given, results = _ends(nodes)
        body = _Code(given)
        for node in nodes:
            body.add(node)
        used = [at for at, node in enumerate(results) if node in read]
        gap = Gap(body.finish(results), [0, *map(values.get, given)], used)
        values.update({node: 1 + len(values) + at for at, node in enumerate(results)})
        self._call(crossing(gap), given, results)

    def _call(self, function: Any, given: Sequence[Node], results: Sequence[Node]) -> None:
        arguments = self._settings, *map(self._copies.__getitem__, given)
        call = self._graph.call_function(function, arguments)
        for at, node in enumerate(results):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, at))

    def finish(self, results: Sequence[Any]) -> Callable[..., Any]:
        self._graph.output(torch.fx.map_arg(list(results), self._copies.__getitem__))
        return GraphModule(torch.nn.Module(), self._graph).forward


def _ends(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """What some calls take from outside, and those of them that are used outside."""
    inside = set(nodes)
    used = {given: None for n in nodes for given in n.all_input_nodes if given not in inside}
    return list(used), [node for node in nodes if not inside.issuperset(node.users)]


def _no_gradient(x: Tensor) -> Tensor:
    return torch.ops.rewrite.no_gradient.default(x) if torch.is_grad_enabled() else x.detach()


# Quicker ways to call these, with the same arguments.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.rewrite.no_gradient.default: _no_gradient,
    aten.cat.default: torch.cat,
    aten.layer_norm.default: torch.layer_norm,
    aten.linear.default: torch.nn.functional.linear,
}
