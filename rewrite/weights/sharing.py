"""One copy of each folded constant, however many graphs have folded it.

A constant is known by its contents, so no change to a weight can make an entry stale. An entry
lives as long as a program holds it, and so does the packed copy that a kernel makes of it.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from rewrite.compat.fakes import storage_of
from rewrite.values import bytes_of
from rewrite.weights.packing import Constant

_SAMPLED, _MIN_SIDE = 64, 64

_known: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Sharing:
    """For the constants of a model with these weights."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._storages = set(map(storage_of, weights))

    def __call__(self, tensor: Tensor) -> Tensor:
        """An earlier constant that can stand for this one, or else itself.

        A view of a weight stands only for the very same view, since it changes with that weight.
        """
        if (storage := storage_of(tensor)) in self._storages:
            return _known.setdefault((_layout(tensor), storage, tensor.storage_offset()), tensor)
        return _equal(tensor, Tensor)

    def only_packed(self, matrix: Tensor) -> Tensor | Constant:
        """For a constant that nothing reads but products, which pack it."""
        rows, columns = matrix.shape[-2:]
        is_large = rows >= _MIN_SIDE and columns > 1 and matrix.numel() >= _MIN_SIDE**2
        is_plain = matrix.is_cpu and matrix.is_contiguous()
        is_own = storage_of(matrix) not in self._storages
        return _equal(matrix, Constant) if is_large and is_own and is_plain else matrix


def _equal(tensor: Tensor, kind: type) -> Any:
    """A known object of this kind that has the same bytes, or else a new one."""
    data = bytes_of(tensor)
    alike = kind, _layout(tensor), bytes(data[:: len(data) // _SAMPLED | 1].tolist())
    number = 0
    while (other := _known.get((alike, number))) is not None:
        if torch.equal(bytes_of(other.values() if kind is Constant else other), data):
            return other
        number += 1
    other = _known[alike, number] = Constant(tensor) if kind is Constant else tensor
    return other


def _layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
