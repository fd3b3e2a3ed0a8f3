"""The step that computes the hints `live` of one run. It never waits for an accelerator."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from rewrite.compat.dispatch import any_requires_grad, is_intercepted
from rewrite.replacements.selection import selector
from rewrite.runtime.liveness.digits import Digit, Shape
from rewrite.runtime.liveness.needs import Terms
from rewrite.runtime.liveness.sources import Keys, Sizes
from rewrite.runtime.program import Slot
from rewrite.values import mapped, tensors_in

MIN_WORK_A_THREAD, MIN_WORK_ON_GPU = 1 << 29, 1 << 37
"""Multiply-adds in the steps that could skip. With fewer, finding the rows would cost too much."""
MAX_ENTRY = 2048.0
"""With a larger input, a dead row might overflow."""


@dataclass(frozen=True, eq=False)
class LiveRows:
    """It takes the values of `slots`, and gives a tensor for each of `flags`."""

    __name__ = "live_rows"

    slots: Sequence[Slot]
    symbols: Mapping[Any, tuple[Slot, int]]
    """For each dynamic size, a tensor and an axis that have it."""
    work: Any
    flags: Sequence[tuple[Shape, Terms]]
    entries: Sequence[Slot]
    """The tensors from which the dead rows would be computed. Unless they are finite, none is."""
    attentions: Sequence[tuple[Keys, int | None]]
    """Those that could spoil a dead row or reveal one, each with the number of its own flags."""

    def __call__(self, *given: Any) -> list[Tensor]:
        values, tensors = dict(zip(self.slots, given, strict=True)), tensors_in(given)
        sizes = _sizes(*((n, values[slot].shape[at]) for n, (slot, at) in self.symbols.items()))
        if not self._pays(tensors, sizes):
            return [tensors[0].new_ones((), dtype=torch.bool)] * len(self.flags)
        mask = cache(lambda source: source.mask(values, sizes))
        spread = cache(lambda term, shape: _spread(mask(term[0]), sizes(tuple(term[1])), shape))
        flags = [
            reduce(operator.or_, (spread(term, sizes(shape)) for term in terms))
            for shape, terms in self.flags
        ]
        most = min([MAX_ENTRY, *(keys.max_entry for keys, _ in self.attentions)])
        doubts = [~(_peak(values[slot]) <= most) for slot in self.entries]
        for keys, number in self.attentions:
            doubts += keys.doubts(values, sizes, None if number is None else flags[number])
        if not doubts:
            return flags
        is_unsure = torch.stack([doubt.to(flags[0].device) for doubt in doubts]).any()
        return [own | is_unsure for own in flags]

    def _pays(self, tensors: Sequence[Tensor], sizes: Sizes) -> bool:
        first = tensors[0]
        least = MIN_WORK_A_THREAD * torch.get_num_threads() if first.is_cpu else MIN_WORK_ON_GPU
        if is_intercepted() or sizes(self.work) < least:
            return False
        # The gradient of a mask is made of the very rows that it hides.
        if torch.is_grad_enabled() and any_requires_grad(*tensors):
            return False
        return all(selector.is_plain(x) and x.numel() and x.device == first.device for x in tensors)


@lru_cache(256)
def _sizes(*symbols: tuple[Any, int]) -> Sizes:
    """For symbols that have these values."""

    def number(size: Any) -> int:
        return size if type(size) is int else int(size.xreplace(dict(symbols)))

    return cache(lambda nested: mapped(nested, number))


def _peak(x: Tensor) -> Tensor:
    least, greatest = x.aminmax()
    return torch.maximum(-least, greatest)


def _spread(mask: Tensor, digits: Sequence[Digit], shape: Sequence[int]) -> Tensor:
    """The flags of this shape, each true if any element of the mask with its digits is."""
    digits = [Digit(*digit) for digit in digits if digit[2] > 1]
    in_mask, in_flags = (sorted(digits, key=lambda d: -d[at]) for at in (1, 0))
    runs = _runs(mask.numel(), [(d.mask_stride, d.size) for d in in_mask])
    mask = mask.reshape(runs)
    if any(size > 1 for size in runs[::2]):
        mask = mask.any(list(range(0, len(runs), 2)))
    mask = mask.reshape(runs[1::2]).permute([in_mask.index(digit) for digit in in_flags])
    runs = _runs(torch.Size(shape).numel(), [(d.stride, d.size) for d in in_flags])
    mask = mask.reshape([size if at % 2 else 1 for at, size in enumerate(runs)])
    return mask.expand(runs).contiguous().view(shape)


def _runs(count: int, digits: Sequence[tuple[int, int]]) -> list[int]:
    """A shape for so many elements. Its odd axes are the digits, and its even ones the gaps."""
    runs: list[int] = []
    for stride, size in digits:
        runs += count // (stride * size), size
        count = stride
    return [*runs, count]
