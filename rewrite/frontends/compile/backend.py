"""`torch.compile(model, backend="rewrite")`: rewrite AOTAutograd's graphs, and run them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from rewrite.compat import dynamo
from rewrite.compat.fakes import active_fake_mode
from rewrite.compat.graphs import copy_graph
from rewrite.compiler.ruleset import RuleSet
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import did_you_mean
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.frontends.compile import before_autograd, history, inference, layers, sharing, wrappers
from rewrite.frontends.compile.refreeze import Frozen, FrozenGraph
from rewrite.frontends.live import direct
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
    if before_autograd.records_gradients(module):
        before_autograd.break_at_custom_gradients(module)
        call, report = before_autograd.compiled(module, list(rule_set(rules)))
        history.record(report)
        if freeze:
            warnings.warn(_NOT_FROZEN, stacklevel=1)
        return call
    plain = inference.compiled(module, example_inputs, rules, freeze)
    return plain or _through_autograd(module, example_inputs, list(rule_set(rules)), freeze)


def _through_autograd(
    module: GraphModule, example_inputs: Sequence[Any], rules: Sequence[Rule], freeze: bool
) -> Callable[..., Any]:
    """For any graph that records no gradients. The rules see it as AOTAutograd has traced it."""

    def without_gradients(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        if not freeze:
            return _rewritten(graph, rules)
        weights = dynamo.weight_positions(graph)
        frozen = FrozenGraph(functools.partial(_frozen, graph, rules), weights)
        # DistributedDataParallel asks for the shapes of the results.
        return dynamo.make_boxed_func(lambda *a: (graph if active_fake_mode() else frozen)(*a))

    compiled = dynamo.aot_autograd(
        fw_compiler=without_gradients,
        decompositions=layers.DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    return wrappers.passing_on_writes(compiled, example_inputs) if freeze else compiled


def _rewritten(graph: GraphModule, rules: Sequence[Rule]) -> Callable[..., Any]:
    history.record(rewrite_graph(graph, rules, Context(is_functional=True, no_grad=True)))
    graph.recompile()
    return dynamo.make_boxed_func(graph)


def _frozen(graph: GraphModule, rules: Sequence[Rule], given: Mapping[int, Tensor]) -> Frozen:
    module = copy_graph(graph)
    inputs = module.graph.find_nodes(op="placeholder")
    weights = {inputs[at]: weight for at, weight in given.items()}
    context = Context(True, weights, is_functional=True, share=sharing.among(given.values()))
    history.record(rewrite_graph(module, rules, context))
    folded = [n for n in module.graph.find_nodes(op="get_attr") if n.meta.get("folded")]
    sharing.lighten(module, folded, given.values())
    read = [at for at in given if inputs[at] in context.read]
    return Frozen(direct.of_graph(module, weights), read)


def read_options(
    options: Mapping[str, Any], mode: str | None = None
) -> tuple[RuleSet | None, bool]:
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
    rules = options.get("rules")
    return None if rules is None else rule_set(rules), freeze
