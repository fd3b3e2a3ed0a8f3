"""The launches of a run of fused calls, recorded once and played without their Python.

Each address is kept as an offset from an argument, a packed weight, a result or the arena, which
holds the workspace and all that no caller sees. A run that has used any other memory, such as a
copy or a library kernel's result, gives no tape.
"""

from __future__ import annotations

import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.kernels.recording import Entry, any_is_freed
from rewrite.replacements.runtime.stamps import Stamp

MOST_ARENA_BYTES = 24 << 20
"""Beyond this the kernels dwarf the Python, and the allocator would map new pages at each call."""
_LINE, _CPU = 64, torch.device("cpu")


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


class _Result(NamedTuple):
    block: int
    view: tuple[Sequence[int], Sequence[int], int] | None


@dataclass(frozen=True)
class Tape:
    """Recorded launches, which `play` repeats with other addresses. A `Recorder` makes one."""

    aliases: Sequence[tuple[int, int, int]]
    """Pairs of arguments that shared a storage, and the distance between them."""
    weights: Sequence[int]
    """The arguments that were packed."""
    stamp: Stamp
    copies: Sequence[weakref.ref[Tensor]]
    layouts: Sequence[Any]
    arena: int
    bases: Callable[[list[int]], Sequence[int]]
    offsets: Sequence[int]
    pack: Callable[..., bytes]
    launches: Sequence[tuple[Entry, bytes, slice]]
    results: Sequence[Any]

    def play(self, tensors: Sequence[Tensor]) -> list[Any] | None:
        """The results for arguments with the recorded layouts; None if it does not apply."""
        found = list(map(Tensor.data_ptr, tensors))
        if any_is_freed(tensors, found):
            return None
        if any(found[second] - found[first] != gap for first, second, gap in self.aliases):
            return None
        owned: list[Any] = list(map(operator.call, self.copies))
        if any(copy is None for copy in owned):
            return None
        if not self.stamp.holds(*map(tensors.__getitem__, self.weights)):
            return None
        made = [
            torch.empty_strided(shape, steps, dtype=dtype, device=_CPU)
            for shape, steps, dtype in self.layouts
        ]
        owned += [*made, torch.empty(self.arena, dtype=torch.uint8, device=_CPU)]
        found += map(Tensor.data_ptr, owned)
        addresses = self.pack(*map(operator.add, self.bases(found), self.offsets))
        for entry, numbers, part in self.launches:
            entry(numbers, addresses[part])
        return [_built(result, made) for result in self.results]


def _built(result: Any, made: Sequence[Tensor]) -> Any:
    if type(result) is _Result:
        block = made[result.block]
        return block if result.view is None else block.as_strided(*result.view)
    return [_built(item, made) for item in result] if type(result) is list else result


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
        self._is_whole = True
        for at, tensor in enumerate(tensors):
            own = _Block(tensor.data_ptr(), at)
            if (first := self._blocks.setdefault(tensor.untyped_storage(), own)) is not own:
                self._aliases.append((first.base, at, own.start - first.start))

    def allocated(self, tensor: Tensor) -> None:
        now, layout = len(self._launches), (tensor.shape, tensor.stride(), tensor.dtype)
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
            block.last = len(self._launches)
            self._places.append((block, 0 if tensor is None else tensor.data_ptr() - block.start))
        self._launches.append((entry, numbers, slice(8 * start, 8 * len(self._places))))

    def missed(self) -> None:
        self._is_whole = False

    def tape(self, results: Sequence[Any]) -> Tape | None:
        """To be called once, with what the run has returned."""
        seen: list[_Block] = []
        described = [self._described(result, seen) for result in results]
        if not (self._is_whole and self._launches):
            return None
        hidden = [self._workspace, *(block for block in self._allocated if block not in seen)]
        arena = _arrange(hidden)
        if arena > MOST_ARENA_BYTES:
            return None
        given = len(self._tensors) + len(self._copies)
        for at, block in enumerate(seen):
            block.base = given + at
        for block in hidden:
            block.base = given + len(seen)
        return Tape(
            self._aliases,
            self._weights,
            Stamp(*map(self._tensors.__getitem__, self._weights)),
            self._copies,
            [block.layout for block in seen],
            arena,
            operator.itemgetter(*(block.base for block, _ in self._places)),
            [block.offset + offset for block, offset in self._places],
            struct.Struct(f"{len(self._places)}Q").pack,
            self._launches,
            described,
        )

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
        return _Result(seen.index(block), None if is_itself else view)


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
