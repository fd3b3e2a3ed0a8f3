"""`torch.compile(model, backend="rewrite")`: rewrite AOTAutograd's graphs, and run them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from rewrite.compat import dynamo
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import did_you_mean
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.frontends.compile import history, layers, training
from rewrite.frontends.compile.refreeze import FrozenGraph
from rewrite.patterns.loader import rule_set

_OPTIONS = ("rules", "freeze")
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
    rules, freeze = read_options(options or {}, mode)
    dynamo.specialize_settings()
    dynamo.guard_hooks()

    def inference(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        if freeze:
            return dynamo.make_boxed_func(FrozenGraph(graph, rules, dynamo.weight_positions(graph)))
        return _rewritten(graph, rules)

    def forward(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        if freeze:
            warnings.warn(_NOT_FROZEN, stacklevel=1)
        return _rewritten(graph, rules)

    compiled = dynamo.aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=lambda graph, _inputs: dynamo.make_boxed_func(graph.forward),
        partition_fn=functools.partial(training.partition, rules),
        decompositions=layers.DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    return dynamo.passing_on_writes(compiled, example_inputs) if freeze else compiled


def _rewritten(graph: GraphModule, rules: Sequence[Rule]) -> Callable[..., Any]:
    history.record(rewrite_graph(graph, rules, Context(is_functional=True)))
    graph.recompile()
    return dynamo.make_boxed_func(graph)


def read_options(options: Mapping[str, Any], mode: str | None = None) -> tuple[list[Rule], bool]:
    if mode is not None:
        raise ValueError(
            f"mode={mode!r} is Inductor's; to use both, see rewrite.install_inductor_pass"
        )
    for name in options:
        if name not in _OPTIONS:
            hint = did_you_mean(str(name), _OPTIONS, f"there are: {', '.join(_OPTIONS)}")
            raise ValueError(f"the rewrite back end has no option `{name}`; {hint}")
    freeze = options.get("freeze", False)
    if not isinstance(freeze, bool):
        raise TypeError(f"`freeze` must be True or False, not {freeze!r}")
    return list(rule_set(options.get("rules"))), freeze
