"""The calls that read only some elements of an operand, and which those are in one run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.strides import unexpanded
from rewrite.replacements.operators.attention import Attention
from rewrite.runtime.liveness.digits import Shape
from rewrite.runtime.program import Slot, Step, filled, slots_in

HIDES = -1e9
"""A bias or a fill that is this low, or as low as its dtype goes, leaves a key no weight."""

Values = Mapping[Slot, Any]
Sizes = Callable[[Any], Any]
"""Puts numbers in the place of symbols."""


@dataclass(frozen=True, eq=False)
class Source:
    """It gives a boolean mask of this shape, which is true for the elements that are read."""

    shape: Shape

    def reads(self) -> list[Slot]:
        return slots_in(list(vars(self).values()))

    def mask(self, values: Values, sizes: Sizes) -> Tensor:
        raise NotImplementedError

    @property
    def multiplies(self) -> bool:
        """Whether the other elements are multiplied by zero, so that they must be finite."""
        return True


@dataclass(frozen=True)
class Nonzero(Source):
    """The factor of a product, or the condition of a `where`."""

    operand: Slot
    is_factor: bool
    is_inverted: bool = False

    def mask(self, values: Values, sizes: Sizes) -> Tensor:
        return values[self.operand] == 0 if self.is_inverted else values[self.operand] != 0

    @property
    def multiplies(self) -> bool:
        return self.is_factor


@dataclass(frozen=True, eq=False)
class Taken(Source):
    """A selection from a tensor of the shape `whole`. Its step lacks that first argument."""

    whole: Shape
    step: Step

    def mask(self, values: Values, sizes: Sizes) -> Tensor:
        like = next(x for x in values.values() if isinstance(x, Tensor))
        mask = like.new_zeros(sizes(self.shape), dtype=torch.bool)
        numbers = torch.arange(mask.numel(), device=mask.device).view(mask.shape)
        args, kwargs = filled((self.step.args, self.step.kwargs), values)
        taken = self.step.target(numbers.expand(sizes(self.whole)), *args, **kwargs)
        return mask.view(-1).index_fill_(0, unexpanded(taken).flatten(), True)

    @property
    def multiplies(self) -> bool:
        return False


@dataclass(frozen=True)
class Keys(Source):
    """The masks of attention. A key is read if some query gives it weight."""

    bias: Slot | None
    keep: Slot | None
    fill: float
    lowest: float
    """The least score that the call can have, which is its floor if it has one."""
    hides: float
    is_safe: bool
    causal: tuple[Any, Any] | None
    """With a causal flag, the counts of queries and of keys."""

    @staticmethod
    def of(call: Attention, dtype: torch.dtype, shape: Shape, counts: Any) -> Keys | None:
        """For a call on slots, whose masks broadcast to `shape`. None if they hide no key."""
        options, hides = call.options, max(HIDES, torch.finfo(dtype).min)
        lowest = -math.inf if call.floor is None else call.floor
        if not (lowest <= hides and (call.bias is not None or options.fill <= hides)):
            return None
        is_causal = call.causal or call.causal_bias
        about = options.fill, lowest, hides, options.safe, counts if is_causal else None
        return Keys((*shape[:-2], 1, shape[-1]), call.bias, call.keep, *about)  # type: ignore[arg-type]

    @property
    def max_entry(self) -> float:
        """With larger inputs, a score, which is a sum of their products, might outweigh a mask."""
        is_filled = self.bias is None and self.fill == self.lowest == -math.inf
        return math.inf if is_filled else math.sqrt(-self.hides) / 15

    def mask(self, values: Values, sizes: Sizes) -> Tensor:
        shown = self._above(self.hides, values, self.fill <= self.hides)
        return _any(shown, -2).expand(sizes(self.shape))

    def doubts(self, values: Values, sizes: Sizes, live: Tensor | None) -> list[Tensor]:
        """Each is true if a hidden key may count after all, or a dead row may be NaN.

        A query that sees no key takes the mean of all the values, or is NaN.
        """
        is_infinite = self.lowest == -math.inf
        is_filled = self.fill == -math.inf and (self.keep is not None or bool(self.causal))
        if self.bias is None and is_infinite and is_filled and self.is_safe:
            return []
        seen = self._above(self.hides / 2, values, True)
        blind = ~_any(
            seen.expand(*seen.shape[:-2], *sizes(self.causal)).tril() if self.causal else seen, -1
        )
        may_be_nan: Any = is_filled
        found = [(blind if live is None else blind & live).any()]
        if self.bias is not None:
            least, greatest = unexpanded(values[self.bias]).aminmax()
            found.append(~(greatest < -self.hides / 4))
            may_be_nan = (least == -math.inf) | is_filled
        return found + [blind.any() & may_be_nan] * (is_infinite and not self.is_safe)

    def _above(self, bound: float, values: Values, with_keep: bool) -> Tensor:
        masks = [] if self.bias is None else [unexpanded(values[self.bias]) > bound]
        masks += [unexpanded(values[self.keep])] if self.keep is not None and with_keep else []
        return torch.atleast_2d(masks[0] & masks[1] if masks[1:] else masks[0])


def _any(flags: Tensor, axis: int) -> Tensor:
    """PyTorch's own `any` is several times slower along an axis."""
    return flags.view(torch.uint8).amax(axis, keepdim=True).view(torch.bool)
