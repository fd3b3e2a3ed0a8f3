"""Packed copies of frozen weights, kept for as long as the weight itself lives.

Packed tensors can be neither copied nor saved, so they stay here and never enter a graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

Packed = TypeVar("Packed")


@dataclass(frozen=True)
class _Entry:
    owner: weakref.ref[Tensor]
    stamp: tuple[int, int]
    copies: dict[Hashable, Any] = field(default_factory=dict)


_entries: dict[int, _Entry] = {}


def _copies(weight: Tensor) -> dict[Hashable, Any]:
    # `module.to(...)` swaps the data under the same object; `load_state_dict` writes in place.
    stamp = weight.data_ptr(), 0 if weight.is_inference() else weight._version
    key = id(weight)
    entry = _entries.get(key)
    if entry is None or entry.stamp != stamp:
        forget = _entries.pop  # bound now, since globals may be gone when the weight is
        entry = _entries[key] = _Entry(weakref.ref(weight, lambda _: forget(key, None)), stamp)
    return entry.copies


def packed(weight: Tensor, use: Hashable, pack: Callable[[], Packed]) -> Packed:
    """The copy of `weight` for `use`, made by `pack` the first time.

    The copy must not refer to `weight` or to a view of it, or neither would ever be freed.
    """
    copies = _copies(weight)
    copy = copies.get(use)
    if copy is None:
        copy = copies[use] = pack()
    return copy


def planned(weight: Tensor, signature: object, plan: Callable[..., Packed], *args: Any) -> Packed:
    """`plan(*args)`, made again only if `signature` is not that of the weight's last call.

    A large product leaves the caches cold, and checking the next call's arguments and choosing
    its kernel then takes a tenth as long as a small layer does. A plan, like a copy, must not
    refer to the weight.
    """
    copies = _copies(weight)
    signature = signature, torch._C._get_mkldnn_enabled()
    last = copies.get("plan")
    if last is None or last[0] != signature:
        last = copies["plan"] = signature, plan(*args)
    return last[1]


def outline(tensor: Tensor | None) -> object:
    """A tensor's part in a signature."""
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.is_cpu or tensor.device)


def count() -> int:
    """How many weights have packed copies or a plan now."""
    return len(_entries)
