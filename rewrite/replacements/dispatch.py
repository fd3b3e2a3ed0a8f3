"""Choose, for each call of a fused operator, between its Triton kernel and the library path."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, TypeVar, cast

Result = TypeVar("Result")

MODES = ("auto", "triton", "library")


class KernelError(RuntimeError):
    """`REWRITE_KERNELS=triton` asked for a kernel that cannot run here."""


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
    if mode not in MODES:
        raise ValueError(f"REWRITE_KERNELS is {mode!r}; it must be one of {', '.join(MODES)}")
    if mode == "triton":
        launcher = getattr(import_module(f"rewrite.kernels.{name}"), name)
        result = launcher(*args, **options)
        for log in _logs:
            log.append(KernelCall(name, "triton"))
        return cast(Result, result)
    for log in _logs:
        log.append(KernelCall(name, "library"))
    return library_fn(*args, **options)
