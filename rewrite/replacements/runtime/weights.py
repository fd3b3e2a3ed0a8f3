"""The packed copy of each frozen weight, kept for as long as the weight itself lives.

Packed tensors can be neither copied nor saved, so they stay here and never enter a graph.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, cast

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.kernels.recording import CURRENT
from rewrite.replacements.runtime.stamps import Stamp


class _Entry(NamedTuple):
    """A packed copy, with the state of the weight that it was made from."""

    stamp: Stamp
    use: Hashable
    copy: Tensor
    owner: weakref.ref[Tensor]


class _Source(NamedTuple):
    """What a stand-in stands for: a weight, or else the way back from its packed copy."""

    weight: Tensor | None
    unpack: Callable[[], Tensor] | None = None


_entries: dict[int, _Entry] = {}
_sources = WeakIdKeyDictionary()
_packing = threading.RLock()


def stand_in(weight: Tensor) -> Tensor:
    """A tensor of the same shape, and of NaNs, which `linear` takes for this constant matrix.

    So the matrix itself is freed once it is packed.
    """
    light = weight.new_full(weight.shape[1:], math.nan).expand(weight.shape)
    _sources[light] = _Source(weight)
    return light


def may_stand_in(weight: Tensor) -> bool:
    """What a call's signature shows of that."""
    return weight.stride() == (0, 1) and len(weight) > 1


def whole(weight: Tensor) -> tuple[Tensor, bool]:
    """The tensor with a weight's elements, and whether it is the same one each time."""
    known, unpack = _sources.get(weight) or _Source(weight)
    return (unpack(), False) if unpack else (cast(Tensor, known), True)


def packed(
    weight: Tensor,
    use: Hashable,
    pack: Callable[[Tensor], Tensor],
    unpack: Callable[[Tensor], Tensor] | None = None,
) -> Tensor | None:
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
                entry = _entries[key] = _Entry(Stamp(weight), use, pack(whole(weight)[0]), owner)
                if unpack and weight in _sources:
                    _sources[weight] = _Source(None, partial(unpack, entry.copy))
    if entry.use != use:
        return None
    if listener := CURRENT.listener:
        listener.derived(entry.copy, weight)
    return entry.copy


def clear() -> None:
    _entries.clear()
