"""Rewrite a graph that records gradients, and leave its backward pass to eager mode's autograd.

The fused operators bring their own gradients. What only Dynamo understands, such as a checkpoint,
a tensor subclass or a change of mode, stays as it is, and the calls in between are traced and
rewritten one stretch at a time.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from rewrite.compat.dispatch import forward_ad_level, set_grad_enabled
from rewrite.compat.fakes import FakeTensor, storage_of
from rewrite.compat.graphs import copy_graph
from rewrite.compat.operators import OpOverload, OpOverloadPacket, short_name
from rewrite.compat.tracers import aot, autograd
from rewrite.compat.tracers.dynamo import value_of
from rewrite.compiler.terms import Rule
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.gate import Gate
from rewrite.engine.graph.facts import Context
from rewrite.engine.report import Report
from rewrite.frontends import history
from rewrite.frontends.check.first_use import Candidate
from rewrite.frontends.check.reference import Reference
from rewrite.frontends.compile import partition
from rewrite.frontends.compile.partition import Piece
from rewrite.frontends.compile.recomputation import Recomputation
from rewrite.frontends.compile.supervised import supervised
from rewrite.frontends.subgraphs import all_nodes
from rewrite.ops import effects
from rewrite.patterns.loader import builtin
from rewrite.values import leaves, tensors_in

_ABOUT_GRADIENTS = ("requires_grad_", "retain_grad", "register_hook", "detach_")
_PATH = "runs call by call, under autograd"
_VIEW_ATTRIBUTES = ("T", "mT", "real", "imag")
_NO_SECOND_ORDER = (
    "with fullgraph=True, the backward of a custom autograd.Function is traced without its own "
    "gradient, so create_graph=True cannot go through it. Compile without fullgraph"
)


def records_gradients(module: GraphModule) -> bool:
    """Whether autograd would follow any call of one of Dynamo's graphs, in either direction."""
    autograd.guard_forward_mode()
    if forward_ad_level() >= 0:
        return True
    is_on = torch.is_grad_enabled()
    for node in partition.calls_of(module.graph):
        if node.target is set_grad_enabled:
            is_on = bool(node.args[0])
        # A call without a result, such as `x[i] = y`, may write a history into an operand.
        held = [*map(value_of, node.all_input_nodes)] if value_of(node) is None else value_of(node)
        if is_on and any(tensor.requires_grad for tensor in tensors_in(held)):
            return True
    return False


def break_at_custom_gradients(module: GraphModule) -> None:
    """Have Dynamo trace again, if it has taken in Python that belongs to the backward pass."""
    calls = filter(_changes_gradients, all_nodes(module))
    found = {str(effects.higher_order_name(node)) for node in calls}
    if forward_ad_level() >= 0:  # if its operands have only tangents, the graph shows no sign
        found.add(autograd.CUSTOM_GRADIENT)
    autograd.trace_again_without(found)


def _changes_gradients(node: Node) -> bool:
    if node.target is autograd.CHECKPOINT and node.kwargs.get("use_reentrant") is not False:
        # The weights have become arguments, and would get gradients where eager mode gives none.
        given = [value_of(arg) for arg in node.all_input_nodes if not aot.is_static(arg)]
        return not any(tensor.requires_grad for tensor in tensors_in(given))
    return effects.higher_order_name(node) in (autograd.CUSTOM_GRADIENT, "register_hook")


def compiled(module: GraphModule, rules: Sequence[Rule], check: bool) -> Callable[..., Any]:
    """The function for one of Dynamo's graphs, which stays as it is.

    Without rules, this is the graph as it was traced. The graph itself must not be run in its
    place, since its checkpoints would give wrong gradients.
    """
    module, reports = copy_graph(module), list[Report]()
    replacing = functools.partial(_replace, rules, check, reports.append, Gate())
    _rewrite(module, replacing if rules else None)
    run, switches = module.forward, (set_grad_enabled, aot.OPENS_AUTOCAST)
    if any(node.target in switches for node in all_nodes(module)):
        run = autograd.modes_restored_on_error()(run)

    def call(*inputs: Any) -> Any:
        results = run(*inputs)
        if reports:  # the first call has checked each stretch
            whole, reports[:] = sum(reports, Report()), []
            history.record(
                replace(whole, checks=tuple(dict.fromkeys(whole.checks)), paths=(_PATH,))
            )
        return results

    reports += [Report()] * bool(rules)
    return call


def _rewrite(module: GraphModule, change: Callable[[GraphModule, Piece], None] | None) -> None:
    """Change one of Dynamo's graphs in place."""
    graph = module.graph
    # Dynamo's fake tensors show only the last shape of one whose shape changes in place.
    reshaped = set(_storages(filter(partition.changes_shape, graph.nodes)))
    opened: dict[Node, object] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [aot.CLOSES_AUTOCAST(mode) for mode in reversed(opened.values())])
        groups = itertools.groupby(
            partition.calls_of(graph), lambda node: _is_plain(node, reshaped)
        )
        for is_plain, calls in [(is_plain, list(group)) for is_plain, group in groups]:
            if is_plain and change:
                change(module, Piece(graph, calls, []))
            for node in () if is_plain else calls:
                if node.target is aot.OPENS_AUTOCAST:
                    opened[node] = aot.OPENS_AUTOCAST(*node.args)
                elif node.target is aot.CLOSES_AUTOCAST and node.args[0] in opened:
                    aot.CLOSES_AUTOCAST(opened.pop(node.all_input_nodes[0]))
                elif node.target is autograd.CHECKPOINT:
                    node.target = autograd.checkpointed
                    _rewrite(next(effects.subgraphs(node)), change)
                elif effects.higher_order_name(node) == autograd.CUSTOM_GRADIENT:
                    _, backward = effects.subgraphs(node)
                    with backward.graph.inserting_before(partition.calls_of(backward.graph)[0]):
                        backward.graph.call_function(_refuse_second_order)
    module.recompile()


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(_NO_SECOND_ORDER)


def _storages(nodes: Iterable[Node]) -> list[int | None]:
    return [storage_of(t) for t in leaves(list(map(value_of, nodes))) if type(t) is FakeTensor]


def _is_plain(node: Node, reshaped: Collection[int | None]) -> bool:
    name, nodes = short_name(node.target), [node, *node.all_input_nodes]
    is_switch = node.target in (aot.OPENS_AUTOCAST, aot.CLOSES_AUTOCAST)
    if is_switch or name in _ABOUT_GRADIENTS or "requires_grad" in node.kwargs:
        return False
    if node.target is getattr and node.args[1] not in _VIEW_ATTRIBUTES:
        return False
    if node.target is operator.getitem and isinstance(value_of(nodes[1]), tuple | list):
        return _is_plain(nodes[1], reshaped)  # one of several results stays with its call
    held = [*leaves(list(map(value_of, nodes[1:]))), *tensors_in(value_of(node))]
    keeps_shape = not any(storage in reshaped for storage in _storages(nodes))
    is_operator = isinstance(node.target, OpOverload | OpOverloadPacket)  # a user's own, too
    is_traced = is_operator or effects.is_size_arithmetic(node) or partition.is_own(node)
    has_plain_values = partition.is_known(node) and all(map(_is_plain_value, held))
    return is_traced and has_plain_values and keeps_shape


def _is_plain_value(value: Any) -> bool:
    """A float may be one that is computed from sizes, as attention's scale often is."""
    if type(value) is torch.SymFloat:
        return all(symbol.is_integer for symbol in free_symbols(value))
    return partition.is_plain_value(value) or type(value) is float


def _replace(
    rules: Sequence[Rule],
    check: bool,
    record: Callable[[Report], None],
    counter: Gate,
    module: GraphModule,
    piece: Piece,
) -> None:
    given, results = list(map(value_of, piece.inputs)), list(map(value_of, piece.outputs))
    fakes = [value for value in given if type(value) is FakeTensor]
    if not (fakes and results and all(map(_is_plain_value, (*given, *results)))):
        return
    with aot.outside_compile():
        traced = aot.traced_above_autograd(piece.graph(), given, fakes[0].fake_mode)
        build = functools.partial(_candidate, traced, rules, aot.is_autocast_on(), counter.number)
        first = build(gate := Gate())
    counter.number = gate.number  # the stretches of a graph share one report
    if not first.report.applied:
        return record(first.report)
    reference = Reference.of(traced, rules)
    run = supervised(reference, lambda _, gate: build(gate) if gate else first, (), check, record)
    graph = module.graph
    with graph.inserting_before(piece.calls[-1].next):
        call = graph.call_function(run, tuple(piece.inputs))
        for at, node in enumerate(piece.outputs):
            result = graph.call_function(operator.getitem, (call, at))
            result.meta["example_value"] = value_of(node)
            node.replace_all_uses_with(result, lambda user: user not in piece.calls)
    for node in reversed(piece.calls):
        graph.erase_node(node)


def _candidate(
    traced: GraphModule, rules: Sequence[Rule], is_autocast: bool, earlier: int, gate: Gate
) -> Candidate:
    body, is_builtin = copy_graph(traced), set(rules) <= set(builtin())
    gate.number = earlier
    # In a functional graph no replacement overwrites what the backward pass may need.
    context = Context(
        ranges="guarded",
        autocast=is_autocast,
        is_region=is_autocast,
        is_body=True,
        is_functional=not is_builtin,
        gate=gate,
    )
    recomputation = None if is_builtin else Recomputation(body)
    report = rewrite_graph(body, rules, context, recomputation)
    if recomputation and report.applied:
        recomputation.attach()
    report = report.inside(f"after_{earlier}") if earlier else report
    return Candidate(body.forward, report)  # not the module, which global hooks would see
