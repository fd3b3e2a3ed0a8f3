"""Fake tensors, and the state of PyTorch in which calls on them are made."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import _disable_current_modes as without_modes

from rewrite.compat import process
from rewrite.compat.symbols import NeedsGuard

__all__ = ["FakeTensor", "FakeTensorMode", "active_fake_mode", "enable_python_dispatcher"]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# These log a traceback for every call that fails, and here a failure only declines a rule.
_NOISY = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
)


def is_symbolic(held: Any) -> bool:
    if isinstance(held, torch.Tensor):
        return held._has_symbolic_sizes_strides
    return isinstance(held, SYMBOLIC)


def storage_of(tensor: torch.Tensor) -> int | None:
    tensor = torch.func.debug_unwrap(tensor)  # export keeps the wrappers of `vmap`
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else None


def laid_out(mode: FakeTensorMode, layout: tuple[Any, ...]) -> torch.Tensor:
    """A fake tensor of this shape, strides, dtype and device, without a slow dispatch."""
    shape, strides, dtype, device = layout
    unguarded = mode.shape_env.suppress_guards if mode.shape_env else contextlib.nullcontext
    with in_kernel_invocation_manager(mode), unguarded():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return FakeTensor(mode, meta, device)


def is_inside_compile() -> bool:
    return TracingContext.try_get() is not None


def is_inside_inductor() -> bool:
    """Whether the caller is one of Inductor's graph passes."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch._inductor.fx_passes") for name in callers)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Switch off the caller's modes, autocast and gradients, and the logs of failing fake calls."""
    with (
        process.without_logs(_NOISY),
        without_modes(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def for_any_size(mode: FakeTensorMode, call: Callable[[], Any]) -> Any:
    """Switch off what guards on sizes for ends of its own: the cache, and choosing a library."""
    with process.replaced(mode, "cache_enabled", False), enable_python_dispatcher():
        # Every thread sees the libraries' switches, so they are the last resort.
        with contextlib.suppress(NeedsGuard):
            return call()
        with _without_libraries():
            return call()


@contextlib.contextmanager
def _without_libraries() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for library in ("mkldnn", "nnpack", "cudnn"):
            switch = getattr(torch._C, f"_set_{library}_enabled")
            stack.callback(switch, getattr(torch._C, f"_get_{library}_enabled")())
            switch(False)
        yield
