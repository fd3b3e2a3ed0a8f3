"""Choose, for each call of a fused operator, between its Triton kernel and the library path."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, TypeVar

Result = TypeVar("Result")

MODES = ("auto", "triton", "library")


class KernelError(RuntimeError):
    """`REWRITE_KERNELS=triton` asked for a kernel that cannot run here."""


class KernelWarning(RuntimeWarning):
    """A kernel failed to build or gave a wrong result, so the library path runs instead."""


@dataclass(frozen=True)
class KernelCall:
    """One call of a fused operator, and what ran it."""

    operator: str
    backend: Literal["triton", "library"]
    detail: str = ""
    """The kernel's configuration, or the reason for the library path."""


_logs: list[list[KernelCall]] = []


@contextmanager
def record_kernels() -> Iterator[list[KernelCall]]:
    """Collect a `KernelCall` for each fused operator that any thread runs inside the block."""
    log: list[KernelCall] = []
    _logs.append(log)
    try:
        yield log
    finally:
        # By identity: nested logs often hold equal calls.
        _logs[:] = [other for other in _logs if other is not log]


def run(name: str, library_fn: Callable[..., Result], *args: Any, **options: Any) -> Result:
    """Run the operator `name` on the device of its first argument, which is not empty."""
    mode = os.environ.get("REWRITE_KERNELS") or "auto"
    config: object = None
    if mode == "auto" and not args[0].is_cuda:
        result, reason = library_fn(*args, **options), "not on a GPU"
    elif mode == "library":
        result, reason = library_fn(*args, **options), "REWRITE_KERNELS=library"
    elif mode == "auto":
        result, config, reason = _run_faster(name, library_fn, args, options)
    elif mode == "triton":
        (result, config), reason = _run_forced(name, args, options), ""
    else:
        raise ValueError(f"REWRITE_KERNELS is {mode!r}; it must be one of {', '.join(MODES)}")
    for log in _logs:
        if config is None:
            log.append(KernelCall(name, "library", reason))
        else:
            log.append(KernelCall(name, "triton", str(config)))
    return result


@cache
def _import_tuning() -> ModuleType | str:
    """The module that needs triton, or the reason why it cannot be had."""
    try:
        return import_module("rewrite.replacements.tuning")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "triton is not installed"
        reason = f"triton failed to load ({type(error).__name__}: {error})"
        warnings.warn(f"rewrite: {reason}", KernelWarning, stacklevel=2)
        return reason


def _run_faster(
    name: str, library_fn: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, object, str]:
    tuning = _import_tuning()
    if isinstance(tuning, str):
        return library_fn(*args, **options), None, tuning
    if tuning.INTERPRETED and args[0].is_cuda:
        return library_fn(*args, **options), None, "TRITON_INTERPRET is set"
    return tuning.TUNER.run(tuning.KERNELS[name], library_fn, args, options)


def _run_forced(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, object]:
    tuning = _import_tuning()
    if isinstance(tuning, str):
        raise KernelError(f"REWRITE_KERNELS=triton cannot run {name}: {tuning}")
    kernel = tuning.KERNELS[name]
    try:
        config = kernel.configs(args, options)[0]
        return kernel.launch(*args, **options, config=config), config
    except tuning.Unsupported as error:
        raise KernelError(f"REWRITE_KERNELS=triton cannot run {name}: {error}") from None
