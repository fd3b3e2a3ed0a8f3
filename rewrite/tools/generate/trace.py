"""Trace a generated program, and let the engine rewrite it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv, compute_unbacked_bindings

from rewrite.compat import process
from rewrite.compat.fakes import FakeTensorMode, laid_out, undisturbed
from rewrite.compat.graphs import lazily_compiled
from rewrite.compiler import terms
from rewrite.compiler.terms import Rule
from rewrite.engine.apply.legality import Plan
from rewrite.engine.driver import Observer, rewrite_graph
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.report import Refusal, Report
from rewrite.tools.generate.cases import Alternative, computed
from rewrite.tools.generate.programs import Example
from rewrite.values import AFTER, Built, mapped


class Rewritten(Observer):
    """Rewrites a traced program in place, and notes which rules and cases have fired."""

    def __init__(
        self, module: GraphModule, program: Example, data: Sequence[Tensor], rules: Sequence[Rule]
    ) -> None:
        self.fired: list[Rule] = []
        self.taken: set[Alternative] = set()
        inputs = zip(module.graph.find_nodes(op="placeholder"), program.inputs, data, strict=True)
        weights = {node: tensor for node, leaf, tensor in inputs if leaf.frozen}
        context = Context(bool(weights), weights, no_grad=any(map(_asks_for_inference, rules)))
        self.report = rewrite_graph(module, rules, context, self)

    def before_rewrite(self, plan: Plan, facts: GraphFacts) -> None:
        self.fired.append(plan.match.rule)
        self.taken.update(Alternative(*taken) for taken in plan.match.path)


@process.exclusively()
@undisturbed()
def traced(program: Example, tensors: Sequence[Tensor]) -> GraphModule:
    """The program's calls as a graph, as `torch.export` would record them in much more time."""
    graph, mode = Graph(), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    nodes: dict[Any, Node] = {}

    def record(target: Any, args: Any, kwargs: Any) -> Node:
        node = graph.call_function(target, args, kwargs)
        args, kwargs = map_arg((args, kwargs), lambda given: given.meta["val"])
        with mode:
            node.meta["val"] = result = target(*args, **kwargs)
        if bindings := compute_unbacked_bindings(mode.shape_env, result):
            node.meta["unbacked_bindings"] = bindings
        return node

    for leaf, x in zip(program.inputs, tensors, strict=True):
        nodes[leaf] = graph.placeholder(program.names[leaf])
        nodes[leaf].meta["val"] = laid_out(mode, (x.shape, x.stride(), x.dtype, x.device))
    for leaf in (leaf for leaf in program.inputs if leaf.private):
        nodes[leaf] = record(torch.ops.aten.clone.default, (nodes[leaf],), {})
    for call in program.calls:
        args, kwargs = mapped(
            (call.args, call.kwargs), lambda a: nodes[a] if isinstance(a, Built) else a
        )
        nodes[call] = new = args[0] if call.op == AFTER else record(call.target, args, kwargs)
        # After `x.add_(y)`, a tracer calls `x` by the name of that call.
        nodes.update({v: new for v, old in nodes.items() if old.meta["val"] is new.meta["val"]})
    graph.output([nodes[value] for value in (*program.outputs, *program.written)])
    return lazily_compiled(graph)


@functools.lru_cache(256)
def _asks_for_inference(rule: Rule) -> bool:
    own = *rule.outputs, *computed(rule)
    cases = (case for pattern in terms.patterns_used(*own, asked=True) for case in pattern.cases)
    used = terms.walk(*own, *(term for case in cases for term in case.terms))
    return bool(terms.calls_of("is_inference", used))


def needs_readers(program: Example, report: Report) -> bool:
    """Whether the rule was declined because the caller could tell a view from a copy."""
    return not program.has_readers and any(r.check in ("alias", "strides") for r in report.declined)


def disagreement(program: Example, report: Report) -> Refusal | None:
    """The refusal, if any, that shows the two sides of a rule to differ in shape or dtype.

    Where inputs are integers or of mixed dtypes, a rule may leave it to the engine to decline.
    """
    dtypes = {leaf.meta["val"].dtype for leaf in program.inputs} - {torch.bool}
    is_plain = len(dtypes) == 1 and dtypes.pop().is_floating_point
    checks = ("shape", "dtype", "build") if is_plain else ("shape",)
    return next((refusal for refusal in report.declined if refusal.check in checks), None)
