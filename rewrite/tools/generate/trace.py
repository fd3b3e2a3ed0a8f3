"""Trace a generated program, and let the engine rewrite it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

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
from rewrite.tools.generate.cases import Alternative
from rewrite.tools.generate.programs import Example


@dataclass(frozen=True)
class Rewritten:
    module: GraphModule
    report: Report
    fired: tuple[Rule, ...]
    taken: frozenset[Alternative]


class _Coverage(Observer):
    def __init__(self) -> None:
        self.fired: list[Rule] = []
        self.taken: set[Alternative] = set()

    def before_rewrite(self, plan: Plan, facts: GraphFacts) -> None:
        self.fired.append(plan.match.rule)
        self.taken.update(Alternative(*taken) for taken in plan.match.path)


@process.tracing()
@torch.no_grad()
def traced(program: Example, tensors: Sequence[Tensor]) -> GraphModule:
    """Operators are recorded as they are called, as `torch.export` records them."""
    trace = make_fx(lambda *args: program.run(args), tracing_mode="fake", pre_dispatch=True)
    return trace(*(tensor.clone() if program.statements else tensor for tensor in tensors))


def rewritten(
    module: GraphModule, program: Example, tensors: Sequence[Tensor], rules: Sequence[Rule]
) -> Rewritten:
    inputs = zip(module.graph.find_nodes(op="placeholder"), program.inputs, tensors, strict=True)
    weights = {node: tensor for node, leaf, tensor in inputs if leaf.frozen}
    coverage = _Coverage()
    context = Context(bool(weights), weights, no_grad=any(map(_asks_for_inference, rules)))
    report = rewrite_graph(module, rules, context, coverage)
    return Rewritten(module, report, tuple(coverage.fired), frozenset(coverage.taken))


@functools.lru_cache(256)
def _asks_for_inference(rule: Rule) -> bool:
    own = *rule.outputs, *rule.results, *(condition.test for condition in rule.requires)
    cases = (case for pattern in terms.patterns_used(*own, asked=True) for case in pattern.cases)
    used = terms.walk(*own, *(term for case in cases for term in case.terms))
    return any(isinstance(term, terms.Apply) and term.function == "is_inference" for term in used)


def disagreement(program: Example, report: Report) -> Refusal | None:
    """The refusal, if any, that shows the two sides of a rule to differ in shape or dtype.

    Where inputs are integers or of mixed dtypes, a rule may leave it to the engine to decline.
    """
    dtypes = {leaf.meta["val"].dtype for leaf in program.inputs} - {torch.bool}
    is_plain = len(dtypes) == 1 and dtypes.pop().is_floating_point
    checks = ("shape", "dtype", "build") if is_plain else ("shape",)
    return next((refusal for refusal in report.declined if refusal.check in checks), None)
