"""The launches of a run of fused calls, played without their Python. `recorder.py` makes a tape.

Each address is kept as an offset from an argument, a packed weight, a result or the arena, which
holds the workspace and all that no caller sees. Calls whose sizes change from play to play, such as
attention to a cache, are *gaps*: they run as Python, between the launches.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.recording import Entry, any_is_freed
from rewrite.replacements.runtime.stamps import Stamp

_CPU = torch.device("cpu")


class Gap(NamedTuple):
    """Calls with no effect. *Values* are the run's arguments, and then the results of its gaps."""

    function: Callable[..., list[Any]]
    sources: Sequence[int | None]
    """For each argument, which value it is; None if the recorded calls compute it."""
    used: Sequence[int]
    """The results that the recorded calls read."""


class Misfit(Exception):
    """A gap has given the recorded calls something other than what it gave before."""


class View(NamedTuple):
    """A tensor in one of a play's blocks of memory, the last of which is the arena."""

    block: int
    layout: tuple[Sequence[int], Sequence[int], int] | None
    dtype: torch.dtype | None = None
    """Given for the arena, which has none of its own."""


class Value(NamedTuple):
    """One of the values, by its number."""

    number: int


class Crossing(NamedTuple):
    """How a play gets through a gap."""

    function: Callable[..., list[Any]]
    arguments: Sequence[tuple[bool, int]]
    """Each is a value if the flag is set, and else one of the tape's `shown`."""
    tensors: Sequence[int]
    """The results whose addresses the launches need."""
    fits: Callable[..., bool]
    numbers: Sequence[tuple[int, Any]]


class Segment(NamedTuple):
    """Launches in a row, and the gap after them."""

    bases: Callable[[list[int]], Sequence[int]]
    offsets: Sequence[int]
    pack: Callable[..., bytes]
    launches: Sequence[tuple[Entry, bytes, slice]]
    crossing: Crossing | None


@dataclass(frozen=True)
class Tape:
    """Recorded launches, which `play` repeats with other addresses."""

    aliases: Sequence[tuple[int, int, int]]
    """Pairs of arguments that shared a storage, and the distance between them."""
    weights: Sequence[int]
    """The arguments that were packed."""
    stamp: Stamp
    copies: Sequence[weakref.ref[Tensor]]
    layouts: Sequence[Any]
    arena: int
    segments: Sequence[Segment]
    shown: Sequence[Any]
    """What the gaps are given of the recorded calls' results. Layers reuse the same few places."""
    results: Sequence[Any]

    def play(self, tensors: Sequence[Tensor], values: list[Any]) -> list[Any] | None:
        """The results for `tensors` with the recorded layouts; None if it does not apply."""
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
        made.append(torch.empty(self.arena, dtype=torch.uint8, device=_CPU))
        found += map(Tensor.data_ptr, (*owned, *made))
        shown = [_built(item, made, values) for item in self.shown]
        for bases, offsets, pack, launches, crossing in self.segments:
            addresses = pack(*map(operator.add, bases(found), offsets))
            for entry, numbers, part in launches:
                entry(numbers, addresses[part])
            if crossing:
                function, arguments, needed, fits, expected = crossing
                results = function(*[(values if own else shown)[at] for own, at in arguments])
                read = [results[at] for at in needed]
                if not fits(*read) or (expected and any(results[at] != n for at, n in expected)):
                    raise Misfit
                found += map(Tensor.data_ptr, read)
                values += results
        return [_built(result, made, values) for result in self.results]


def _built(result: Any, made: Sequence[Tensor], values: Sequence[Any]) -> Any:
    if type(result) is Value:
        return values[result.number]
    if type(result) is View:
        block = made[result.block] if result.dtype is None else made[-1].view(result.dtype)
        return block if result.layout is None else block.as_strided(*result.layout)
    return [_built(item, made, values) for item in result] if type(result) is list else result
