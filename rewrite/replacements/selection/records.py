"""What ran each fused operator, and why."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal

Path = Literal["segment", "step", "dispatcher"]


class KernelError(RuntimeError):
    """`REWRITE_KERNELS` asked for a kernel that cannot run here."""


class ModeError(KernelError, ValueError):
    """`REWRITE_KERNELS` has no such value."""


class KernelWarning(RuntimeWarning):
    """A kernel failed to build or gave a wrong result, so the library path runs instead."""


@dataclass(frozen=True)
class KernelCall:
    """One call of a fused operator, and what ran it."""

    operator: str
    backend: Literal["native", "triton", "library"]
    detail: str = ""
    """The kernel's configuration, or the reason for the library path."""
    path: Path = field(default="dispatcher", compare=False)
    """What made the call: the native loop over a segment, a program by itself, or PyTorch."""

    def by(self, path: Path) -> KernelCall:
        return replace(self, path=path)


LOGS: dict[int, list[KernelCall]] = {}
_apart: ContextVar[list[KernelCall] | None] = ContextVar("apart", default=None)


def note(call: KernelCall) -> None:
    if (own := _apart.get()) is not None:
        own.append(call)
        return
    for log in list(LOGS.values()):
        log.append(call)


@contextmanager
def set_apart() -> Iterator[list[KernelCall]]:
    """Collect this thread's calls, and keep them out of what a user is recording."""
    own: list[KernelCall] = []
    token = _apart.set(own)
    try:
        with record_kernels():  # calls are noted only while there is a log
            yield own
    finally:
        _apart.reset(token)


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
    LOGS[id(log)] = log
    try:
        yield log
    finally:
        del LOGS[id(log)]
