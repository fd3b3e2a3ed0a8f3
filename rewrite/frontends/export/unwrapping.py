"""Show the rules what export leaves inside quantised weights, operators and writes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from rewrite.compat.decompositions import is_composite
from rewrite.compat.operators import OpOverload, full_name
from rewrite.compiler import terms
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.match import pattern_analysis
from rewrite.frontends import subgraphs
from rewrite.kernels import codes
from rewrite.ops import effects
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
            subgraphs.inline(module, node, body, node.all_input_nodes, "")


def _is_foreign_composite(op: object) -> bool:
    is_foreign = isinstance(op, OpOverload) and op.namespace not in ("aten", "rewrite", "export")
    return is_foreign and is_composite(op)  # type: ignore[arg-type]


def functionalize_unpacking(module: GraphModule, stored: Mapping[Node, Tensor]) -> None:
    """Where steps on weights alone unpack codes in place, have them make new tensors."""
    groups: dict[Node, list[Node]] = {}
    for node in module.graph.nodes:
        given = [x for x in node.all_input_nodes if x not in stored]
        is_known = node.target is operator.getitem or _is_plain_aten(node.target)
        if is_known and all(x in groups for x in given):
            group, *others = {id(groups[x]): groups[x] for x in given}.values() or [[]]
            group += (new := [*chain.from_iterable(others), node])
            groups.update(dict.fromkeys(new, group))
    for group in {id(group): group for group in groups.values()}.values():
        if any(map(effects.written_by, group)):
            _functionalize(module, sorted(group), stored)


def _is_plain_aten(op: object) -> bool:
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    return is_aten and torch.Tag.nondeterministic_seeded not in op.tags  # type: ignore[attr-defined]


def _functionalize(module: GraphModule, steps: list[Node], stored: Mapping[Node, Tensor]) -> None:
    inside, fakes = set(steps), Fakes(module)
    weights = list({x: None for step in steps for x in step.all_input_nodes if x in stored})
    results = [step for step in steps if not inside.issuperset(step.users)]
    readers = [user for step in results for user in step.users if user not in inside]
    has_codes = any(not stored[x].is_floating_point() or stored[x].itemsize == 1 for x in weights)
    if not has_codes or len(results) != 1 or min(readers) < steps[-1]:
        return

    def run(*given: Tensor) -> Tensor:
        values: dict[Node, Any] = dict(zip(weights, given, strict=True))
        for step in steps:
            args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
            values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return values[results[0]]

    with module.graph.inserting_after(steps[-1]):
        call = module.graph.call_function(run, tuple(weights))
    call.meta = results[0].meta
    body = subgraphs.traced(call, torch.func.functionalize(run), fakes)
    # A write that is left is to a weight.
    if not any(node.op == "get_attr" or effects.written_by(node) for node in body.graph.nodes):
        results[0].replace_all_uses_with(call, lambda user: user not in inside)
        subgraphs.inline(module, call, body, weights, "")
        for step in reversed(steps):
            module.graph.erase_node(step)
    else:
        module.graph.erase_node(call)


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
