"""PyTorch's own OpenMP threads, and the scratch space that they work in.

A second pool would compete with PyTorch's for the cores, since both spin between calls.
"""

from __future__ import annotations

import ctypes
import inspect
import os
import threading
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit import operands
from rewrite.kernels.launch import Layout
from rewrite.kernels.unsupported import Unsupported

MAX_KEPT_BYTES = 64 << 20
# Waking the other threads takes about as long as this many multiply-adds.
_WORTH_SHARING = 1 << 16
_PAUSE_SOFT = 1  # OpenMP keeps its settings


@cache
def _library() -> ctypes.CDLL:
    # The extension module that defines the base of `Tensor` is linked to the runtime.
    return ctypes.CDLL(inspect.getfile(Tensor.__bases__[0]))


@cache
def runtime() -> tuple[int, int]:
    """The addresses of `GOMP_parallel` and `omp_get_thread_num` in the runtime that torch uses."""
    try:
        functions = _library().GOMP_parallel, _library().omp_get_thread_num
    except (OSError, AttributeError):
        raise Unsupported("this build of PyTorch has no GNU-compatible OpenMP runtime") from None
    parallel, thread = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions)
    return parallel, thread


def release() -> None:
    """End the calling thread's idle workers, which OpenMP starts again when it needs them.

    A fork leaves them behind, and the child would wait for them forever.
    """
    if torch.get_num_threads() == 1:  # as in a child whose workers are gone, and cannot be ended
        return
    with suppress(OSError, AttributeError):
        _library().omp_pause_resource_all(_PAUSE_SOFT)


_shared_in: list[int] = []  # the process that first shared work


def team(work: int) -> int:
    """The threads for this many multiply-adds: one or all, as OpenMP ends those it leaves out."""
    if work < _WORTH_SHARING or torch.get_num_threads() == 1:
        return 1
    if not _shared_in:
        _shared_in.append(os.getpid())
    # A fork from C code does not call `release`.
    return torch.get_num_threads() if _shared_in[0] == os.getpid() else 1


class Workspace(NamedTuple):
    """Memory that starts on a cache line. It must be held while it is in use."""

    size: int
    address: int
    owner: Tensor | None


class _Kept(threading.local):
    workspace = Workspace(0, 0, None)


_kept = _Kept()


def workspace(size: int) -> Workspace:
    """At least `size` bytes. Each Python thread keeps its largest, up to `MAX_KEPT_BYTES`."""
    if (held := _kept.workspace).size < size:
        size += size // 8  # so that a growing cache does not ask again at each step
        owner = operands.allocate(Layout((size,), (1,), torch.uint8))
        held = Workspace(size, owner.data_ptr(), owner)
        if size <= MAX_KEPT_BYTES:
            _kept.workspace = held
    return held
