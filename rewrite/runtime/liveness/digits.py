"""Follow the elements of a mask to those of another tensor, through reshapes and other calls.

The flat index of an element is a number with mixed radices. A *digit* says that one run of it is
also a run of a mask's flat index. So a reshape changes no digit. Sizes may be symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import sympy

Shape = tuple[Any, ...]


class Digit(NamedTuple):
    """`index // stride % size` in a tensor is `index // mask_stride % size` in the mask."""

    stride: Any
    mask_stride: Any
    size: Any


Digits = frozenset[Digit]


def whole(shape: Shape) -> Digits:
    """Those of a mask itself."""
    return frozenset(Digit(step, step, n) for step, n in _axes(shape).values() if n != 1)


def moved(digits: Digits, shape: Shape, other: Shape, axes: Mapping[int, int]) -> Digits:
    """For a tensor of the `other` shape. `axes` takes axes of `shape` to it, counted from the end.

    A digit that does not carry over is dropped, which stands for any of its values.
    """
    return _moved(digits, shape, other, tuple(axes.items()))


@lru_cache(4096)
def _moved(digits: Digits, shape: Shape, other: Shape, axes: Iterable[tuple[int, int]]) -> Digits:
    found, old, new = [], _axes(shape), _axes(other)
    for (step, size), (to, same) in ((old[a], new[b]) for a, b in axes if a in old and b in new):
        for stride, mask_stride, length in digits if size == same else ():
            starts, stops = _in_order(stride, step), _in_order(stride * length, step * size)
            if starts and stops and (part := _quotient(stops[0], starts[1])) not in (None, 1):
                skipped, inner = _quotient(starts[1], stride), _quotient(starts[1], step)
                found.append(Digit(to * inner, mask_stride * skipped, part))
    return frozenset(found)


def _axes(shape: Shape) -> dict[int, tuple[Any, Any]]:
    """The stride and the size of each axis."""
    return {at - len(shape): (math.prod(shape[at + 1 :]), n) for at, n in enumerate(shape)}


def _in_order(a: Any, b: Any) -> Sequence[Any]:
    """The one that divides the other first. Empty if neither does."""
    return (a, b) if _quotient(b, a) else (b, a) if _quotient(a, b) else ()


@lru_cache(4096)
def _quotient(a: Any, b: Any) -> Any:
    """None unless `b` divides `a` for any sizes."""
    if 0 in (a, b):
        return None
    top, bottom = (sympy.sympify(a) / b).as_numer_denom()
    return None if bottom != 1 else int(top) if top.is_Integer else top
