"""One copy of each folded constant, however many graphs have folded it.

A constant is known by its contents, so no change to a weight can make an entry stale. An entry
lives as long as a graph holds it, and so does the packed copy that a kernel makes of it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import Module

from rewrite.compat.fakes import storage_of
from rewrite.ops import schemas
from rewrite.replacements.runtime.weights import stand_in, whole
from rewrite.values import bytes_of

_SAMPLED, _LEAST_SIDE = 64, 64

_known: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def among(weights: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """`shared`, for a model with these weights."""
    return functools.partial(shared, set(map(storage_of, weights)))


def shared(weights: Collection[int | None], tensor: Tensor) -> Tensor:
    """An earlier constant that can stand for this one, or else itself.

    `weights` are the storages of the model. A view of one stands only for the very same view,
    since it changes with that weight.
    """
    if storage_of(tensor) in weights:
        place = _layout(tensor), storage_of(tensor), tensor.storage_offset()
        return _known.setdefault(place, tensor)
    return _equal(tensor, lambda: tensor, "itself")


def lighten(module: Module, nodes: Iterable[Node], weights: Iterable[Tensor]) -> None:
    """Of these attributes, replace with stand-ins those that are only ever packed."""
    storages = set(map(storage_of, weights))
    for node in nodes:
        tensor = getattr(module, name := str(node.target), None)
        if not isinstance(tensor, Tensor) or storage_of(tensor) in storages:
            continue
        is_large = tensor.is_cpu and tensor.dim() == 2 and min(tensor.shape) >= _LEAST_SIDE
        if is_large and all(_only_packs(user, node) for user in node.users):
            setattr(module, name, _equal(tensor, functools.partial(stand_in, tensor), "stand-in"))


def _only_packs(call: Node, weight: Node) -> bool:
    op = torch.ops.rewrite.linear.default
    named = schemas.by_name(op, call.args, call.kwargs) if call.target is op else {}
    uses = [name for name, value in named.items() if value is weight]
    return uses == ["weight"] and named["frozen"]


def _equal(tensor: Tensor, new: Callable[[], Tensor], kind: str) -> Tensor:
    """A known tensor of this kind that stands for the same bytes; or else `new()`."""
    data = bytes_of(tensor)
    alike = kind, _layout(tensor), bytes(data[:: len(data) // _SAMPLED | 1].tolist())
    number = 0
    while (other := _known.get((alike, number))) is not None:
        if torch.equal(bytes_of(whole(other)[0]), data):
            return other
        number += 1
    other = _known[alike, number] = new()
    return other


def _layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
