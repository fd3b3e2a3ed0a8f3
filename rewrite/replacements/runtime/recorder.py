"""Make a tape by watching what a run of fused calls allocates and launches.

A run that has used any other memory, such as a copy or a library kernel's result, gives no tape.
"""

from __future__ import annotations

import operator
import struct
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.compat.dispatch import layout_check
from rewrite.kernels.recording import CURRENT, Entry
from rewrite.replacements.runtime import selector
from rewrite.replacements.runtime.stamps import Stamp
from rewrite.replacements.runtime.tape import Crossing, Gap, Segment, Tape, Value, View

MOST_ARENA_BYTES = 24 << 20
"""Beyond this the kernels dwarf the Python, and the allocator would map new pages at each call."""
_LINE = 64


@dataclass(eq=False)
class _Block:
    """Memory that launches use."""

    start: int
    """Its address in the recorded run."""
    base: int | None = None
    """Which of a play's addresses it is found from."""
    offset: int = 0
    layout: Any = None
    """Shape, strides and dtype, if the run has allocated it."""
    tensor: weakref.ref[Tensor] | None = None
    size: int = 0
    first: int = 0
    last: int = 0


@dataclass(frozen=True)
class _Shown:
    """A tensor that a gap is given, in a block that the run has allocated."""

    block: _Block
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype


class Recorder:
    """A `Listener` for one run. It keeps none of the run's own tensors alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._blocks = tensors, WeakIdKeyDictionary()
        self._aliases: list[tuple[int, int, int]] = []
        self._copies: list[weakref.ref[Tensor]] = []
        self._weights: list[int] = []
        self._allocated: list[_Block] = []
        self._workspace = _Block(0)
        self._places: list[tuple[_Block, int]] = []
        self._launches: list[tuple[Entry, bytes, slice]] = []
        # Each gap with the count of launches before it, its arguments, and its checks.
        self._gaps: list[tuple[int, Gap, list[Any], Any]] = []
        self._from_gaps: list[_Block] = []
        self._is_whole = True
        for at, tensor in enumerate(tensors):
            own = _Block(tensor.data_ptr(), at)
            if (first := self._blocks.setdefault(tensor.untyped_storage(), own)) is not own:
                self._aliases.append((first.base, at, own.start - first.start))

    def allocated(self, tensor: Tensor) -> None:
        now, layout = self._now(), (tensor.shape, tensor.stride(), tensor.dtype)
        block = _Block(tensor.data_ptr(), layout=layout, size=tensor.nbytes, first=now, last=now)
        block.tensor = weakref.ref(tensor)
        self._blocks[tensor.untyped_storage()] = block
        self._allocated.append(block)

    def derived(self, copy: Tensor, weight: Tensor) -> None:
        at = next((at for at, tensor in enumerate(self._tensors) if tensor is weight), None)
        if at is not None and copy.layout is torch.strided:  # a library has layouts of its own
            base = len(self._tensors) + len(self._copies)
            self._blocks[copy.untyped_storage()] = _Block(copy.data_ptr(), base)
            self._copies.append(weakref.ref(copy))
            self._weights.append(at)

    def launched(
        self, entry: Entry, numbers: bytes, workspace: int, tensors: Sequence[Tensor | None]
    ) -> None:
        start = len(self._places)
        self._workspace.size = max(self._workspace.size, workspace)
        for tensor in (None, *tensors):
            block = self._workspace if tensor is None else self._block_of(tensor)
            block.last = self._now()
            self._places.append((block, 0 if tensor is None else tensor.data_ptr() - block.start))
        self._launches.append((entry, numbers, slice(start, len(self._places))))

    def missed(self) -> None:
        self._is_whole = False

    def cross(self, gap: Gap, arguments: Sequence[Any]) -> list[Any]:
        """Run a gap, which is not watched."""
        pairs = zip(gap.sources, arguments, strict=True)
        given = [self._shown(argument) if at is None else Value(at) for at, argument in pairs]
        CURRENT.listener = None
        try:
            results = gap.function(*arguments)
        finally:
            CURRENT.listener = self
        tensors = [at for at in gap.used if selector.is_plain(results[at])]
        numbers = [(at, results[at]) for at in gap.used if type(results[at]) is int]
        self._is_whole &= len(tensors) + len(numbers) == len(gap.used)
        for tensor in (results[at] for at in tensors):
            self._is_whole &= tensor.untyped_storage() not in self._blocks
            self._from_gaps.append(block := _Block(tensor.data_ptr()))
            self._blocks[tensor.untyped_storage()] = block
        checks = tensors, layout_check([results[at] for at in tensors]), numbers
        self._gaps.append((len(self._launches), gap, given, checks))
        return results

    def tape(self, results: Sequence[Any], sources: Sequence[int | None]) -> Tape | None:
        """To be called once, with what the run has returned, and which value each of those is."""
        seen: list[_Block] = []
        pairs = zip(sources, results, strict=True)
        described = [self._described(r, seen) if at is None else Value(at) for at, r in pairs]
        if not (self._is_whole and self._launches):
            return None
        hidden = [self._workspace, *(block for block in self._allocated if block not in seen)]
        arena = -(-_arrange(hidden) // 8) * 8  # so that it can be viewed as any dtype
        if arena > MOST_ARENA_BYTES:
            return None
        given = len(self._tensors) + len(self._copies)
        for at, block in enumerate(seen):
            block.base = given + at
        for block in hidden:
            block.base = given + len(seen)
        for at, block in enumerate(self._from_gaps):
            block.base = given + len(seen) + 1 + at
        shown: dict[str, tuple[int, Any]] = {}
        segments = list(self._segments(seen, shown))
        stamp = Stamp(*map(self._tensors.__getitem__, self._weights))
        weights, layouts = (self._weights, stamp, self._copies), [block.layout for block in seen]
        views = [view for _, view in shown.values()]
        return Tape(self._aliases, *weights, layouts, arena, segments, views, described)

    def _segments(
        self, seen: Sequence[_Block], shown: dict[str, tuple[int, Any]]
    ) -> Iterator[Segment]:
        def place(argument: Any) -> tuple[bool, int]:
            if type(argument) is Value:
                return True, argument.number
            if type(argument) is _Shown:
                argument = _view(argument, seen)
            return False, shown.setdefault(repr(argument), (len(shown), argument))[0]

        done = 0
        for count, gap, given, checks in (*self._gaps, (len(self._launches), None, [], ())):
            launches, done = self._launches[done:count], count
            first, stop = (launches[0][2].start, launches[-1][2].stop) if launches else (0, 0)
            places = self._places[first:stop]
            yield Segment(
                # With fewer than two items, an `itemgetter` would give no tuple.
                operator.itemgetter(*(block.base for block, _ in places), 0, 0),
                [block.offset + offset for block, offset in places],
                struct.Struct(f"{len(places)}Q").pack,
                [
                    (entry, numbers, slice(8 * (at.start - first), 8 * (at.stop - first)))
                    for entry, numbers, at in launches
                ],
                gap and Crossing(gap.function, list(map(place, given)), *checks),
            )

    def _now(self) -> int:
        return len(self._launches) + len(self._gaps)

    def _shown(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            self._is_whole &= not isinstance(argument, list | tuple)
            return argument  # a size, which the arguments' layouts decide
        block = self._block_of(argument)
        block.last = self._now()
        self._is_whole &= block.layout is not None
        offset = argument.data_ptr() - block.start
        return _Shown(block, argument.shape, argument.stride(), offset, argument.dtype)

    def _block_of(self, tensor: Tensor) -> _Block:
        block = self._blocks.get(tensor.untyped_storage())
        self._is_whole &= block is not None
        return block or _Block(0)

    def _described(self, result: Any, seen: list[_Block]) -> Any:
        if isinstance(result, list | tuple):
            return [self._described(item, seen) for item in result]
        if not isinstance(result, Tensor):
            return result  # a size, which the arguments' layouts decide
        block = self._block_of(result)
        self._is_whole &= block.layout is not None
        if block not in seen:
            seen.append(block)
        view = result.shape, result.stride(), int(result.storage_offset())
        # A view of the whole is another tensor, whose shape can be changed by itself.
        is_itself = block.tensor is not None and block.tensor() is result
        return View(seen.index(block), None if is_itself else view)


def _view(tensor: _Shown, seen: Sequence[_Block]) -> View:
    block, size = tensor.block, tensor.dtype.itemsize
    layout = tensor.shape, tensor.strides, (block.offset + tensor.offset) // size
    return View(seen.index(block), layout) if block in seen else View(-1, layout, tensor.dtype)


def _arrange(blocks: Sequence[_Block]) -> int:
    """Give each block the lowest offset that is free while it is in use. Returns the total size."""
    placed: list[_Block] = []
    for block in sorted(blocks, key=lambda block: -block.size):
        for other in sorted(placed, key=lambda other: other.offset):
            meets = other.first <= block.last and block.first <= other.last
            if meets and other.offset < block.offset + block.size:
                block.offset = max(block.offset, -(-(other.offset + other.size) // _LINE) * _LINE)
        placed.append(block)
    return max(block.offset + block.size for block in blocks)
