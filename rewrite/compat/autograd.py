"""The calls in Dynamo's graph that stand for autograd's features, and how to do without them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, higher_order_ops
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint, noop_context_fn

SETS_GRAD_MODE = torch._C._set_grad_enabled
CHECKPOINT = tag_activation_checkpoint

_BREAKS = "rewrite_breaks_at_autograd"


def checkpointed(body: GraphModule, *args: Any, **options: Any) -> Any:
    """What `CHECKPOINT` stands for. That itself draws other random numbers on the way back."""
    context = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(body.forward, *args, context_fn=context, **options)


def trace_again_with_breaks() -> None:
    """Have Dynamo start the frame again, and leave custom gradients, hooks and checkpoints to
    Python. This returns only if that cannot be, as with `fullgraph=True`."""
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:  # Dynamo is not the caller
        return
    if frame and not (frame.one_graph or hasattr(frame.speculation_log, _BREAKS)):
        _allow_breaks()
        setattr(frame.speculation_log, _BREAKS, True)  # it lasts for one frame's attempts
        raise exc.TensorifyScalarRestartAnalysis  # the only restart that a back end may ask for


@functools.cache
def _allow_breaks() -> None:
    """Dynamo has no setting for this. Any other trace than the one that asks goes as before."""
    for owner, name in (
        (higher_order_ops.AutogradFunctionApplyVariable, "call_function"),
        (higher_order_ops.CheckpointHigherOrderVariable, "call_function"),
        (TensorVariable, "method_register_hook"),
    ):
        setattr(owner, name, _breaking(getattr(owner, name)))


def _breaking(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def trace(*args: Any, **kwargs: Any) -> Any:
        if hasattr(InstructionTranslator.current_tx().speculation_log, _BREAKS):
            why = "A traced backward pass can differ from the one that Python runs."
            exc.unimplemented(gb_type="left to autograd", context="", explanation=why, hints=[])
        return method(*args, **kwargs)

    return trace


@contextlib.contextmanager
def modes_restored_on_error() -> Iterator[None]:
    """Dynamo writes a `with` block as two calls, and an error between them skips the second."""
    devices = torch._C._autocast_supported_devices()
    autocast = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
    records, caches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(records)
        torch.set_autocast_cache_enabled(caches)
        for device, is_on, dtype in autocast:
            torch.set_autocast_enabled(device, is_on)
            torch.set_autocast_dtype(device, dtype)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > depth:
            torch.clear_autocast_cache()
        raise
