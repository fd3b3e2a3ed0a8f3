"""Choose what computes each call of a fused operator, once for each signature."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.compat.dispatch import is_onednn_enabled, matmul_precision
from rewrite.kernels.unsupported import Unavailable, Unsupported, Unwritten
from rewrite.replacements.operators.record import Implementation, Operator, Plan
from rewrite.replacements.selection import records, tuner
from rewrite.replacements.selection.records import (
    LOGS,
    KernelCall,
    KernelError,
    KernelWarning,
    ModeError,
)
from rewrite.weights import packing

MODES = ("auto", "native", "triton", "library")
MAX_PLANS = 4096
"""Beyond this, all are made afresh. A growing cache of keys gives a new signature at each step."""

Settings = tuple[str, int, bool, str, int]


class Chosen(NamedTuple):
    """The plan for one signature, and what to record when it runs."""

    plan: Plan
    record: KernelCall | None = None
    kernel: Implementation[Any] | None = None
    """Set unless the plan is the library's."""
    lasts: bool = True


_plans: dict[Hashable, Chosen] = {}
_last_mode = ["auto"]
_generation = [0]
_disabled: set[tuple[str, str]] = set()


def _drop_plans() -> None:
    _plans.clear()
    _generation[0] += 1  # for those that programs hold


if hasattr(os, "register_at_fork"):  # a plan may count on threads that a child does not have
    os.register_at_fork(after_in_child=_drop_plans)


def forget() -> None:
    """Drop every plan and every packed weight."""
    _drop_plans()
    packing.clear()


def set_disabled(operator: str, backend: str, is_disabled: bool) -> None:
    """Keep an operator off a back end. Without the library, its definition runs."""
    (_disabled.add if is_disabled else _disabled.discard)((operator, backend))
    forget()


def settings() -> Settings:
    """What a plan depends on besides its call."""
    mode = os.environ.get("REWRITE_KERNELS") or "auto"
    if mode != _last_mode[0]:
        forget()  # the weights were packed for other kernels
        _last_mode[0] = mode
    return mode, torch.get_num_threads(), is_onednn_enabled(), matmul_precision(), _generation[0]


def kernel_of(operator: Operator[Any]) -> Callable[..., Any]:
    """The function that computes `operator`, from the arguments that the dispatcher passes."""
    # The dispatcher drops trailing arguments that equal their defaults.
    defaults = tuple(operator.defaults.get(argument) for argument in operator.types)

    def kernel(*given: Any) -> Any:
        args = given + defaults[len(given) :]
        chosen, tensors = chosen_for(operator, args), operator.tensors(args)
        try:
            result = chosen.plan(*tensors)
        except Exception as error:
            chosen = _recover(operator, operator.call(*args), settings()[0], chosen, error)
            result = _kept(_signature(operator, args), chosen).plan(*tensors)
        if LOGS and chosen.record:
            records.note(chosen.record)
        return result

    return kernel


def chosen_for(operator: Operator[Any], args: Sequence[Any]) -> Chosen:
    """For all the arguments of a call, on plain tensors."""
    signature = _signature(operator, args)
    if chosen := _plans.get(signature):
        return chosen
    return _kept(signature, _choose(operator, operator.call(*args), settings()[0]))


def _signature(operator: Operator[Any], args: Sequence[Any]) -> Hashable:
    scalars = tuple(operator.scalars(args))
    return (
        operator.name,
        settings(),
        repr(scalars) if list in map(type, scalars) else scalars,
        *[
            t if t is None else (t.shape, t.stride(), t.dtype, t.device)
            for t in operator.tensors(args)
        ],
    )


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense tensor on a CPU or a GPU, whose memory holds its values."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor.is_nested or tensor.is_quantized
    return (tensor.is_cpu or tensor.is_cuda) and not is_lazy


def _kept(signature: Hashable, chosen: Chosen) -> Chosen:
    if len(_plans) >= MAX_PLANS:
        _plans.clear()
    if chosen.lasts:
        _plans[signature] = chosen
    return chosen


def _choose(operator: Operator[Any], call: Any, mode: str) -> Chosen:
    if mode not in MODES:
        raise ModeError(f"REWRITE_KERNELS is {mode!r}; it must be one of {', '.join(MODES)}")
    operator.check(call)
    if any(tensor is not None and not tensor.numel() for tensor in operator.tensors(call)):
        return Chosen(operator.plan_of(call, operator.reference))
    if in_parts := operator.split(call):
        return Chosen(operator.plan_of(call, in_parts))
    if mode == "library":
        return _library(operator, call, "REWRITE_KERNELS=library")
    device = "cuda" if call[0].is_cuda else call[0].device.type
    reason = f"no kernel on {device}" if mode == "auto" else f"no {mode} kernel"
    for kernel in operator.implementations[:-1]:
        if (operator.name, kernel.backend) in _disabled:
            reason = f"the {kernel.backend} kernel has given a wrong result"
        elif kernel.backend == mode or (mode == "auto" and kernel.device == device):
            try:
                return _with_kernel(operator, kernel, call, is_forced=mode != "auto")
            except Exception as error:
                reason = _excuse(operator, kernel, call, mode, error)
    return _library(operator, call, reason)


def _with_kernel(
    operator: Operator[Any], kernel: Implementation[Any], call: Any, is_forced: bool
) -> Chosen:
    if is_forced:
        choice = tuner.Choice(kernel.supports(call)[0])
    else:
        choice = tuner.TUNER.choose(operator, kernel, call)
    if choice.config is None:
        return _library(operator, call, choice.reason)._replace(lasts=choice.lasts)
    record = KernelCall(operator.name, kernel.backend, str(choice.config))
    return Chosen(kernel.prepare(call, choice.config), record, kernel)


def _library(operator: Operator[Any], call: Any, reason: str) -> Chosen:
    record = KernelCall(operator.name, "library", reason)
    if (operator.name, "library") in _disabled:
        return Chosen(operator.plan_of(call, operator.reference))
    return Chosen(operator.implementations[-1].prepare(call, None), record)


def _recover(
    operator: Operator[Any], call: Any, mode: str, chosen: Chosen, error: Exception
) -> Chosen:
    """The library's plan in place of one that raised, if the fault may be the kernel's own."""
    kernel = chosen.kernel
    if kernel is None or not (isinstance(error, Unsupported) or kernel.builds_at_launch):
        raise error
    return _library(operator, call, _excuse(operator, kernel, call, mode, error))


def _excuse(
    operator: Operator[Any], kernel: Implementation[Any], call: Any, mode: str, error: Exception
) -> str:
    """The reason to record for the library path. Raises if that path is not to be taken."""
    if isinstance(error, Unsupported):
        if mode == "auto" and isinstance(error, Unavailable):
            tuner.TUNER.warn_once("this GPU gets no kernel", str(error))
        if mode == "auto" or isinstance(error, Unwritten):
            return str(error)
        raise KernelError(f"REWRITE_KERNELS={mode} cannot run {operator.name}: {error}") from None
    if mode != "auto" or isinstance(error, torch.OutOfMemoryError | KernelWarning):
        raise error
    return tuner.TUNER.give_up(operator, call[0], kernel.trial(call), error).reason
