"""Spell new calls as Inductor expects them: it has no lowering for what it has decomposed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import lowerings
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.fakes import Fakes


def decompose(module: GraphModule, nodes: Iterable[Node]) -> None:
    fakes = Fakes(module)
    for node in list(nodes):
        op = node.target
        if isinstance(op, OpOverload) and op.namespace == "aten" and op not in lowerings:
            _inline(module, node, _traced(node, fakes))
    module.recompile()


def _traced(node: Node, fakes: Fakes) -> GraphModule:
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        known = dict(zip(inputs, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with fakes.mode, enable_python_dispatcher():
        traced = make_fx(call, select_decomp_table())(*map(fakes.of, inputs))
    traced.graph.eliminate_dead_code()
    return traced


def _inline(module: GraphModule, node: Node, body: GraphModule) -> None:
    graph = module.graph
    known = dict(zip(body.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    for constant in body.graph.find_nodes(op="get_attr"):
        name = f"{node.name}{constant.target}"
        module.register_buffer(name, getattr(body, constant.target))
        with graph.inserting_before(node):
            known[constant] = graph.get_attr(name)
        known[constant].meta = constant.meta
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(body.graph, known)
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    else:
        for item in list(node.users):
            item.replace_all_uses_with(result[item.args[1]])
            graph.erase_node(item)
    graph.erase_node(node)
