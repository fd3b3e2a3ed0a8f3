"""PyTorch's own OpenMP threads, and the scratch space that they work in.

A second pool would compete with PyTorch's for the cores, since both spin between calls.
"""

from __future__ import annotations

import ctypes
import inspect
import os
import threading
from functools import cache

import torch
from torch import Tensor

from rewrite.kernels.unsupported import Unsupported

# Waking the other threads takes about as long as this many multiply-adds.
_WORTH_SHARING = 1 << 16


@cache
def runtime() -> tuple[int, int]:
    """The addresses of `GOMP_parallel` and `omp_get_thread_num` in the runtime that torch uses."""
    try:
        # The extension module that defines the base of `Tensor` is linked to the runtime.
        library = ctypes.CDLL(inspect.getfile(Tensor.__bases__[0]))
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        raise Unsupported("this build of PyTorch has no GNU-compatible OpenMP runtime") from None
    parallel, thread = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions)
    return parallel, thread


_shared_in: list[int] = []  # the process that first shared work


def team(work: int) -> int:
    """The threads for this many multiply-adds: one or all, as OpenMP ends those it leaves out."""
    if work < _WORTH_SHARING or torch.get_num_threads() == 1:
        return 1
    if not _shared_in:
        _shared_in.append(os.getpid())
    # A fork leaves OpenMP's threads behind, and the child would wait for them forever.
    return torch.get_num_threads() if _shared_in[0] == os.getpid() else 1


class _Workspace(threading.local):
    """Each Python thread has its own, which grows to the largest that a kernel has needed."""

    held: tuple[int, int, Tensor | None] = (0, 0, None)


_workspace = _Workspace()


def workspace(size: int) -> tuple[int, int, Tensor | None]:
    """The size, address and owner of at least `size` bytes that start on a cache line."""
    held = _workspace.held
    if held[0] < size:
        owner = torch.empty(size, dtype=torch.uint8, device="cpu")
        held = _workspace.held = size, owner.data_ptr(), owner
    return held
