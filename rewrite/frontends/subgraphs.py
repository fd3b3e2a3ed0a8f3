"""Graphs inside graphs: the bodies of control flow, of grad-mode regions and of decompositions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite.compat.fakes import enable_python_dispatcher
from rewrite.compat.operators import short_name
from rewrite.engine.graph.facts import ORIGIN
from rewrite.engine.graph.fakes import Fakes


def all_modules(module: GraphModule) -> list[GraphModule]:
    """A module, and every `GraphModule` inside it."""
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """The nodes of a module's graph, and of every graph inside it."""
    return (node for part in all_modules(module) for node in part.graph.nodes)


def computes_tangents(module: GraphModule) -> bool:
    """Such a graph gets no rules: a fused operator cannot tell that it turns forward mode on."""
    return any(short_name(node.target) == "_make_dual" for node in all_nodes(module))


def traced(call: Node, function: Callable[..., Any], fakes: Fakes, **options: Any) -> GraphModule:
    """`function` of a call's arguments, as a body that takes its `all_input_nodes`.

    Its steps have the call's module and source line.
    """

    def run(*values: Any) -> Any:
        known = dict(zip(call.all_input_nodes, values, strict=True))
        args, kwargs = map_arg((call.args, call.kwargs), known.__getitem__)
        return function(*args, **kwargs)

    with fakes.mode, enable_python_dispatcher():
        body = make_fx(run, **options)(*map(fakes.of, call.all_input_nodes))
    body.graph.eliminate_dead_code()
    for node in body.graph.nodes:
        node.meta.update({key: call.meta[key] for key in ORIGIN if key in call.meta})
    return body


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
