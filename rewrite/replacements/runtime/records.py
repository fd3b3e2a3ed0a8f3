"""What ran each fused operator, and why."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal


class KernelError(RuntimeError):
    """`REWRITE_KERNELS` asked for a kernel that cannot run here."""


class KernelWarning(RuntimeWarning):
    """A kernel failed to build or gave a wrong result, so the library path runs instead."""


@dataclass(frozen=True)
class KernelCall:
    """One call of a fused operator, and what ran it."""

    operator: str
    backend: Literal["native", "triton", "library"]
    detail: str = ""
    """The kernel's configuration, or the reason for the library path."""


LOGS: list[list[KernelCall]] = []


def note(call: KernelCall) -> None:
    for log in LOGS:
        log.append(call)


@contextmanager
def record_kernels() -> Iterator[list[KernelCall]]:
    """Collect a `KernelCall` for each fused operator that any thread runs inside the block.

    >>> import rewrite, torch
    >>> with rewrite.record_kernels() as calls:
    ...     y = torch.ops.rewrite.rms_norm(torch.ones(4, dtype=torch.float64))
    >>> [(call.operator, call.backend) for call in calls]
    [('rms_norm', 'library')]
    """
    log: list[KernelCall] = []
    LOGS.append(log)
    try:
        yield log
    finally:
        # By identity: nested logs often hold equal calls.
        LOGS[:] = [other for other in LOGS if other is not log]
