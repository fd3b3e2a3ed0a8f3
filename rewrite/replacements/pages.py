"""Large results on huge pages.

The C library maps a large block afresh each time, and faulting it in 4 kB at a time can take a
sixth as long as the product that fills it. NumPy gives Linux the same advice for its arrays.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Sequence
from functools import cache

from torch import Tensor

# Below this many bytes, glibc hands out memory that is already mapped.
LARGE = 32 << 20


@cache
def _advise() -> Callable[[int, int], int] | None:
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is None:
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return lambda address, size: madvise(address, size, advice)


def helps(like: Tensor, elements: int) -> bool:
    """Whether a result of this size is better written into `empty`."""
    return elements * like.itemsize >= LARGE and like.is_cpu and _advise() is not None


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`like.new_empty(shape)`. The system is free to ignore the advice."""
    out = like.new_empty(shape)
    if helps(out, out.numel()) and (advise := _advise()):
        skip = -out.data_ptr() % mmap.PAGESIZE
        advise(out.data_ptr() + skip, (out.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE)
    return out
