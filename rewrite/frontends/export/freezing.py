"""What `freeze=True` does besides letting rules read the weights."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn import Parameter

from rewrite.engine.graph.aliases import OUTSIDE, Aliases
from rewrite.engine.graph.fakes import Fakes
from rewrite.frontends.subgraphs import inline
from rewrite.ops import effects


def inline_gradless_regions(module: GraphModule, weights: Container[Node]) -> None:
    """With no gradients anywhere, a `no_grad` region only hides its weights from the rules."""
    graph = module.graph
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        if effects.higher_order_name(node) != "wrap_with_set_grad_enabled":
            continue
        enabled, holder, *operands = node.args
        body = next(effects.subgraphs(node))
        if enabled or not all(user.target is operator.getitem for user in node.users):
            continue
        writers = _writers_of_operands(body)
        if any(torch.Tag.inplace_view in getattr(w.target, "tags", ()) for w in writers):
            continue  # it reshapes the operand itself, and a detached one would not do
        if writers:  # autograd must neither record nor refuse their writes
            with graph.inserting_before(node):
                operands = [v if v in weights else _without_history(graph, v) for v in operands]
        inline(module, node, body, operands, f"{holder.target}_")
        if not holder.users:
            graph.erase_node(holder)
            delattr(module, holder.target)


def _writers_of_operands(body: GraphModule) -> list[Node]:
    aliases = Aliases(body.graph, Fakes(body))
    return list(aliases.writers(frozenset([OUTSIDE])))


def _without_history(graph: Graph, value: Any) -> Any:
    held = value.meta.get("val") if isinstance(value, Node) else None
    if not isinstance(held, torch.Tensor) or not (held.is_floating_point() or held.is_complex()):
        return value
    node = graph.call_function(torch.ops.aten.detach.default, (value,))
    node.meta["val"] = held
    return node


def refuse_gradients(module: GraphModule, positions: Iterable[int]) -> None:
    """Make a backward pass through any of these outputs an error, and not a silent None."""
    graph, fakes = module.graph, Fakes(module)
    output = graph.output_node()
    returned: Any = output.args[0]
    results = list(returned)
    marks: dict[Node, Node] = {}
    for at in positions:
        node = results[at]
        held = fakes.tensor(node)
        if held is None or not (held.is_floating_point() or held.is_complex()):
            continue
        if node.op == "placeholder" or node.target is torch.ops.rewrite.no_gradient.default:
            continue
        if node not in marks:
            with graph.inserting_before(output):
                marks[node] = graph.call_function(torch.ops.rewrite.no_gradient.default, (node,))
            marks[node].meta.update(node.meta)
            marks[node].meta.pop("unbacked_bindings", None)
        results[at] = marks[node]
    output.args = (type(returned)(results),)


def detached(tensor: torch.Tensor, as_parameter: bool) -> torch.Tensor:
    """The same storage, with nothing for autograd to record, as a parameter or else as a buffer."""
    if as_parameter:
        return Parameter(tensor.detach(), requires_grad=False)
    return tensor.detach() if isinstance(tensor, Parameter) or tensor.requires_grad else tensor
