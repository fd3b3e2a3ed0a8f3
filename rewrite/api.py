"""The functions behind `rewrite.optimize`, `rewrite.explain` and `rewrite.apply`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from rewrite.compat.fakes import is_inside_compile, is_inside_inductor
from rewrite.compat.process import exclusively
from rewrite.compiler.ruleset import RuleSet
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.engine.report import Report
from rewrite.frontends.check.first_use import is_wanted
from rewrite.frontends.export import module, portable, programs
from rewrite.frontends.export.capture import tracing
from rewrite.frontends.subgraphs import computes_tangents
from rewrite.patterns.loader import rule_set
from rewrite.tools.explain.explanation import Explanation, Recorder


@dataclass(frozen=True)
class Result:
    """A rewritten model: `module` to call, `program` to save, and a `report` of what was done."""

    module: GraphModule
    program: ExportedProgram
    report: Report

    @exclusively()
    def portable(self) -> ExportedProgram:
        """`program` in PyTorch's own operators: for ONNX, AOTInductor, or a machine without this.

        Your own rewrites and the folded weights stay. Each fused operator becomes its definition.

        >>> import rewrite, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
        >>> program = rewrite.optimize(model, (torch.randn(2, 8),)).portable()
        >>> [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
        ['aten.linear.default', 'aten.relu.default']
        """
        return portable.in_standard_operators(self.program)


@exclusively()
def optimize(
    model: torch.nn.Module | ExportedProgram | Callable[..., Any],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    rules: RuleSet | None = None,
    dynamic_shapes: Any = None,
    freeze: bool = False,
    check: bool | None = None,
) -> Result:
    """Export a model, or take an exported program, and rewrite a copy of its graph.

    `args`, `kwargs` and `dynamic_shapes` go to `torch.export.export`. With `freeze`, the weights
    count as constants: more is fused, and the result has no gradients. Either way the module
    follows later changes to the model's weights. After any other change it runs the model itself,
    and warns. A method of a module keeps that module's weights.

    With `check`, the result is compared with the traced graph on the example inputs, and goes on
    without what makes it differ. That is the default unless there are rules of your own.

    >>> import rewrite, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
    >>> x = torch.randn(2, 8)
    >>> result = rewrite.optimize(model, (x,), freeze=True)
    >>> result.report.counts["linear"]
    1
    >>> torch.allclose(result.module(x), model(x), atol=1e-5)
    True
    """
    chosen = rule_set(rules)
    if isinstance(model, ExportedProgram):
        trace = tracing.Trace.of(exported(model, args, kwargs, dynamic_shapes))
    else:
        trace = _tracer(model, args, kwargs, dynamic_shapes).trace()
    return Result(*module.rewritten(trace, model, chosen, freeze, is_wanted(check, chosen)))


@exclusively()
def explain(
    model: torch.nn.Module | ExportedProgram | Callable[..., Any],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    rules: RuleSet | None = None,
    dynamic_shapes: Any = None,
    freeze: bool = False,
) -> Explanation:
    """What `optimize` would rewrite, what it would decline, and what nearly matches. Print it.

    >>> import rewrite, torch
    >>> def attention(q, k, v):
    ...     return (q @ k.mT / 4).softmax(-1) @ v
    >>> qkv = tuple(torch.randn(3, 2, 8, 16))
    >>> rewrite.explain(attention, qkv).counts["attention"]
    1
    """
    chosen = rule_set(rules)
    recorder = Recorder(chosen)
    source = exported(model, args, kwargs, dynamic_shapes)
    program, report = programs.rewrite_program(source, chosen, freeze, recorder)
    return recorder.explanation(report, program.graph)


def apply(graph_module: GraphModule, rules: RuleSet | None = None) -> Report:
    """Rewrite, in place, a graph of ATen calls whose nodes have `meta["val"]`.

    Called from a pass of Inductor, it makes only calls that Inductor can lower.

    >>> import rewrite, torch
    >>> from torch.fx.experimental.proxy_tensor import make_fx
    >>> graph = make_fx(lambda x: x * x.sigmoid(), tracing_mode="fake")(torch.randn(4))
    >>> rewrite.apply(graph).counts["silu"]
    1
    """
    chosen = rule_set(rules)
    if not isinstance(graph_module, GraphModule):
        given = type(graph_module).__name__
        raise TypeError(f"`apply` takes a torch.fx.GraphModule, not {given}; see `optimize`")
    calls = [node for node in graph_module.graph.nodes if node.op.startswith("call_")]
    if calls and not any("val" in node.meta for node in calls):
        raise ValueError(
            'this graph has no meta["val"], so its shapes and dtypes are not known; '
            "trace it with torch.export or make_fx, or use `optimize`"
        )
    if is_inside_inductor():
        from rewrite.frontends.inductor import rewrite_lowered  # slow to import

        return rewrite_lowered(graph_module, chosen)
    context = Context(autocast=True, is_functional=is_inside_compile())
    return rewrite_graph(graph_module, () if computes_tangents(graph_module) else chosen, context)


def exported(model: Any, args: Any, kwargs: dict[str, Any] | None, dynamic: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if not (args is None and kwargs is None and dynamic is None):
            raise TypeError("an exported program takes no `args`, `kwargs` or `dynamic_shapes`")
        return model
    return _tracer(model, args, kwargs, dynamic).program()


def _tracer(model: Any, args: Any, kwargs: dict[str, Any] | None, dynamic: Any) -> tracing.Tracer:
    if not tracing.is_model(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"expected a module or an ExportedProgram, not {given}")
    if args is None and not kwargs:
        raise TypeError("a model needs example inputs, as in optimize(model, (x,))")
    return tracing.Tracer(model, args, kwargs, dynamic)
