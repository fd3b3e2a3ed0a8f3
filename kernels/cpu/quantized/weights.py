"""The one packed layout of a weight's codes, and the part of a product that reads it.

A word has unsigned codes that are neighbours along the depth. Shifted and masked, it gives four
bytes that are the next four codes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.kernels import codes
from rewrite.kernels.cpu import panels
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.cpu.panels import Layout, Panels
from rewrite.kernels.cpu.product import MAX_DEPTH, Options, Product, Sweep

NARROWED = torch.int16
"""The dtype that marks the packed copy of int8 codes which all fit in 4 bits."""
BYTES = 0x01010101
MAX_GROUPS = 2 * MAX_DEPTH + 1  # in a step


def pack(
    weight: Tensor, bits: int, depth: int, gated: bool, target: Target, narrows: bool = True
) -> Tensor:
    """As panels of words. Signed codes are shifted up by half of their range."""
    each, dtype = codes.unpacked(weight.detach(), bits, depth), torch.int32
    if weight.dtype == torch.int8:
        least, greatest = each.aminmax()
        bits, dtype = (4, NARROWED) if narrows and least >= -8 and greatest <= 7 else (8, dtype)
        each = each.view(torch.uint8) + 2 ** (bits - 1) & 2**bits - 1
    each = F.pad(each.view(torch.uint8), [0, -depth % (32 // bits)])
    in_order = each.unflatten(1, (-1, 8 // bits, 4)).mT.flatten(1)
    return panels.pack(codes.packed(in_order, bits).view(torch.int32), gated, target).view(dtype)


def unpack(packed: Tensor, like: Tensor, bits: int, depth: int, gated: bool) -> Tensor:
    """The weight that was packed, which has the shape and the dtype of `like`."""
    bits = 4 if packed.dtype == NARROWED else bits
    words = panels.unpack(packed.view(torch.int32), len(like), gated).contiguous()
    in_order = codes.unpacked(words.view(torch.uint8), bits, words.shape[1] * 32 // bits)
    each = in_order.unflatten(1, (-1, 4, 8 // bits)).mT.flatten(1)[:, :depth]
    if like.dtype == torch.uint8:
        return codes.packed(each, bits)
    each = each - 2 ** (bits - 1) if like.dtype == torch.int8 else each
    return each.contiguous().view(like.dtype)


class Coded(Product):
    """It also declares the scales and the zeros, whose layout is `tables`."""

    def __init__(self, k: Builder, spec: Options, bits: int, tables: Layout) -> None:
        super().__init__(k, spec, 32 // bits)
        scales, zeros = k.tensors("scales zeros?", rank=2)
        self.bits, (self.group, groups) = bits, k.integers("group groups")
        self._scales = Panels(self.columns, scales, tables, groups)
        self._zeros = Panels(self.columns, zeros, tables, groups) if zeros else None
        self.offset = 2 ** (bits - 1) if self.weight_dtype == torch.int8 else 0
        """What has been added to each code."""

    def select(self, expert: Int) -> None:
        super().select(expert)
        self._scales = self._scales.in_stack(expert, 1)  # a table by columns has one group
        self._zeros = self._zeros and self._zeros.in_stack(expert, 1)

    def words(self, sweep: Sweep) -> Memory:
        flip = self.k.vector(0.0).with_bits(self.offset * BYTES).bits()
        room = MAX_DEPTH * self.dot.per_word // 4
        place = sweep.panel, sweep.front, sweep.size
        return self.weight.part(*place, room, lambda words: words.of_bits(words.bits() ^ flip))

    def tables(self, sweep: Sweep) -> tuple[Memory, Memory | None]:
        """The scales and the zeros, from the sweep's first group."""
        first = sweep.front // self.group
        place = sweep.panel, first, (sweep.front + sweep.size).ceil_div(self.group) - first
        scales = self._scales.part(*place, MAX_GROUPS)
        return scales, self._zeros.part(*place, MAX_GROUPS) if self._zeros else None

    @contextmanager
    def groups(self, front: Int, size: Int) -> Iterator[tuple[Int, Int, Int]]:
        """A loop over the groups of a step: each one's number, start and stop within it."""
        group, first = self.group, front // self.group
        with self.k.loop(first, (front + size).ceil_div(group)) as number:
            start = number * group - front
            yield number - first, start.max(0), (start + group).min(size)
