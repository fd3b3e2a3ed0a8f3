"""Graphs inside graphs: the bodies of control flow, of grad-mode regions and of decompositions."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """The nodes of a module's graph, and of every graph inside it."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return (node for graph in graphs for node in graph.nodes)


def inline(
    module: GraphModule, call: Node, body: GraphModule, operands: Sequence[Any], prefix: str
) -> None:
    """Replace `call` with a copy of `body`, whose attributes go to `module` under `prefix`.

    If `body` has several results, every user of `call` must be a `getitem`.
    """
    graph = module.graph
    known = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        result: Any = graph.graph_copy(body.graph, known)
    for inner in body.graph.find_nodes(op="get_attr"):
        name = known[inner].target = f"{prefix}{inner.target}"
        held = getattr(body, inner.target)
        (module.register_buffer if isinstance(held, Tensor) else module.add_module)(name, held)
    if isinstance(result, Node):
        call.replace_all_uses_with(result)
    for item in list(call.users):
        item.replace_all_uses_with(result[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(call)
