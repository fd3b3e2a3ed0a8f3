"""The copy-on-write mark, which shows whether anything may have written to a storage.

PyTorch clears it whenever it hands out a pointer to write through, as `data_ptr()` does.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
storage_address = torch._C._data_address  # type: ignore[attr-defined]

address_of: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", None) or (
    lambda tensor: storage_address(tensor) + tensor.storage_offset() * tensor.itemsize
)
"""As `data_ptr()`, for a reader. It leaves the mark alone."""


def mark(tensor: Tensor) -> bool:
    """Copies nothing. Memory that PyTorch has not allocated cannot be marked."""
    try:
        twin = tensor.detach()._lazy_clone()
    except RuntimeError:
        return False
    # A thread that took a pointer while the storage had two owners has moved it to a copy.
    if has_moved := storage_address(twin) != storage_address(tensor):
        weakref.finalize(tensor.untyped_storage(), id, twin)  # others may still read the old memory
    return not has_moved
