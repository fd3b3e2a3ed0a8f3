"""What Dynamo and AOTAutograd know about the graph being compiled. All of it is private to them."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import (
    RestartAnalysis,
    SkipFrame,
    TensorifyScalarRestartAnalysis,
    exceptions_allowed_to_be_fallback,
)
from torch._dynamo.source import FloatTensorSource, GetItemSource, LocalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.utils._sympy.symbol import SymT, symbol_is_type

from rewrite.compat.fakes import is_symbolic

__all__ = ["aot_autograd", "make_boxed_func"]

FOR_DYNAMO = (RestartAnalysis, SkipFrame, *exceptions_allowed_to_be_fallback)
"""If a back end raises one of these, Dynamo traces again or breaks the graph."""


def forget(function: Callable[..., Any]) -> None:
    """Drop the graphs of a compiled function."""
    reset_code(function.__code__)


def value_of(node: Node) -> Any:
    """The fake tensor or symbolic number of a node in Dynamo's graph."""
    return node.meta.get("example_value")


def shape_env() -> Any:
    """Of the graph being compiled; None outside `torch.compile`."""
    context = TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def traces_only_a_part() -> bool:
    """Whether the frame being compiled starts anywhere but at the outermost running module."""
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    calls = (torch.nn.Module._call_impl.__code__, torch.nn.Module._wrapped_call_impl.__code__)
    running = [f.f_locals["self"] for f, _ in traceback.walk_stack(None) if f.f_code in calls]
    if tracer is None or not running:
        return False
    outermost = getattr(running[-1], "_orig_mod", running[-1])
    given = {id(value) for value in tracer.f_locals.values() if isinstance(value, torch.nn.Module)}
    return given != {id(outermost)}


def specialize_settings() -> None:
    """Have Dynamo trace again, with the floats that a model stores as constants.

    `dynamic=True` turns every float into an input, a scale or an epsilon too, and a rule needs
    those as numbers. Floats that are arguments of the call stay inputs.
    """
    if torch._dynamo.config.assume_static_by_default:
        return
    shapes = shape_env()
    names = [
        str(symbol)
        for symbol, sources in (shapes.var_to_sources if shapes else {}).items()
        if symbol_is_type(symbol, SymT.FLOAT)
        and not TensorifyState.should_specialize(str(symbol))
        and not any(map(_is_argument, sources))
    ]
    for name in names:
        TensorifyState.specialize(name)
    if names:
        raise TensorifyScalarRestartAnalysis


def _is_argument(source: Any) -> bool:
    while isinstance(source, FloatTensorSource | GetItemSource):  # as in a list from `tolist`
        source = source.base
    return isinstance(source, LocalSource)


def aot_metadata() -> Any:
    """What AOTAutograd has found out about the graph that it is compiling."""
    return TracingContext.get().fw_metadata


def weight_positions(graph: GraphModule) -> list[int]:
    """Which inputs of an AOTAutograd graph are a module's tensors, and not written by it."""
    written = written_positions()
    values = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    return [
        at
        for at in sorted(set(aot_metadata().static_input_indices))
        if isinstance(values[at], torch.Tensor)
        and not is_symbolic(values[at])
        and at not in written
    ]


def written_positions() -> frozenset[int]:
    """Which inputs of the AOTAutograd graph that is being compiled it writes or reshapes."""
    infos = enumerate(aot_metadata().input_info)
    return frozenset(at for at, info in infos if info.mutates_data or info.mutates_metadata)
