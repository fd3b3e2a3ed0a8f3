"""The packed copy of each frozen weight, kept for as long as the weight itself lives.

Packed tensors can be neither copied nor saved, so they stay here and never enter a graph.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from rewrite.kernels.recording import CURRENT
from rewrite.replacements.runtime.stamps import Stamp


class _Entry(NamedTuple):
    """A packed copy, with the state of the weight that it was made from."""

    stamp: Stamp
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
    entry = _entries.get(key := id(weight))
    if entry is None or not entry.stamp.holds(weight):
        with _packing:
            entry = _entries.get(key)
            if entry is None or not entry.stamp.holds(weight):
                forget = _entries.pop  # bound now, since globals may be gone when the weight is
                owner = weakref.ref(weight, lambda _: forget(key, None))
                entry = _entries[key] = _Entry(Stamp(weight), use, pack(weight), owner)
    if entry.use != use:
        return None
    if listener := CURRENT.listener:
        listener.derived(entry.copy, weight)
    return entry.copy


def clear() -> None:
    _entries.clear()
