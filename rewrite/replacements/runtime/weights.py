"""The packed copy of each frozen weight, kept for as long as the weight itself lives.

Packed tensors can be neither copied nor saved, so they stay here and never enter a graph.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor


class _Entry(NamedTuple):
    stamp: tuple[int, int]
    use: Hashable
    copy: Tensor
    owner: weakref.ref[Tensor]


_entries: dict[int, _Entry] = {}
_packing = threading.RLock()


def packed(weight: Tensor, use: Hashable, pack: Callable[[Tensor], Tensor]) -> Tensor | None:
    """`pack(weight)`, made the first time; or None if the weight's one copy is for another use.

    `use` holds all that the copy's layout depends on. The copy must not refer to `weight` or to a
    view of it, or neither would ever be freed.
    """
    # `module.to(...)` swaps the data under the same object; `load_state_dict` writes in place.
    key, stamp = id(weight), (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
    entry = _entries.get(key)
    if entry is None or entry.stamp != stamp:
        with _packing:
            entry = _entries.get(key)
            if entry is None or entry.stamp != stamp:
                forget = _entries.pop  # bound now, since globals may be gone when the weight is
                owner = weakref.ref(weight, lambda _: forget(key, None))
                entry = _entries[key] = _Entry(stamp, use, pack(weight), owner)
    return entry.copy if entry.use == use else None


def clear() -> None:
    _entries.clear()


def count() -> int:
    """How many packed copies there are now."""
    return len(_entries)
