"""One copy of each folded constant, however many graphs have folded it.

A constant is known by its contents, so no change to a weight can make an entry stale. An entry
lives as long as a graph holds it, and so does the packed copy that a kernel makes of it.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable

import torch
from torch import Tensor

from rewrite.compat.fakes import storage_of

_SAMPLED = 64

_known: dict[Hashable, weakref.WeakValueDictionary[int, Tensor]] = defaultdict(
    weakref.WeakValueDictionary
)


def shared(weights: Collection[int | None], tensor: Tensor) -> Tensor:
    """An earlier constant that can stand for this one, or else itself.

    `weights` are the storages of the model. A view of one stands only for the very same view,
    since it changes with that weight.
    """
    for key in [key for key, tensors in _known.items() if not tensors]:
        del _known[key]
    is_view = storage_of(tensor) in weights
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    if is_view:
        alike = _known[layout, storage_of(tensor), tensor.storage_offset()]
    else:
        alike = _known[layout, bytes(_bytes(tensor)[:_SAMPLED].tolist())]
    for other in list(alike.values()):
        if is_view or torch.equal(_bytes(other), _bytes(tensor)):
            return other
    alike[id(tensor)] = tensor
    return tensor


def _bytes(tensor: Tensor) -> Tensor:
    """Bytes, so that a NaN equals itself, and a zero differs from its negative."""
    return tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
