"""Packed copies of frozen weights, kept for as long as the weight itself lives.

Packed tensors can be neither copied nor saved, so they stay here and never enter a graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

Packed = TypeVar("Packed")


@dataclass(frozen=True)
class _Entry:
    owner: weakref.ref[Tensor]
    stamp: tuple[int, int]
    copies: dict[Hashable, Any] = field(default_factory=dict)


_entries: dict[int, _Entry] = {}


def packed(weight: Tensor, use: Hashable, pack: Callable[[], Packed]) -> Packed:
    """The copy of `weight` for `use`, made by `pack` the first time.

    The copy must not refer to `weight` or to a view of it, or neither would ever be freed.
    """
    # `module.to(...)` swaps the data under the same object; `load_state_dict` writes in place.
    stamp = weight.data_ptr(), 0 if weight.is_inference() else weight._version
    key = id(weight)
    entry = _entries.get(key)
    if entry is None or entry.stamp != stamp:
        forget = _entries.pop  # bound now, since globals may be gone when the weight is
        entry = _entries[key] = _Entry(weakref.ref(weight, lambda _: forget(key, None)), stamp)
    copy = entry.copies.get(use)
    if copy is None:
        copy = entry.copies[use] = pack()
    return copy


def count() -> int:
    """How many weights have packed copies now."""
    return len(_entries)
