"""The calls in Dynamo's graph that stand for autograd's features, and how to do without them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import exc, utils, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, is_from_local_source
from torch._dynamo.symbolic_convert import InstructionTranslator, tls
from torch._dynamo.variables import base, builder, higher_order_ops, misc
from torch._functorch.autograd_function import autograd_function_apply
from torch._guards import TracingContext
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint, noop_context_fn
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.compat.dispatch import forward_ad_level
from rewrite.compat.tracers import frames

CHECKPOINT = tag_activation_checkpoint
CUSTOM_GRADIENT = "autograd_function_apply"

# For each call of `torch.compile` that has asked, the operators that its graphs do without.
_unwanted = WeakIdKeyDictionary()


def checkpointed(body: GraphModule, *args: Any, **options: Any) -> Any:
    """What `CHECKPOINT` stands for. That itself draws other random numbers in the backward pass."""
    context = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(torch.compiler.disable(body.forward), *args, context_fn=context, **options)


def guard_forward_mode() -> None:
    """Have Dynamo trace again for a call inside `forward_ad.dual_level()`, or outside."""
    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def trace_again_without(operators: set[str]) -> None:
    """Have Dynamo start the frame again, and leave to Python what it has made these operators of.
    This returns if that has been done, or cannot be, as with `fullgraph=True`."""
    if not (frame := getattr(tls, "current_tx", None)):  # Dynamo is not the caller
        return
    if frame.one_graph:  # where only a custom `jvp` would be lost
        operators = {CUSTOM_GRADIENT} if forward_ad_level() >= 0 else set()
    known = _unwanted.setdefault(frame.output.compiler_fn, set())
    if not known >= operators:
        known |= operators
        for name in operators:
            _intercept(name)
        frames.restart()


@functools.cache
def _intercept(operator: str) -> None:
    """Dynamo has no setting for this. Traces that have not asked go on as before."""
    owner, name, instead = _TRACERS[operator]
    method = getattr(owner, name)

    @functools.wraps(method)
    def trace(*args: Any, **kwargs: Any) -> Any:
        frame = InstructionTranslator.current_tx()
        compiler = frame.output.compiler_fn
        has_asked = any(key is compiler and operator in own for key, own in _unwanted.items())
        may_break = torch.is_grad_enabled() and not frame.one_graph
        if has_asked and (may_break or forward_ad_level() >= 0):
            return instead(method, *args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, trace)


def _graph_break(*_: Any, **__: Any) -> Any:
    why = "A traced backward pass can differ from the one that Python runs."
    exc.unimplemented(gb_type="left to autograd", context="", explanation=why, hints=[])


def _one_call(method: Any, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Put the `apply` of a custom gradient itself into the graph, which spares a break. Its
    `forward` then runs on fake tensors, and later before the frame's changes to Python objects."""
    if any(map(_may_be_read, frame.output.side_effects._get_modified_vars())):
        _graph_break()
    forward = variables.LambdaVariable(lambda *given: method(function, frame, [*given], kwargs))
    apply = misc.produce_trampoline_autograd_apply(function.fn_cls)
    try:
        # This fails if `forward` has a side effect.
        higher_order_ops.speculate_subgraph(
            frame,
            forward,
            args,
            {},
            "apply",
            source_target=autograd_function_apply,
            enable_grad=False,
            restore_side_effects=False,
        )
        given = utils.proxy_args_kwargs(args, kwargs)
        return builder.wrap_fx_proxy(
            frame, frame.output.create_proxy("call_function", apply, *given)
        )
    except (exc.Unsupported, exc.TorchRuntimeError):
        return _graph_break()


def _may_be_read(changed: Any) -> bool:
    """By a function that is given only tensors. A cache that the frame was given is not."""
    is_old = isinstance(
        changed.mutation_type, base.AttributeMutationExisting | base.ValueMutationExisting
    )
    is_given = isinstance(changed, variables.UserDefinedObjectVariable) and is_from_local_source(
        changed.source
    )
    return is_old and not is_given


_TRACERS: dict[str, tuple[type, str, Callable[..., Any]]] = {
    CUSTOM_GRADIENT: (variables.AutogradFunctionVariable, "call_apply", _one_call),
    "register_hook": (variables.TensorVariable, "_method_register_hook", _graph_break),
    CHECKPOINT.name(): (
        higher_order_ops.CheckpointHigherOrderVariable,
        "call_function",
        _graph_break,
    ),
}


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
