"""What Dynamo and AOTAutograd know about the graph being compiled. All of it is private to them."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import FloatTensorSource, LocalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch._aot_autograd.descriptors import AOTInput
from torch._guards import TracingContext
from torch._inductor.freezing_utils import enter_freezing, maybe_set_is_frozen_param
from torch.fx import GraphModule, Node
from torch.utils._sympy.symbol import SymT, symbol_is_type

from rewrite.compat.fakes import is_symbolic


def specialize_settings() -> None:
    """Have Dynamo trace again, with the floats that a model stores as constants.

    `dynamic=True` turns every float into an input, a scale or an epsilon too, and a rule needs
    those as numbers. Floats that are arguments of the call stay inputs.
    """
    if torch._dynamo.config.assume_static_by_default:
        return
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context and context.fake_mode else None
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
    return isinstance(source.base if isinstance(source, FloatTensorSource) else source, LocalSource)


def guard_hooks() -> None:
    """Have Dynamo trace again when a module gets its first hook, which by default it ignores."""
    context = TracingContext.try_get()
    for guard in list(context.guards_context.dynamo_guards) if context else ():
        if guard.inner_create_fn() is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def weight_positions(graph: GraphModule) -> list[int]:
    """Which inputs of an AOTAutograd graph are a module's tensors, and not written by it."""
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    written = _written(metadata)
    values = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    return [
        at
        for at in sorted(set(metadata.static_input_indices))
        if isinstance(values[at], torch.Tensor)
        and not is_symbolic(values[at])
        and at not in written
    ]


def _written(metadata: Any) -> set[int]:
    infos = enumerate(metadata.input_info)
    return {at for at, info in infos if info.mutates_data or info.mutates_metadata}


def frozen_by_inductor(graph: GraphModule) -> dict[Node, torch.Tensor] | None:
    """The weights that Inductor is about to make constants; None if it will not freeze."""
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None or not torch._inductor.config.freezing:
        return None
    # Inductor goes by the caller's grad mode, and AOTAutograd may have changed it since.
    if context.global_context.global_state.get("grad_enabled", (None, True))[1]:
        return None
    inputs = graph.graph.find_nodes(op="placeholder")
    weights = context.params_flat_unwrap_subclasses or []
    written = _written(context.fw_metadata)
    # The bodies of control flow come here too, and their inputs are not the program's.
    if not all(isinstance(node.meta.get("desc"), AOTInput) for node in inputs):
        return None
    return {
        node: weight
        for at, (node, weight) in enumerate(zip(inputs, weights, strict=False))
        if isinstance(weight, torch.Tensor) and at not in written
    }


def mark_frozen(graph: GraphModule) -> None:
    """Keep the values of folded weights out of Inductor's cache, as it does for its own."""
    with enter_freezing():
        for node in graph.graph.find_nodes(op="get_attr"):
            if node.meta.get("folded"):
                maybe_set_is_frozen_param(getattr(graph, node.target))
