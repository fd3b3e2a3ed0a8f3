"""Inductor's passes, lowerings and freezing. Importing this module takes seconds."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import AOTInput
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.freezing_utils import enter_freezing, maybe_set_is_frozen_param
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from rewrite.compat.tracers.dynamo import written_positions

__all__ = ["CustomGraphPass", "V", "config", "lowerings", "select_decomp_table"]


def set_in_every_thread(name: str, value: Any) -> Callable[[], None]:
    """Change a setting for the whole process. Later versions of PyTorch keep one for each thread.

    The result puts back what each thread had, but keeps what its caller has set in between.
    """
    entry: Any = config._config[name]  # type: ignore[attr-defined]
    before = entry.user_override
    if isinstance(before, ContextVar):
        entry.user_override = ContextVar(name, default=value)
    setattr(config, name, value)

    def undo() -> None:
        latest, entry.user_override = getattr(config, name), before
        setattr(config, name, getattr(config, name) if latest is value else latest)

    return undo


def frozen_by_inductor(graph: GraphModule) -> dict[Node, torch.Tensor] | None:
    """The weights that Inductor is about to make constants; None if it will not freeze."""
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None or not config.freezing:
        return None
    # Inductor goes by the caller's grad mode, and AOTAutograd may have changed it since.
    if context.global_context.global_state.get("grad_enabled", (None, True))[1]:
        return None
    inputs = graph.graph.find_nodes(op="placeholder")
    weights = context.params_flat_unwrap_subclasses or []
    written = written_positions()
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
