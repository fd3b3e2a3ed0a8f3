"""Trace a generated program, and let the engine rewrite it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite.compat import process
from rewrite.compiler import terms
from rewrite.compiler.terms import Rule
from rewrite.engine.apply.legality import Plan
from rewrite.engine.driver import Observer, rewrite_graph
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.report import Refusal, Report
from rewrite.tools.generate.cases import Alternative, computed
from rewrite.tools.generate.programs import Example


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


@process.tracing()
@torch.no_grad()
def traced(program: Example, tensors: Sequence[Tensor]) -> GraphModule:
    """Operators are recorded as they are called, as `torch.export` records them."""
    trace = make_fx(lambda *args: program.run(args), tracing_mode="fake", pre_dispatch=True)
    return trace(*(tensor.clone() if program.statements else tensor for tensor in tensors))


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
