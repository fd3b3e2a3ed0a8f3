"""What is drawn for one example, and the themes that examples follow."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int8, torch.uint8, torch.int16)
SCALARS = (0.5, 2.0, 3, 0.25, -2.0, 0.3, 1.5, 1e-3, -0.7, 4)
LAYOUTS = ("contiguous", "contiguous", "transposed", "strided")

Ranges = Mapping[str, tuple[float, float]]

# Each number picks from a list whose first item is the plainest, so zeros make a plain program.
_PATHS = (0, 0, 0, 0, 1, 1, 2, 3, 4, 5)
_FEW_QUIRKS = (*(0,) * 48, *range(1, 13))
_MANY_QUIRKS = (*(0,) * 12, *range(1, 13))


@dataclass(frozen=True)
class Recipe:
    """The generator takes from each tuple in order, and departs from it only where it is stuck."""

    path: tuple[int, ...]  # which case of each pattern, and whether each `maybe` is there
    quirks: tuple[int, ...]  # broadcasting, mixed dtypes, other axes and strides
    rank: int  # of `...` and `*B`
    sizes: tuple[int, ...]
    dtype: torch.dtype
    scalars: tuple[float, ...]
    layouts: tuple[str, ...]
    values: str
    seed: int
    depth: int = 1  # how many times in a row a recursive case is taken, if it is aimed at
    # What the author says about the rule's variables: their ranges, and one example's values.
    ranges: Ranges = field(default_factory=dict, compare=False)
    given: Mapping[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Theme:
    name: str
    share: float
    sizes: tuple[int, ...] = (2, 3, 4, 5, 6)
    spread: str = "any"
    quirks: tuple[int, ...] = _FEW_QUIRKS
    dtypes: tuple[torch.dtype, ...] = (torch.float32, *FLOATS)
    scalars: tuple[float, ...] = SCALARS
    values: tuple[str, ...] = ("ordinary",)
    paths: tuple[int, ...] = _PATHS
    ranks: tuple[int, ...] = (1, 2, 2, 0, 3)
    depth: int = 1

    def recipe(self, choose: Callable[[Sequence[Any], int], Sequence[Any]]) -> Recipe:
        """A recipe from `choose`, which picks a number of items out of some options."""
        return Recipe(
            path=tuple(choose(self.paths, 19)),
            quirks=tuple(choose(self.quirks, 23)),
            rank=choose(self.ranks, 1)[0],
            sizes=self._spread(tuple(choose(self.sizes, 7))),
            dtype=choose(self.dtypes, 1)[0],
            scalars=tuple(choose(self.scalars, 4)),
            layouts=tuple(choose(LAYOUTS, 3)),
            values=choose(self.values, 1)[0],
            seed=choose(range(256), 1)[0],
            depth=self.depth,
        )

    def _spread(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if self.spread == "equal":
            return sizes[:1]
        if self.spread == "any":
            return sizes
        unused = list(range(2, 2 + len(sizes)))
        return tuple(unused.pop(min(size - 2, len(unused) - 1)) for size in sizes)


DISTINCT = Theme("distinct sizes", 0.15, spread="distinct")
EQUAL = Theme("equal sizes", 0.1, spread="equal")
QUIRKY = Theme("broadcasts and mixed dtypes", 0.15, quirks=_MANY_QUIRKS)
# Nothing else is going on, so that no mask and no rounding hides what one case does.
PLAIN = Theme("plain", 0, (3, 2, 4), "distinct", (0,), FLOATS[:1], paths=(0,), ranks=(2, 1, 0))
PLAIN_EQUAL = replace(PLAIN, spread="equal", ranks=(1, 2, 0))
PLAIN_TWICE = replace(PLAIN, depth=2)
THEMES = (
    DISTINCT,
    EQUAL,
    QUIRKY,
    Theme("size 1", 0.15, sizes=(1, 2, 1, 3)),
    Theme("empty tensors", 0.1, sizes=(0, 2, 3, 1, 2)),
    Theme(
        "zeros, ties, small and large values",
        0.15,
        scalars=(*SCALARS[:5], 0, 1, -1, 0.0, 1.0),
        values=("whole", "large", "small", "signed"),
    ),
    Theme("non-finite values", 0.15, scalars=(*SCALARS, -math.inf), values=("non-finite",)),
    Theme("integers", 0.05, dtypes=INTEGERS),
)
