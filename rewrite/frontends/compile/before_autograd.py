"""Rewrite a graph that records gradients before its backward pass is derived.

The fused operators then bring their own gradients. What only Dynamo understands, such as a
checkpoint, a custom gradient or a change of mode, stays as it is, and the calls in between are
traced and rewritten one stretch at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rewrite.compat import aot, dynamo
from rewrite.compat.fakes import FakeTensor, storage_of
from rewrite.compat.operators import short_name
from rewrite.compiler.terms import Rule
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.engine.report import Report
from rewrite.frontends.compile import history, pieces
from rewrite.frontends.compile.pieces import Piece, value_of
from rewrite.ops import schemas, traits
from rewrite.patterns.loader import builtin
from rewrite.values import leaves, tensors_in

_ABOUT_GRADIENTS = ("requires_grad_", "retain_grad", "register_hook", "detach_", "getattr")


def compiled(
    module: GraphModule, inputs: Sequence[Any], rules: Sequence[Rule]
) -> Callable[..., Any] | None:
    """The function for one of Dynamo's graphs, or None if it is not that kind."""
    if not _suits(module, rules):
        return None
    module = dynamo.copy_with_sources(module)
    try:
        report = _rewrite(module, rules)
        call = dynamo.aot_autograd(
            fw_compiler=dynamo.as_it_is,
            partition_fn=dynamo.partitioners.default_partition,
            keep_inference_input_mutations=True,
        )(module, inputs)
    except dynamo.RestartAnalysis:
        raise
    except (RuntimeError, AssertionError):
        # As when a fused operator keeps a mask for the way back, and the program overwrites it.
        # If the fault is the graph's own, the other way reports it.
        return None
    history.record(report)
    return call


def _suits(module: GraphModule, rules: Sequence[Rule]) -> bool:
    """A user's replacement may have no gradient, and the steps of a wrapper tensor are hidden."""
    values = [value_of(node) for node in module.graph.nodes]
    results = [value_of(node) for node in module.graph.output_node().all_input_nodes]
    records = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(results))
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    records = records and not any(map(pieces.changes_shapes, graphs))
    return records and set(rules) <= set(builtin()) and not any(map(aot.is_wrapper, values))


def _rewrite(module: GraphModule, rules: Sequence[Rule]) -> Report:
    """Change one of Dynamo's graphs in place."""
    graph, report, number = module.graph, Report(), itertools.count()
    sizes = pieces.sizes_of(graph)
    opened: dict[Node, object] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [aot.CLOSES_AUTOCAST(mode) for mode in reversed(opened.values())])
        for is_plain, group in itertools.groupby(pieces.calls_of(graph), _is_plain):
            calls = list(group)
            if is_plain and len(calls) > 1:
                report += _replace(module, Piece(calls, sizes, []), rules, next(number))
            for node in () if is_plain else calls:
                if node.target is aot.OPENS_AUTOCAST:
                    opened[node] = aot.OPENS_AUTOCAST(*node.args)
                elif node.target is aot.CLOSES_AUTOCAST and node.args[0] in opened:
                    aot.CLOSES_AUTOCAST(opened.pop(node.all_input_nodes[0]))
                elif node.target is aot.CHECKPOINT:
                    report += _rewrite(getattr(module, str(node.all_input_nodes[0].target)), rules)
    module.recompile()
    return report


def _is_plain(node: Node) -> bool:
    name = short_name(node.target)
    is_switch = node.target in (aot.OPENS_AUTOCAST, aot.CLOSES_AUTOCAST)
    if is_switch or name in _ABOUT_GRADIENTS or "requires_grad" in node.kwargs:
        return False
    if node.target is operator.getitem and isinstance(
        value_of(node.all_input_nodes[0]), tuple | list
    ):
        return _is_plain(node.all_input_nodes[0])  # one of several results stays with its call
    operands = leaves([value_of(given) for given in node.all_input_nodes])
    return pieces.is_plain_call(node) and all(map(pieces.is_plain_value, operands))


def _replace(module: GraphModule, piece: Piece, rules: Sequence[Rule], number: int) -> Report:
    given, results = list(map(value_of, piece.inputs)), list(map(value_of, piece.outputs))
    fakes = [value for value in given if type(value) is FakeTensor]
    if not (fakes and results and all(map(pieces.is_plain_value, (*given, *results)))):
        return Report()
    is_autocast = aot.is_autocast_on()
    with aot.outside_compile():
        body = aot.traced_above_autograd(piece.graph(), given, fakes[0].fake_mode)
        context = Context(autocast=is_autocast, is_region=is_autocast, is_body=True)
        report = rewrite_graph(body, rules, context)
    if report.applied:
        _copy_what_is_kept(body)
        for name, literal in list(body.named_buffers()):  # AOTAutograd takes a buffer for an input
            delattr(body, name)
            setattr(body, name, literal)
        graph = module.graph
        module.add_submodule(name := f"rewritten_{number}", body)
        with graph.inserting_before(piece.calls[-1].next):
            call = graph.call_module(name, tuple(piece.inputs))
            for at, node in enumerate(piece.outputs):
                result = graph.call_function(operator.getitem, (call, at))
                result.meta["example_value"] = value_of(node)
                node.replace_all_uses_with(result, lambda user: user not in piece.calls)
        for node in reversed(piece.calls):
            graph.erase_node(node)
    return report


def _copy_what_is_kept(body: GraphModule) -> None:
    """A fused operator keeps its operands, where the original may have kept only their sum.

    What comes in or goes out may be overwritten elsewhere before the way back, so it gets a copy.
    """
    graph = body.graph
    ends = *graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes
    shared = {storage_of(tensor) for node in ends for tensor in tensors_in(node.meta.get("val"))}
    for call in [node for node in graph.nodes if traits.is_fused(node.target)]:
        named = schemas.by_name(call.target, call.args, call.kwargs)
        # The original of a layer keeps its input too.
        kept = () if "frozen" in named else map(named.get, ("x", "residual", "q", "k", "v"))
        for operand in dict.fromkeys(node for node in kept if isinstance(node, Node)):
            if not shared.isdisjoint(map(storage_of, tensors_in(operand.meta.get("val")))):
                with graph.inserting_before(call):
                    copy = graph.call_function(torch.ops.aten.clone.default, (operand,))
                call.replace_input_with(operand, copy)
    body.recompile()
