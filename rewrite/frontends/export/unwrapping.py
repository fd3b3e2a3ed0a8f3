"""Show the rules what export leaves inside quantised weights, and inside a library's operators."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewrite.compat.decompositions import is_composite
from rewrite.compat.operators import OpOverload, full_name
from rewrite.compiler import terms
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.match import pattern_analysis
from rewrite.frontends import subgraphs
from rewrite.kernels import codes
from rewrite.values import tensors_in

_INNER = "export.access_subclass_inner_tensor"


def inline_quantizers(module: GraphModule, rules: Sequence[terms.Rule]) -> None:
    """Take apart each composite operator of another library that has to do with codes.

    `torch.compile` does that with all of them. One that a rule names stays whole.
    """
    nodes = [node for node in module.graph.nodes if _is_foreign_composite(node.target)]
    outputs, fakes = (output for rule in rules for output in rule.outputs), Fakes(module)
    named = set[str]().union(*map(pattern_analysis.operators, outputs if nodes else ()))
    for node in nodes:
        held = tensors_in(list(map(fakes.of, (node, *node.all_input_nodes))))
        if full_name(node.target) in named or not any(t.dtype in codes.DTYPES for t in held):
            continue
        body = subgraphs.traced(node, node.target.decompose, fakes)
        if not body.graph.find_nodes(op="get_attr"):
            for inner in body.graph.nodes:
                inner.meta = {**node.meta, "val": inner.meta.get("val")}
            subgraphs.inline(module, node, body, node.all_input_nodes, "")


def _is_foreign_composite(op: object) -> bool:
    is_foreign = isinstance(op, OpOverload) and op.namespace not in ("aten", "rewrite", "export")
    return is_foreign and is_composite(op)  # type: ignore[arg-type]


def take_inner_tensors(module: GraphModule, stored: dict[Node, Tensor]) -> set[Node]:
    """Make constants of the tensors inside the `stored` wrappers. Gives those wrappers."""
    graph, opened, taken = module.graph, set[Node](), dict[str, Node]()
    for node in list(graph.nodes):
        if isinstance(node.target, OpOverload) and full_name(node.target) == _INNER:
            wrapper, name = node.all_input_nodes[0], str(node.args[1])
            if wrapper not in stored:
                continue
            if (key := f"{wrapper.name}_{name}") not in taken:
                with torch.no_grad():
                    module.register_buffer(key, inner := getattr(stored[wrapper], name).detach())
                with graph.inserting_before(node):
                    taken[key] = graph.get_attr(key)
                taken[key].meta.update(val=node.meta["val"], folded=True)
                stored[taken[key]] = inner
            opened.add(wrapper)
            node.replace_all_uses_with(taken[key])
            graph.erase_node(node)
    return opened
