"""Plan an arena: buffers whose lifetimes do not meet share a region of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Lifetime(NamedTuple):
    """The first and the last launch that use a buffer, and its size when the plan is made."""

    first: int
    last: int
    size: int


def regions(buffers: Sequence[Lifetime]) -> list[int]:
    """The number of each buffer's region. The plan holds for any sizes, and is tight for these."""
    chosen = [0] * len(buffers)
    busy_until: list[int] = []
    sizes: list[int] = []
    for at, (first, last, size) in sorted(enumerate(buffers), key=lambda pair: pair[1]):
        free = [region for region, until in enumerate(busy_until) if until < first]
        # The smallest that is large enough, or else the one that has to grow least.
        region = min(free, key=lambda r: (sizes[r] < size, abs(sizes[r] - size)), default=None)
        if region is None:
            region = len(sizes)
            busy_until.append(last)
            sizes.append(size)
        chosen[at], busy_until[region], sizes[region] = region, last, max(size, sizes[region])
    return chosen
