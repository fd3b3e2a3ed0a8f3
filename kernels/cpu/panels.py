"""A matrix `[N, K]` as the register tile reads it: in panels of `width` of its rows, transposed.

A gated panel holds a run of gates, and then the values that those multiply.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.kernels.cpu.jit import dots, operands
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int, Real
from rewrite.kernels.cpu.tile import copy_to_panel

Layout = Literal["packed", "by rows", "by columns"]


def pack(matrix: Tensor, gated: bool, target: Target) -> Tensor:
    """As `[N / width, K, width]`, filled up with zeros."""
    parts = matrix.detach().chunk(1 + gated)
    (features, depth), span = parts[0].shape, target.width // len(parts)
    whole, rest = divmod(features, span)
    panels = operands.on_huge_pages(matrix.new_empty(whole + bool(rest), depth, target.width))
    panels[whole:] = 0
    for part, place in zip(parts, panels.split(span, 2), strict=True):
        place[:whole] = part[: whole * span].unflatten(0, (whole, span)).mT
        place[whole:, :, :rest] = part[whole * span :].T
    return panels


def unpack(panels: Tensor, features: int, gated: bool) -> Tensor:
    """The matrix of this many rows that was packed."""
    parts = panels.chunk(1 + gated, 2)
    return torch.cat([part.mT.flatten(0, 1)[: features // len(parts)] for part in parts])


def pack_weight(weight: Tensor, gated: bool, target: Target) -> Tensor:
    """For a product of floats. Pairs are packed as words, and a last word has each row's peak."""
    if dots.for_dtype(target, weight.dtype) is dots.FLOATS:
        return pack(weight, gated, target)
    weight = weight.detach()
    tail = F.pad(weight.abs().amax(1, keepdim=True), [1 + weight.shape[1] % 2, 0])
    words = torch.cat([weight, tail], 1).view(torch.int32)
    return pack(words, gated, target).view(weight.dtype)


def unpack_weight(panels: Tensor, shape: torch.Size, gated: bool, target: Target) -> Tensor:
    if dots.for_dtype(target, panels.dtype) is dots.FLOATS:
        return unpack(panels, shape[0], gated)
    words = unpack(panels.view(torch.int32), shape[0], gated).contiguous()
    return words.view(panels.dtype)[:, : shape[1]].contiguous()


@dataclass(frozen=True)
class Columns:
    """The columns of a result, and the rows of a matrix that they come from."""

    k: Builder
    count: Int
    span: int
    """Those that one panel gives."""

    def row(self, panel: Int, place: Int) -> Int:
        """For a place in a panel. One past the edge takes the last row."""
        half, offset = divmod(place, self.span)
        return half * self.count + (panel * self.span + offset).min(self.count - 1)

    def copy_across(self, line: Memory, panel: Int, target: Memory) -> None:
        """A panel's share of a vector that has an element for each row of the matrix."""
        for place in range(0, self.k.width, self.k.lanes):
            half, offset = divmod(place, self.span)
            at = panel * self.span + offset
            target.store(place, line.vector(half * self.count + at, self.count - at))


@dataclass(frozen=True)
class Panels:
    """A matrix in memory. One that is not packed is staged in scratch space, a part at a time."""

    columns: Columns
    memory: Memory
    layout: Layout
    height: Int
    """The rows of a packed panel."""
    per_row: int = 1
    """Elements along K in a row of a packed panel. If more than one, that row has words."""

    def part(
        self,
        panel: Int,
        front: Int,
        size: Int,
        room: int,
        as_words: Callable[[Real], Real] | None = None,
    ) -> Memory:
        """A panel from `front` along K, in at most `room` rows. See `copy_to_panel`."""
        k, columns = self.columns.k, self.columns
        if self.layout == "packed":
            return self.packed + self.row(panel, front) * k.width
        staged = k.scratch((room + k.lanes) * k.width)
        if self.layout == "by rows":
            first = self.memory + front
            copy_to_panel(k, lambda at: first.row(columns.row(panel, at)), size, staged, as_words)
        else:
            with k.loop(0, size) as i:
                columns.copy_across(self.memory.row(front + i), panel, staged + i * k.width)
        return staged

    def in_stack(self, number: Int, depth: Int | int) -> Panels:
        """A later matrix of the stack that starts with this one. Its rows are `depth` long."""
        count, width = self.columns.count, self.columns.k.width
        if self.layout == "packed":
            later = self.packed + self.row(number * count.ceil_div(width), 0) * width
        else:
            later = self.memory.row(number * (count if self.layout == "by rows" else depth))
        return replace(self, memory=later.of(self.memory.dtype))

    @property
    def packed(self) -> Memory:
        return self.memory.of(torch.float32) if self.per_row > 1 else self.memory

    def row(self, panel: Int, front: Int | int) -> Int:
        """Of the packed panels, counted through all of them."""
        return panel * self.height + front // self.per_row
