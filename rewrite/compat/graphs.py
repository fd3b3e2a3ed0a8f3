"""fx graphs, and the nested containers that hold their inputs and outputs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils import _pytree as pytree

__all__ = ["pytree"]


def is_erased(node: Node) -> bool:
    return node._erased


def lazily_compiled(graph: Graph) -> GraphModule:
    """A module that generates its Python code only when it is called."""
    return _LazyGraphModule({}, graph)


def code_of(module: GraphModule) -> Callable[..., Any]:
    """The function of a graph that has no attributes. It does not keep the graph alive."""
    _LazyGraphModule.force_recompile(module)
    return functools.partial(type(module).forward, None)


def copy_graph(module: GraphModule) -> GraphModule:
    """A module with graphs of its own, which shares every tensor."""
    graph = Graph()
    graph._codegen = copy.copy(module.graph._codegen)
    nodes: dict[Node, Node] = {}
    for node in module.graph.nodes:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
        nodes[node].name = node.name
    duplicate = GraphModule(module, graph)
    duplicate.meta.update(module.meta)
    for name, child in list(duplicate.named_children()):
        if isinstance(child, GraphModule):
            setattr(duplicate, name, copy_graph(child))
    return duplicate
