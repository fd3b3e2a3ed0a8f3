"""Where the engine compares sizes. An answer is True, False, or None for unknown.

Nothing here asks PyTorch's shape environment to decide: it would add a guard, and it assumes
that a dynamic size is at least 2. Dynamo guards that, but an exported program also accepts 1.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import sympy
import torch

from rewrite.compat.symbols import (
    ValueRanges,
    bound_sympy,
    functions,
    guard_exact_quotients,
    refusing_guards,
)

Size = int | torch.SymInt
Truth = bool | None
_SYMBOLIC = torch.SymInt, torch.SymFloat, sympy.Expr
Ranges = Mapping[sympy.Symbol, Any] | Literal["guarded"] | None
"""Those that a program states for its sizes, or the tracer's own, if Dynamo guards them."""


def expression(size: Any) -> sympy.Expr:
    return (
        size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat) else sympy.sympify(size)
    )


def simplest(size: Any) -> Any:
    """A plain int, if the size is one."""
    if isinstance(size, torch.SymInt) and size.node.expr.is_Integer:
        return int(size.node.expr)
    return size


def sizes_of(tensor: torch.Tensor) -> list[Any]:
    return [expression(size) if type(size) is torch.SymInt else size for size in tensor.shape]


def strides_of(tensor: torch.Tensor) -> list[Any]:
    """As formulas. PyTorch puts in `max(1, size)`, which matters only for an empty tensor."""
    strides = tensor.stride()
    return [_without_max(expression(x)) if type(x) is torch.SymInt else x for x in strides]


@functools.lru_cache(maxsize=4096)
def _without_max(stride: sympy.Expr) -> sympy.Expr:
    def is_floor(part: sympy.Expr) -> bool:
        return isinstance(part, functions.Max | sympy.Max) and part.args[:-1] == (1,)

    return stride.replace(is_floor, lambda part: part.args[-1])


def every(truths: Iterable[Truth]) -> Truth:
    result: Truth = True
    for truth in truths:
        if truth is None:
            result = None
        elif not truth:
            return False
    return result


def some(truths: Iterable[Truth]) -> Truth:
    return negated(every(map(negated, truths)))


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


class Sizes:
    """What is known about the sizes of one graph."""

    def __init__(self, shape_env: Any = None, ranges: Ranges = None) -> None:
        self._shape_env, self._is_guarded = shape_env, ranges == "guarded"
        self._stated = ranges if isinstance(ranges, Mapping) else {}
        self._bounds = functools.cache(self._find_bounds)
        if shape_env and self._is_guarded:
            guard_exact_quotients(shape_env)

    def equal(self, a: Any, b: Any) -> Truth:
        if not isinstance(a, _SYMBOLIC) and not isinstance(b, _SYMBOLIC):
            return a == b
        if expression(a) == expression(b):
            return True
        low, high = self._bounds(expression(a) - expression(b))
        return True if low == high == 0 else False if low > 0 or high < 0 else None

    def less(self, a: Any, b: Any) -> Truth:
        if not isinstance(a, _SYMBOLIC) and not isinstance(b, _SYMBOLIC):
            return a < b
        low, high = self._bounds(expression(a) - expression(b))
        return True if high < 0 else False if low >= 0 else None

    def at_most(self, a: Any, b: Any) -> Truth:
        if not isinstance(a, _SYMBOLIC) and not isinstance(b, _SYMBOLIC):
            return a <= b
        return negated(self.less(b, a))

    def same_shape(self, a: Sequence[Size], b: Sequence[Size]) -> Truth:
        return len(a) == len(b) and every(map(self.equal, a, b))

    def broadcasts(self, shape: Sequence[Size], to: Sequence[Size]) -> Truth:
        pairs = zip(reversed(shape), reversed(to), strict=False)
        return len(shape) <= len(to) and every(
            some(self.equal(a, other) for other in (b, 1)) for a, b in pairs
        )

    def broadcast(self, a: Sequence[Size], b: Sequence[Size]) -> list[Size]:
        """The shape that two broadcast to. Raises `ValueError` unless that is certain."""
        shape: list[Size] = []
        for x, y in itertools.zip_longest(reversed(a), reversed(b), fillvalue=1):
            if not (self.equal(x, y) or self.equal(x, 1) or self.equal(y, 1)):
                raise ValueError(f"the sizes {x} and {y} may not broadcast")
            shape.insert(0, y if self.equal(x, 1) else x)
        return shape

    def same_strides(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        """Whether tensors of one shape provably agree on every stride that matters."""
        if any(self.equal(size, 0) for size in a.shape):
            return True
        axes = zip(a.shape, strides_of(a), strides_of(b), strict=True)
        differing = [size for size, x, y in axes if not self.equal(x, y)]
        if not all(self.equal(size, 1) for size in differing):
            return False
        return not differing or self._is_channels_last(a) == self._is_channels_last(b)

    def _is_channels_last(self, tensor: torch.Tensor) -> bool:
        """Whether operators answer in channels-last. PyTorch also asks the axes of size 1."""
        shape, strides = sizes_of(tensor), strides_of(tensor)
        if len(shape) not in (4, 5) or self.equal(strides[1], 0):
            return False
        least: Any = 0
        for axis in (1, *range(len(shape) - 1, 1, -1)):
            if not self.at_most(least, strides[axis]):
                return False
            least = strides[axis] * shape[axis]
        return bool(self.at_most(least, strides[0])) and not self.equal(least, strides[1])

    def fills_storage(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is provably as large as its storage, so that nothing lies around it."""
        own = tensor.numel() * tensor.element_size()
        return bool(self.equal(own, tensor.untyped_storage().nbytes()))

    def dense_order(self, tensor: torch.Tensor) -> list[int] | None:
        """The permutation that makes a tensor contiguous, if there provably is one."""
        shape, strides = sizes_of(tensor), strides_of(tensor)
        if any(self.equal(size, 0) for size in shape):
            return list(range(len(shape)))
        order: list[int] = []
        left, step = list(range(len(shape))), 1
        while left:
            # An axis of size 1 fits anywhere, so it keeps its place.
            fits = [a for a in left if self.equal(strides[a], step) and not self.equal(shape[a], 1)]
            axis = left[-1] if self.equal(shape[left[-1]], 1) else fits[-1] if fits else None
            if axis is None:
                return None
            left.remove(axis)
            order.insert(0, axis)
            step = step * shape[axis]
        return [0, *range(2, len(shape)), 1] if self._is_channels_last(tensor) else order

    def order_with_gaps(self, tensor: torch.Tensor) -> list[int] | None:
        """The axes from the outermost, if they provably have an order and no stride is 0."""
        shape, strides = sizes_of(tensor), strides_of(tensor)
        axes = [axis for axis, size in enumerate(shape) if not self.equal(size, 1)]
        places = {a: sum(bool(self.less(strides[a], strides[b])) for b in axes) for a in axes}
        if len(set(places.values())) < len(axes) or any(self.equal(strides[a], 0) for a in axes):
            return None
        ordered = iter(sorted(axes, key=places.__getitem__))
        return [next(ordered) if axis in axes else axis for axis in range(len(shape))]

    def has_own_places(self, tensor: torch.Tensor) -> bool:
        """Whether provably no two elements lie in the same place."""
        if self.dense_order(tensor) is not None:
            return True
        order, reach = self.order_with_gaps(tensor), 0
        for axis in reversed(order or ()):
            size, stride = sizes_of(tensor)[axis], strides_of(tensor)[axis]
            if not (self.equal(size, 1) or self.less(reach, stride)):
                return False
            reach = reach + (size - 1) * stride
        return order is not None

    def _find_bounds(self, value: sympy.Expr) -> tuple[Any, Any]:
        if value.is_number:
            return value, value
        # PyTorch's symbols claim to be positive, which would settle `K > 0` by itself.
        plain = {s: sympy.Symbol(s.name, integer=True) for s in value.free_symbols}
        ranges = {plain[s]: self._range(s) for s in value.free_symbols}
        value = value.xreplace(plain)
        low, high = -sympy.oo, sympy.oo
        # Interval arithmetic is tighter on one form or another.
        for form in (sympy.expand, sympy.factor):
            with contextlib.suppress(Exception):
                found = bound_sympy(form(value), ranges)
                low, high = max(low, found.lower), min(high, found.upper)
        return low, high

    def _range(self, symbol: sympy.Symbol) -> ValueRanges[Any]:
        stated = self._stated.get(symbol)
        known = stated or getattr(self._shape_env, "var_to_range", {}).get(symbol)
        if known is None:
            return ValueRanges.unknown_int()
        if known.lower == 2 and not self._is_guarded:  # it is only the tracer's assumption
            return ValueRanges(1 if stated else 0, known.upper)
        return known

    def no_new_guards(self) -> contextlib.AbstractContextManager[None]:
        """Inside, whatever would add a guard or a run-time check raises `NeedsGuard` instead."""
        return refusing_guards(self._shape_env) if self._shape_env else contextlib.nullcontext()
