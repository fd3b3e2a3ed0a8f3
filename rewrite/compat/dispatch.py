"""The dispatcher, and the switches that decide where a call goes.

Every call of a fused operator reads some of these, so they are aliases and not Python functions.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import _StopRecomputationError

__all__ = ["TorchDispatchMode"]

ENDS_RECOMPUTATION = _StopRecomputationError
"""A checkpoint raises this inside a call, once it has all that the backward pass needs."""

Function = TypeVar("Function", bound=Callable[..., Any])

empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
"""`torch.empty_strided(shape, strides, dtype)`, around the dispatcher."""
any_requires_grad = torch._C._any_requires_grad
set_grad_enabled = torch._C._set_grad_enabled
is_transformed = torch._C._are_functorch_transforms_active
is_onednn_enabled = torch._C._get_mkldnn_enabled
matmul_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_view, version_of = torch.Tensor._is_view, operator.attrgetter("_version")
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
forward_ad_level = functools.partial(getattr, forward_ad, "_current_level")
"""Below zero unless forward-mode gradients are on."""

AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU)
for _key in AUTOCAST_KEYS.values():
    _AUTOCAST = _AUTOCAST.add(getattr(DispatchKey, _key))
without_autocast = functools.partial(torch._C._ExcludeDispatchKeyGuard, _AUTOCAST)

# What a call carries when nothing (a mode, a subclass, a lazy negation) waits below autograd.
ORDINARY = frozenset(
    keys.raw_repr()
    for plain in (
        DispatchKeySet(DispatchKey.CPU).add(DispatchKey.AutogradCPU),
        DispatchKeySet(DispatchKey.CUDA).add(DispatchKey.AutogradCUDA),
    )
    for keys in (plain, plain.add(DispatchKey.ADInplaceOrView))
)
# The dispatch keys that are on when no mode, transform or tracer is; in inference mode or not.
_SELECT = DispatchKeySet(DispatchKey.BackendSelect)
_QUIET = (_SELECT.raw_repr(), _SELECT.add(DispatchKey.ADInplaceOrView).raw_repr())


def is_intercepted() -> bool:
    """Whether a mode, a transform, autocast, the profiler or a global hook would see a call."""
    return bool(
        torch._C._dispatch_tls_local_include_set().raw_repr() not in _QUIET
        or torch._C._len_torch_function_stack()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or torch._C._autograd._profiler_enabled()
        or _has_any_global_hook()
    )


def has_subclass_code(values: Sequence[Any]) -> bool:
    """As `has_torch_function`, which is also true of any value while a mode is on."""
    plain = torch._C._disabled_torch_function_impl
    kinds = set(map(type, values)) - {torch.Tensor}
    return any(getattr(kind, "__torch_function__", plain) is not plain for kind in kinds)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def redispatch_below_autograd(overload: Any, keys: DispatchKeySet, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *args)


def with_autograd() -> contextlib.AbstractContextManager[Any]:
    """Inside a kernel, which the dispatcher has called with autograd switched off."""
    excluded = torch._C._dispatch_tls_local_exclude_set() & _AUTOCAST
    included = torch._C._dispatch_tls_local_include_set()
    return torch._C._ForceDispatchKeyGuard(included, excluded)


def never_compiled(function: Function) -> Function:
    """For a `backward`, which Dynamo would trace if a compiled function starts the backward pass.
    Unlike `torch.compiler.disable`, this does not import Dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def layout_check(
    tensors: Sequence[torch.Tensor], varies: Sequence[bool] = ()
) -> Callable[..., bool]:
    """A quick test of types, dtypes, devices, ranks, and of sizes and strides unless one `varies`.

    It fails for one tensor twice.
    """
    sizes: Any
    strides: Any
    pairs = list(itertools.zip_longest(tensors, varies))
    sizes, strides = (
        [[None] * tensor.dim() if is_free else list(of(tensor)) for tensor, is_free in pairs]
        for of in (torch.Tensor.size, torch.Tensor.stride)
    )
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
