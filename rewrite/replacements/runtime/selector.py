"""Choose what computes each call of a fused operator, once for each signature."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.compat.dispatch import (
    any_requires_grad,
    is_onednn_enabled,
    layout_check,
    matmul_precision,
)
from rewrite.kernels.recording import CURRENT
from rewrite.kernels.unsupported import Unavailable, Unsupported, Unwritten
from rewrite.replacements.operators.record import Implementation, Operator, Plan
from rewrite.replacements.runtime import records, tuner, weights
from rewrite.replacements.runtime.records import (
    LOGS,
    KernelCall,
    KernelError,
    KernelWarning,
    ModeError,
)

MODES = ("auto", "native", "triton", "library")
MOST_PLANS = 4096
"""Beyond this, all are made afresh. A growing cache of keys gives a new signature at each step."""

Settings = tuple[str, int, bool, str, int]


class _Chosen(NamedTuple):
    """The plan for one signature, and what to record when it runs."""

    plan: Plan
    record: KernelCall | None = None
    kernel: Implementation[Any] | None = None
    """Set unless the plan is the library's."""
    lasts: bool = True


_plans: dict[Hashable, _Chosen] = {}
# What sites with the same scalars have last looked up. In a step, every layer has a new signature.
_recent: dict[str, deque[Any]] = {}
_last_mode = ["auto"]
_generation = [0]
_disabled: set[tuple[str, str]] = set()


def _drop_plans() -> None:
    _plans.clear()
    _generation[0] += 1  # for the one that each site holds


if hasattr(os, "register_at_fork"):  # a plan may count on threads that a child does not have
    os.register_at_fork(after_in_child=_drop_plans)


def forget() -> None:
    """Drop every plan and every packed weight."""
    _drop_plans()
    weights.clear()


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
    name, kinds = operator.name, list(operator.types.values())
    # The dispatcher drops trailing arguments that equal their defaults.
    defaults = tuple(operator.defaults.get(argument) for argument in operator.types)
    tensors_of = _picker([at for at, kind in enumerate(kinds) if kind.startswith("Tensor")])
    scalars_of = _picker([at for at, kind in enumerate(kinds) if not kind.startswith("Tensor")])
    has_lists = "int[]" in kinds

    def kernel(*given: Any) -> Any:
        args, now = given + defaults[len(given) :], settings()
        tensors, scalars = tensors_of(args), scalars_of(args)
        signature = (
            name,
            now,
            repr(scalars) if has_lists else scalars,
            *[t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors],
        )
        chosen = _plans.get(signature)
        if chosen is None:
            chosen = _kept(signature, _choose(operator, operator.call(*args), now[0]))
        try:
            result = chosen.plan(*tensors)
        except Exception as error:
            call = operator.call(*args)
            chosen = _kept(signature, _recover(operator, call, now[0], chosen, error))
            result = chosen.plan(*tensors)
        if LOGS and chosen.record:
            records.note(chosen.record)
        return result

    return kernel


def _picker(places: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """As `itemgetter`, but it gives a tuple for one place or none too."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def site(operator: Operator[Any], call: Any) -> Callable[..., Any]:
    """A way around the dispatcher, for calls with the scalars of `call`.

    It takes `settings()` and the tensors. Its caller has made sure that no mode, transform or
    autocast is on. What else needs the dispatcher, such as a gradient or a subclass, gets it.
    """
    overload = getattr(torch.ops.rewrite, operator.name).default
    dispatched = operator.plan_of(call, lambda whole: overload(*whole))
    filled = operator.plan_of(call, lambda whole: whole)
    is_given = [tensor is not None for tensor in operator.tensors(call)]
    label = repr((operator.name, filled(*is_given)))
    recent = _recent.setdefault(label, deque(maxlen=2))
    last: tuple[Settings | None, Callable[..., bool], _Chosen] = None, bool, _Chosen(dispatched)

    def look_up(now: Settings, tensors: tuple[Any, ...], chosen: _Chosen | None = None) -> _Chosen:
        nonlocal last
        given = list(compress(tensors, is_given))
        for known in () if chosen else tuple(recent):
            if known[0] == now and known[1](*given):
                last = known
                return known[2]
        if not all(map(_is_dense, given)):
            return _Chosen(dispatched)
        signature = label, now, *[(t.shape, t.stride(), t.dtype, t.device) for t in given]
        chosen = chosen or _plans.get(signature) or _choose(operator, filled(*tensors), now[0])
        if _kept(signature, chosen).lasts:
            recent.appendleft(last := (now, layout_check(given), chosen))
        return chosen

    def fused(now: Settings, *tensors: Any) -> Any:
        if torch.is_grad_enabled() and any_requires_grad(*tensors):
            return dispatched(*tensors)
        then, fits, chosen = last
        if now != then or not fits(*compress(tensors, is_given)):
            chosen = look_up(now, tensors)
        try:
            result = chosen.plan(*tensors)
        except Exception as error:
            if not _may_be_the_kernel(chosen, error):
                raise
            chosen = look_up(now, tensors, _Chosen(dispatched))
            result = chosen.plan(*tensors)
        if chosen.kernel is None and (listener := CURRENT.listener):
            listener.missed()
        if LOGS and chosen.record:
            records.note(chosen.record)
        return result

    return fused


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense tensor on a CPU, whose memory holds its values."""
    return _is_dense(tensor) and tensor.is_cpu


def _is_dense(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return (tensor.is_cpu or tensor.is_cuda) and not (tensor.is_neg() or tensor.is_nested)


def _kept(signature: Hashable, chosen: _Chosen) -> _Chosen:
    if len(_plans) >= MOST_PLANS:
        _plans.clear()
    if chosen.lasts:
        _plans[signature] = chosen
    return chosen


def _choose(operator: Operator[Any], call: Any, mode: str) -> _Chosen:
    if mode not in MODES:
        raise ModeError(f"REWRITE_KERNELS is {mode!r}; it must be one of {', '.join(MODES)}")
    operator.shape(call)
    if any(tensor is not None and not tensor.numel() for tensor in operator.tensors(call)):
        return _Chosen(operator.plan_of(call, operator.reference))
    if in_parts := operator.split(call):
        return _Chosen(operator.plan_of(call, in_parts))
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
) -> _Chosen:
    if is_forced:
        choice = tuner.Choice(kernel.supports(call)[0])
    else:
        choice = tuner.TUNER.choose(operator, kernel, call)
    if choice.config is None:
        return _library(operator, call, choice.reason)._replace(lasts=choice.lasts)
    if kernel.backend != "native" and (other := _with_whole_weight(operator, call)):
        return other
    record = KernelCall(operator.recorded_as or operator.name, kernel.backend, str(choice.config))
    return _Chosen(kernel.prepare(call, choice.config), record, kernel)


def _library(operator: Operator[Any], call: Any, reason: str) -> _Chosen:
    record = KernelCall(operator.recorded_as or operator.name, "library", reason)
    if other := _with_whole_weight(operator, call):
        return other
    if (operator.name, "library") in _disabled:
        return _Chosen(operator.plan_of(call, operator.reference))
    return _Chosen(operator.implementations[-1].prepare(call, None), record)


def _with_whole_weight(operator: Operator[Any], call: Any) -> _Chosen | None:
    """Only the native kernels know a stand-in. For the others, call again with its weight."""
    if not (getattr(call, "frozen", False) and weights.may_stand_in(call.weight)):
        return None

    def again(call: Any) -> Any:
        weight, lasts = weights.whole(call.weight)
        dense = weight.contiguous()
        call = call._replace(weight=dense, frozen=lasts and dense is weight)
        return getattr(torch.ops.rewrite, operator.name).default(*call)

    return _Chosen(operator.plan_of(call, again))


def _recover(
    operator: Operator[Any], call: Any, mode: str, chosen: _Chosen, error: Exception
) -> _Chosen:
    """The library's plan in place of one that raised, if the fault may be the kernel's own."""
    if chosen.kernel is None or not _may_be_the_kernel(chosen, error):
        raise error
    return _library(operator, call, _excuse(operator, chosen.kernel, call, mode, error))


def _may_be_the_kernel(chosen: _Chosen, error: Exception) -> bool:
    return isinstance(error, Unsupported) or bool(chosen.kernel and chosen.kernel.builds_at_launch)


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
