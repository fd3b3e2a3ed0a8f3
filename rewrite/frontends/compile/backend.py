"""`torch.compile(model, backend="rewrite")`: rewrite AOTAutograd's graphs, and run them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from rewrite import strict
from rewrite.compat import aot, dynamo
from rewrite.compat.graphs import copy_graph
from rewrite.diagnostics import RuleError
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.gate import Gate
from rewrite.engine.graph.facts import Context
from rewrite.engine.report import Report
from rewrite.frontends import layers
from rewrite.frontends.check.first_use import AS_TRACED, Candidate
from rewrite.frontends.check.reference import Effects, Reference
from rewrite.frontends.compile import (
    before_autograd,
    eager,
    history,
    inference,
    pieces,
    sharing,
    wrappers,
)
from rewrite.frontends.compile.options import Options, read_options
from rewrite.frontends.compile.supervised import supervised
from rewrite.frontends.live import direct
from rewrite.patterns.loader import rule_set
from rewrite.values import described

_NOT_FROZEN = (
    "freeze=True does not apply to a call that records gradients, so this graph is rewritten "
    "without it. For inference, call the model under torch.no_grad() or torch.inference_mode()."
)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The `torch_dynamo_backends` entry point."""
    chosen = read_options(options or {}, mode)
    eager.vet(module)
    if not eager.writes_a_number(module):
        dynamo.specialize_settings()
    trains = before_autograd.records_gradients(module)
    if trains:
        before_autograd.break_at_custom_gradients(module)
        if chosen.freeze:
            warnings.warn(_NOT_FROZEN, stacklevel=1)
    try:
        eager.uncopy_dropouts(module)
        if eager.must_run_as_traced(module, example_inputs):
            return _as_traced(module, trains)
        if trains:
            return before_autograd.compiled(module, list(rule_set(chosen.rules)), chosen.check)
        plain = inference.compiled(module, example_inputs, chosen)
        with aot.keeping_draws():
            return plain or eager.unless_overlapping(
                _through_autograd(module, example_inputs, chosen), module
            )
    except (*dynamo.FOR_DYNAMO, strict.InternalError, RuleError, Warning):
        raise
    except Exception as error:
        strict.give_up(f"a graph does not compile, and runs as traced. {described(error)}", error)
        history.record(Report(checks=(AS_TRACED,)))
        return _as_traced(module, trains)


def _as_traced(module: GraphModule, trains: bool) -> Callable[..., Any]:
    return before_autograd.compiled(module, (), False) if trains else module.forward


def _through_autograd(
    module: GraphModule, example_inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    """For any graph that records no gradients. The rules see it as AOTAutograd has traced it."""
    given = module.graph.find_nodes(op="placeholder")
    effects: list[Effects] = []

    def without_gradients(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        weights = dynamo.weight_positions(graph) if options.freeze else ()
        reference = Reference.of(graph, list(rule_set(options.rules)))
        if len(graph.graph.find_nodes(op="placeholder")) == len(given):
            effects.append(reference.effects._replace(written=dynamo.written_positions()))
        build = functools.partial(_candidate, graph, options)
        return dynamo.make_boxed_func(supervised(reference, build, weights, options.check))

    compiled = dynamo.aot_autograd(
        fw_compiler=without_gradients,
        decompositions=layers.DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    if any(map(aot.is_wrapper, example_inputs)):
        return wrappers.passing_on_writes(compiled, example_inputs) if options.freeze else compiled
    if not (effects and pieces.has_only_own_calls(module.graph)):
        return compiled
    # AOTAutograd's trace may itself be wrong, so all of it is held to Dynamo's graph in turn.
    whole, reference = Candidate(compiled, Report()), inference.reference_of(module, *effects)
    return supervised(reference, lambda *_: whole, (), options.check, _record_if_dropped)


def _record_if_dropped(report: Report) -> None:
    if AS_TRACED in report.checks:
        history.record(report)


def _candidate(
    graph: GraphModule, options: Options, given: Mapping[int, Tensor], gate: Gate | None
) -> Candidate:
    module = copy_graph(graph)
    inputs = module.graph.find_nodes(op="placeholder")
    weights = {inputs[at]: weight for at, weight in given.items()}
    share = sharing.among(given.values())
    context = Context(
        options.freeze, weights, is_functional=True, share=share, no_grad=True, gate=gate
    )
    report = rewrite_graph(module, list(rule_set(options.rules)), context)
    folded = [n for n in module.graph.find_nodes(op="get_attr") if n.meta.get("folded")]
    sharing.lighten(module, folded, given.values())
    read = [at for at in given if inputs[at] in context.read]
    return Candidate(direct.of_graph(module, weights), report, read)
