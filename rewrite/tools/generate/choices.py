"""The choices behind one program, and how to change them when it gets stuck."""

from __future__ import annotations

import copy
import itertools
import math
import random
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from rewrite.tools.generate.recipes import SCALARS, Recipe

_T = TypeVar("_T")
_MAX_REPAIRS = 14
_MAX_SIZE = 1 << 16
# One number on each side of 0 and of 1, where conditions draw their lines, and those two.
_TELLING = (-2.0, 3, 0.3, 0, 1)

# The odds of a change. The choice at fault is mostly one of the last few before the dead end.
_CHANGE_ANYWHERE, _MEAN_STEPS_BACK = 0.25, 4
_CHANGE_RANK = 0.08  # it is asked first, and every shape depends on it
_SIZE_FROM_RECIPE = 0.6  # so that the example mostly keeps its theme
_BACK_TO_PLAIN = 0.5
_SIMPLIFIED_SHARES = (0.2, 0.5, 0.8)
_ANY_OPTION = 2520  # a multiple of 1 to 10, so its remainders pick evenly among that many options


@dataclass(eq=False)
class Stuck(Exception):
    """These choices give no program. The fields after `reason` hint at a repair."""

    reason: str
    found: Any = None
    wanted: Any = None
    """The two values that should agree."""
    nearby: Sequence[float] = ()
    """Numbers to try in place of any other."""
    sizes: Sequence[int] = ()
    """Those that an operator's error names. One of them should probably be another."""
    missing_axes: int = 0
    position: tuple[int, ...] = ()

    @property
    def hints(self) -> tuple[Any, ...]:
        return self.found, self.wanted, self.sizes, self.missing_axes

    def __str__(self) -> str:
        return self.reason


class Choices:
    """A choice is kept under a key that names its place, so changing one leaves the others."""

    def __init__(self, recipe: Recipe, density: float) -> None:
        """`density` thins out the recipe's cases and quirks, of which a large rule has too many."""
        self.recipe, self._density = recipe, density
        self.random = random.Random(recipe.seed)
        self.taken: dict[Hashable, Any] = {}
        self.pinned: dict[Hashable, Any] = {}
        self._used: Counter[str] = Counter()
        self.asked: dict[Hashable, str] = {}
        self.values: dict[Hashable, Any] = {}
        self.discrete: dict[Hashable, Sequence[Any]] = {}
        """Arguments with so few values that all can be tried, and those values."""
        self.numbers: dict[Hashable, str] = {}
        """The rule's own variables that are numbers, and their types."""
        self.aim: Any = None
        self.focus = 0
        """The number of the use of a case that was aimed at; 0 is the rule itself."""
        self.inner: set[int] = set()
        """Those of the uses within it."""
        self._cases: set[Hashable] = set()
        self._counts: dict[Hashable, int] = {}

    def case(self, key: Hashable, options: Sequence[_T]) -> _T:
        self._cases.add(key)
        self._thin(key)
        return self._pick("path", key, options)

    def variant(self, key: Hashable, options: Sequence[_T]) -> _T:
        return self._pick("path", key, options)

    def quirk(self, key: Hashable, options: Sequence[_T]) -> _T:
        self._thin(key)
        return self._pick("quirks", key, options)

    def argument(self, key: Hashable, options: Sequence[Any]) -> Any:
        return self._value(key, self.quirk(key, options))

    def rank(self) -> int:
        return self._take("rank", "rank")

    def size(self, key: Hashable) -> int:
        return self._value(key, self._take("sizes", key))

    def scalar(self, key: Hashable) -> float:
        return self._value(key, self._take("scalars", key))

    def shape(self, key: Hashable, sizes: list[int]) -> list[int]:
        """The sizes, unless a repair has put another `torch.Size` in their place."""
        return list(self._value(key, torch.Size(sizes)))

    def recall(self, key: Hashable) -> None:
        """Count an earlier choice as the latest, because what comes next depends on it."""
        if key in self.asked:
            self.asked[key] = self.asked.pop(key)

    def _thin(self, key: Hashable) -> None:
        if key not in self.taken and self.random.random() > self._density:
            self.taken[key] = 0

    def _pick(self, stream: str, key: Hashable, options: Sequence[_T]) -> _T:
        self._counts[key] = len(options)
        return options[self._take(stream, key) % len(options) if len(options) > 1 else 0]

    def _value(self, key: Hashable, drawn: Any) -> Any:
        value = self.values[key] = self.pinned.get(key, drawn)
        return value

    def _take(self, stream: str, key: Hashable) -> Any:
        self.asked[key] = stream
        if key not in self.taken:
            items = [self.recipe.rank] if stream == "rank" else getattr(self.recipe, stream)
            self.taken[key] = items[self._used[stream] % len(items)]
            self._used[stream] += 1
        return self.taken[key]

    def copy(self) -> Choices:
        """The same answers, for another attempt."""
        other = copy.copy(self)
        other.taken, other.pinned = dict(self.taken), dict(self.pinned)
        other.asked, other.values, other.discrete, other.numbers = {}, {}, {}, {}
        other.inner = set()
        return other

    def with_values(self, values: Mapping[Hashable, Any]) -> Choices:
        other = self.copy()
        other.pinned.update(values)
        return other

    def neighbours(self, numbers: Sequence[float]) -> list[Choices]:
        """These choices with one other answer, to a question that the case in focus has asked.

        Each question gets its first other answer before any gets its second. So do those of the
        patterns that the case uses, but later. `numbers` are those in its condition.
        """
        rounds: list[tuple[int, Choices]] = []
        for key, stream in self.asked.items():
            is_inner = _owner(key) in self.inner and key not in self._cases
            if stream == "rank" or not (is_inner or _owner(key) == self.focus):
                continue
            count = self._counts.get(key, 1)
            # The oddest options are the last.
            steps = dict.fromkeys(sign * step % count for step in range(1, 5) for sign in (1, -1))
            others = [(self.taken[key] + step) % count for step in steps if step]
            answers = {"scalars": dict.fromkeys((*numbers, *_TELLING)), "sizes": (1,)}.get(
                stream, others
            )
            for turn, answer in enumerate(a for a in answers if a != self.taken[key]):
                other = self.copy()
                other.pinned.pop(key, None)
                other.taken[key] = answer
                rounds += [(turn + 2 * is_inner, other)] * (not is_inner or turn < 2)
        return [other for _, other in sorted(rounds, key=lambda pair: pair[0])]

    def changed(self) -> Choices:
        """These choices with one or two drawn again, most likely ones made just before the end."""
        other, keys, rng = self.copy(), list(self.asked), self.random
        for _ in range(rng.choice((1, 1, 2)) if keys else 0):
            is_anywhere = rng.random() < _CHANGE_ANYWHERE
            back = (
                rng.randrange(len(keys))
                if is_anywhere
                else int(rng.expovariate(1 / _MEAN_STEPS_BACK))
            )
            key = keys[-1 - back % len(keys)]
            if "rank" in self.asked and rng.random() < _CHANGE_RANK:
                key = "rank"
            other.pinned.pop(key, None)
            other.taken[key] = self._redraw(self.asked[key], self.taken[key])
        return other

    def unusual(self) -> list[Hashable]:
        return [k for k, s in self.asked.items() if s in ("path", "quirks") and self.taken[k]]

    def simplified(self) -> Choices:
        """These choices with some of the cases and quirks put back to the plainest."""
        other, odd = self.copy(), self.unusual()
        share = self.random.choice(_SIMPLIFIED_SHARES)
        for key in odd:
            if len(odd) == 1 or self.random.random() < share:
                other.taken[key] = 0
        return other

    def _redraw(self, stream: str, old: Any) -> Any:
        rng = self.random
        if stream == "sizes":
            return (
                rng.choice(self.recipe.sizes)
                if rng.random() < _SIZE_FROM_RECIPE
                else rng.randint(1, 8)
            )
        if stream == "scalars":
            return rng.choice(SCALARS)
        if stream == "rank":
            return rng.randrange(4)
        return 0 if old and rng.random() < _BACK_TO_PLAIN else rng.randrange(1, _ANY_OPTION)

    def repairs(self, stuck: Stuck) -> Iterator[Choices]:
        """These choices with one value set to what might make `found` equal `wanted`."""
        if stuck.missing_axes and "rank" in self.asked:
            other = self.copy()
            other.taken["rank"] = max(0, self.taken["rank"] + stuck.missing_axes)
            yield other
        for key, value in itertools.islice(self._guesses(stuck), _MAX_REPAIRS):
            yield self.with_values({key: value})

    def _guesses(self, stuck: Stuck) -> Iterator[tuple[Hashable, Any]]:
        found, wanted = stuck.found, stuck.wanted
        recent = list(reversed(self.values.items()))
        for key, old in recent:
            if self.asked.get(key) == "sizes" and old in stuck.sizes:
                yield from ((key, new) for new in stuck.sizes if 0 < new != old)
        if found is None and wanted is None:
            return
        pairs = [(found, wanted), (wanted, found)]
        if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
            items = [(a, b) for a, b in zip(found, wanted, strict=True) if a != b]
            pairs += [*items, *((b, a) for a, b in items)]
        pairs = [(old, new) for old, new in pairs if not isinstance(old, torch.dtype) or new]
        direct = [(key, new) for key, value in recent for old, new in pairs if value == old]
        scaled: list[tuple[Hashable, Any]] = []
        if _is_number(found) and _is_number(wanted) and found and wanted:
            scalars = [(key, value) for key, value in recent if self.asked.get(key) == "scalars"]
            scaled = [(key, value * new / old) for key, value in scalars for old, new in pairs]
        numbers = [(key, value) for key, value in recent if _is_number(value)]
        nearby = [(key, new) for key, _ in numbers for new in stuck.nearby]
        self.random.shuffle(nearby)
        for key, value in direct + scaled + nearby:
            is_size = type(value) is int and 0 <= value <= _MAX_SIZE
            if is_size or self.asked.get(key) != "sizes":
                yield key, value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _owner(key: Any) -> Any:
    """A key starts with the number of the use that asks."""
    return _owner(key[0]) if isinstance(key, tuple) else key
