"""The packed copy of each frozen weight, kept for as long as the weight itself lives.

Packed tensors can be neither copied nor saved, so they stay here and never enter a graph.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from rewrite.kernels import launch
from rewrite.weights.fingerprints import Fingerprint


class Packing(NamedTuple):
    """How a native kernel wants one of its operands."""

    use: Hashable
    """As for `packed`; or None if no copy may be kept."""
    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor], Tensor] | None = None
    is_required: bool = False
    """Whether the kernel cannot read the operand as it is."""

    def kept(self, weight: Tensor | Constant) -> Tensor | None:
        if isinstance(weight, Constant):
            return weight.packed(self)
        return None if self.use is None else packed(weight, self.use, self.pack)


class _Entry(NamedTuple):
    """A packed copy, with the state of the weight that it was made from."""

    fingerprint: Fingerprint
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
    if entry is None or not entry.fingerprint.is_unchanged(weight):
        with _packing:
            entry = _entries.get(key)
            if entry is None or not entry.fingerprint.is_unchanged(weight):
                forget = _entries.pop  # bound now, since globals may be gone when the weight is
                owner = weakref.ref(weight, lambda _: forget(key, None))
                entry = _entries[key] = _Entry(Fingerprint(weight), use, pack(weight), owner)
    return entry.copy if entry.use == use else None


def clear() -> None:
    _entries.clear()


class Constant:
    """A folded matrix that only products read. Once it is packed, that is its only copy."""

    def __init__(self, tensor: Tensor) -> None:
        self.layout = launch.Layout.of(tensor)
        self._held, self._is_needed = tensor, False
        self._packing: Any = None
        """Set while the packed copy is what is held."""

    def values(self) -> Tensor:
        with _packing:
            return self._packing.unpack(self._held) if self._packing else self._held

    def plain(self) -> Tensor:
        """For a call that goes through PyTorch. From now on the matrix itself is kept too."""
        with _packing:
            if not self._is_needed and self._packing:
                copy, self._held = self._held, self.values()
                packed(self._held, self._packing.use, lambda _: copy)
            self._packing, self._is_needed = None, True
            return self._held

    def packed(self, packing: Packing) -> Tensor | None:
        with _packing:
            if self._is_needed:
                return packing.kept(self._held)
            if self._packing is None:
                self._held, self._packing = packing.pack(self._held), packing
            return self._held if packing.use == self._packing.use else None
