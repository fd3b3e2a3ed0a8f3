"""Lets a caller see what the native kernels allocate and launch, in order to repeat it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

Entry = Callable[[bytes, bytes], None]
"""Machine code. It takes its numbers, and the 64-bit addresses of its workspace and its tensors."""

_ANY_OFFSET = 1 << 40  # the address of a view of a freed storage is its offset


class Listener(Protocol):
    """Hears of each step while it is `CURRENT.listener` in the thread that runs the kernels."""

    def allocated(self, tensor: Tensor) -> None:
        """A new tensor, which only launches will write."""

    def derived(self, copy: Tensor, weight: Tensor) -> None:
        """`copy` stands for `weight`, until that changes or the copy is freed."""

    def launched(
        self, entry: Entry, numbers: bytes, workspace: int, tensors: Sequence[Tensor | None]
    ) -> None:
        """A kernel has run, with this many bytes of workspace. Its code is never freed."""

    def missed(self) -> None:
        """Something else computes a call, and may write to what the kernels have made."""


class _Current(threading.local):
    listener: Listener | None = None


CURRENT = _Current()


def any_is_freed(tensors: Sequence[Tensor | None], addresses: Sequence[int]) -> bool:
    """Whether one of these tensors has elements but no memory."""
    return min(addresses) < _ANY_OFFSET and any(
        t is not None and t.data_ptr() <= t.storage_offset() * t.itemsize for t in tensors
    )
