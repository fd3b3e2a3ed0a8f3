"""`torch.compile(model, backend="rewrite")`: rewrite AOTAutograd's graphs, and run them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from rewrite import strict
from rewrite.compat import wrappers
from rewrite.compat.tracers import aot, breaks, dynamo
from rewrite.diagnostics import RuleError
from rewrite.engine.gate import Gate
from rewrite.engine.report import Report
from rewrite.frontends import decompositions, history
from rewrite.frontends.check.first_use import AS_TRACED, Candidate
from rewrite.frontends.check.reference import Effects, Reference
from rewrite.frontends.compile import eager, inference, partition, subclasses, training
from rewrite.frontends.compile.supervised import supervised
from rewrite.frontends.options import Options, for_this_frame, read_options
from rewrite.frontends.pipeline import compile_graph
from rewrite.patterns.loader import rule_set
from rewrite.runtime.executor import Executor
from rewrite.runtime.liveness.hints import with_hints
from rewrite.values import described
from rewrite.weights.sharing import Sharing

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
    chosen = chosen._replace(rules=chosen.rules and for_this_frame(chosen.rules))
    eager.vet(module)
    if not eager.writes_a_number(module):
        dynamo.specialize_settings()
    trains = training.records_gradients(module)
    if trains:
        training.break_at_custom_gradients(module)
        if chosen.freeze:
            warnings.warn(_NOT_FROZEN, stacklevel=1)
    try:
        eager.uncopy_dropouts(module)
        if eager.must_run_as_traced(module, example_inputs):
            return _as_traced(module, trains)
        if trains:
            return training.compiled(module, rule_set(chosen.rules), chosen.check)
        run = inference.compiled(module, example_inputs, chosen, eager.written_inputs(module))
        with aot.keeping_draws():
            run = run or _through_autograd(module, example_inputs, chosen)
        return eager.unless_overlapping(run, module)
    except (*dynamo.FOR_DYNAMO, strict.InternalError, RuleError, Warning):
        raise
    except Exception as error:
        breaks.retry_without_sizes_from_data()
        strict.give_up(f"a graph does not compile, and runs as traced. {described(error)}", error)
        history.record(Report(checks=(AS_TRACED,)))
        return _as_traced(module, trains)


def _as_traced(module: GraphModule, trains: bool) -> Callable[..., Any]:
    return training.compiled(module, (), False) if trains else module.forward


def _through_autograd(
    module: GraphModule, example_inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    """For any graph that records no gradients. The rules see it as AOTAutograd has traced it."""
    given = module.graph.find_nodes(op="placeholder")
    effects: list[Effects] = []

    def without_gradients(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        weights = dynamo.weight_positions(graph) if options.freeze else ()
        reference = Reference.of(graph, rule_set(options.rules))
        if len(graph.graph.find_nodes(op="placeholder")) == len(given):
            effects.append(reference.effects._replace(written=dynamo.written_positions()))
        build = functools.partial(_candidate, graph, options)
        return dynamo.make_boxed_func(supervised(reference, build, weights, options.check))

    compiled = dynamo.aot_autograd(
        fw_compiler=without_gradients,
        decompositions=decompositions.DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    if any(map(wrappers.is_wrapper, example_inputs)):
        return (
            subclasses.passing_on_writes(compiled, example_inputs) if options.freeze else compiled
        )
    if not (effects and all(map(partition.is_own, partition.calls_of(module.graph)))):
        return compiled
    # AOTAutograd's trace may itself be wrong, so all of it is held to Dynamo's graph in turn.
    whole, reference = Candidate(compiled, Report()), inference.reference_of(module, *effects)
    return supervised(reference, lambda *_: whole, (), options.check, _record_if_dropped)


def _record_if_dropped(report: Report) -> None:
    if AS_TRACED in report.checks:
        history.record(report)


def _candidate(
    graph: GraphModule, options: Options, weights: Mapping[int, Tensor], gate: Gate | None
) -> Candidate:
    compiled, constants = compile_graph(graph, weights, options, Sharing(weights.values()), gate)
    report = compiled.report.of(program := with_hints(compiled.program), "inside AOTAutograd")
    return Candidate(Executor(program, constants, weights), report, compiled.read)
