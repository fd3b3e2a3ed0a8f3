"""What a launcher declares for some layouts: its buffers, its launches and its results.

A launcher is a function of a `Planner` and of meta tensors that stand for its operands. It may take
views freely. For anything else it asks the planner, which keeps each tensor as an offset from a
*base*. The bases are the operands, and then the buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from rewrite.kernels import strides

if TYPE_CHECKING:  # importing torch registers the operators, which need this module
    import torch
    from torch import Tensor

Launcher = Callable[..., Any]


class Layout(NamedTuple):
    """A tensor without its elements. It starts `offset` bytes after its base."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor, offset: int = 0) -> Layout:
        return Layout(tensor.shape, tensor.stride(), tensor.dtype, offset)

    def empty(self, device: torch.device | str) -> Tensor:
        import torch

        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def view(self, base: Tensor) -> Tensor:
        start = base.storage_offset() + self.offset // base.itemsize
        view = base.as_strided(self.shape, self.strides, start)
        return view if view.dtype == self.dtype else view.view(self.dtype)


class Place(NamedTuple):
    """A view of one of the bases."""

    base: int
    layout: Layout

    def view(self, bases: Sequence[Any]) -> Tensor:
        return self.layout.view(bases[self.base])


class Schedule(NamedTuple):
    """What one call does: make buffers, launch, and return some of the buffers."""

    buffers: Sequence[Layout]
    launches: Sequence[Any]
    results: Sequence[int]


class Planner:
    """Takes a launcher's declarations. What a launch is depends on the device."""

    def __init__(self, operands: Sequence[Tensor | None]) -> None:
        self.launches: list[Any] = []
        self._bases: list[Any] = list(operands)
        self._storages = [None if x is None else x.untyped_storage() for x in operands]
        self._given = len(operands)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] = ()) -> Tensor:
        """A new buffer. `order` lists its axes as they lie in memory, the outermost first."""
        return self.buffer(
            Layout((*shape,), strides.dense(shape, order or range(len(shape))), dtype)
        )

    def buffer(self, layout: Layout) -> Tensor:
        """The layout must have no gaps."""
        self._bases.append(buffer := layout.empty("meta"))
        self._storages.append(buffer.untyped_storage())
        return buffer

    def place(self, tensor: Tensor) -> Place:
        base = self._storages.index(tensor.untyped_storage())
        return Place(base, Layout.of(tensor, start_of(tensor) - start_of(self._bases[base])))

    def finish(self, result: Any) -> Schedule:
        """`result` is one tensor, or a tuple. Each covers a whole buffer, which takes its shape."""
        results = []
        for tensor in result if isinstance(result, tuple) else [result]:
            results.append(base := self.place(tensor).base)
            self._bases[base] = tensor
        return Schedule(list(map(Layout.of, self._bases[self._given :])), self.launches, results)


def start_of(tensor: Tensor) -> int:
    """In bytes, from the start of its storage."""
    return int(tensor.storage_offset()) * tensor.itemsize


def twins(operands: Sequence[Tensor | None], offsets: Sequence[int] = ()) -> list[Any]:
    """Meta tensors with these layouts, which start this many bytes into their storages.

    Each has a storage of its own, since the next call's operands may not share theirs.
    """
    pairs = zip_longest(operands, offsets, fillvalue=0)
    return [None if x is None else _twin(x, offset) for x, offset in pairs]


def _twin(tensor: Any, offset: Any) -> Tensor:
    if not offset:
        return Layout.of(tensor).empty("meta")
    start = offset // tensor.itemsize
    whole = Layout((start + strides.extent(tensor),), (1,), tensor.dtype).empty("meta")
    return whole.as_strided(tensor.shape, tensor.stride(), start)
