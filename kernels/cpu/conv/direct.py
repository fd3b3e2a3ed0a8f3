"""`activation(conv(x, weight) + bias + residual)` in one and two dimensions, channels last.

A result's pixel is a row of a matrix product, and its window is gathered as that row. So no
unfolded copy of the image exists beyond one block in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu import linear, panels, product, window
from rewrite.kernels.cpu.conv import batch_norm, depthwise, repacking, winograd
from rewrite.kernels.cpu.elementwise import dense
from rewrite.kernels.cpu.jit import dots
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import Activation
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.cpu.product import Options, Product
from rewrite.kernels.cpu.tile import copy_row
from rewrite.kernels.cpu.window import Axis, Geometry
from rewrite.kernels.unsupported import Unwritten


class _Windows(Product):
    """Each row of its left operand is the window of a pixel."""

    def __init__(self, k: Builder, spec: Options) -> None:
        super().__init__(k, spec)
        self._axes, self._sizes = (Axis(k, 0), Axis(k, 1)), k.integers("channels span")

    def preview(self, *place: Int) -> None:
        """Windows are not asked for early."""

    def gather(self, top: Int, height: Int, front: Int, size: Int, rows: Memory) -> None:
        k, (ys, xs), (channels, span) = self.k, self._axes, self._sizes
        # A run is `span` taps that lie side by side in memory: a line of the window, or one tap.
        run, runs = span * channels, xs.taps // span
        first_line, first_x = divmod(top, xs.out)
        first_n, first_y = divmod(first_line, ys.out)
        with k.loop(front // run, (front + size).ceil_div(run)) as i:
            tap_y, tap_x = divmod(i, runs)
            skip = front - i * run
            start, stop = skip.max(0), (skip + size).min(run)  # the part of the run in this step
            n, y, x = k.cell(first_n), k.cell(first_y), k.cell(first_x)
            with k.loop(0, height) as row:
                target = rows.row(row) + -skip
                at_y, at_x = ys.source(y.get(), tap_y), xs.source(x.get(), tap_x)
                low, high = start.max(-at_x * channels), stop.min((xs.size - at_x) * channels)
                is_inside = at_y.is_index_of(ys.size) & (low < high)
                with (
                    k.when(~is_inside | (high - low < stop - start)),
                    k.loop(start, stop, k.lanes) as j,
                ):
                    target.store(j, k.vector(0.0))
                with k.when(is_inside):
                    pixel = (n.get() * ys.size + at_y) * xs.size + at_x
                    copy_row(k, self.x + (pixel * channels + low), high - low, target + low)
                ends_line = (x.get() + 1).equals(xs.out)
                ends_image = ends_line & (y.get() + 1).equals(ys.out)
                x.set((~ends_line).choose(x.get() + 1, 0))
                y.set((~ends_image).choose(ends_line.choose(y.get() + 1, y.get()), 0))
                n.set(ends_image.choose(n.get() + 1, n.get()))


def write(k: Builder, spec: Options) -> None:
    _Windows(k, spec).write()


def pack(weight: Tensor, groups: int, target: Target) -> Tensor:
    if groups > 1:
        return weight.detach().flatten(1).T.clone(memory_format=torch.contiguous_format)
    return panels.pack_weight(weight.detach().movedim(1, -1).flatten(1), False, target)


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    shape: Sequence[int],
    geometry: Geometry,
    groups: int,
    activation: Activation,
    eps: float,
    packed: torch.dtype | None = None,
    by_patches: bool = False,
    residual: Tensor | None = None,
    **terms: Any,
) -> Tensor:
    """It gives `shape`. `terms` are the bias, and any batch norm's tensors.

    If `packed`, `pack` stands for the weight; or `winograd.pack` does, if also `by_patches`.
    """
    batch, channels, *sizes = x.shape
    features, _, *taps = weight.shape
    if len(sizes) > 2:
        raise Unwritten("the kernels take one or two dimensions")
    if groups > 1 and not groups == channels == features:
        raise Unwritten("the kernels take one group, or one for each channel")
    order, pixels = (0, *range(2, len(shape)), 1), math.prod(shape) // features
    if terms["norm_mean"] is None:
        tensors = dict(bias=dense(planner, terms["bias"]))
    else:
        tensors = batch_norm.launch(planner, features, eps, **terms)
    if not packed and groups == 1 and dots.for_dtype(planner.target, x.dtype) is dots.FLOATS:
        by_patches = winograd.suits(weight, geometry, groups) and pixels >= winograd.MIN_PIXELS
        packed = x.dtype if by_patches or not weight.permute(order).is_contiguous() else None
        weight = repacking.launch(planner, weight, by_patches) if packed else weight
    if not packed:
        weight = dense(planner, weight, (*order[1:], 0) if groups > 1 else order)
    out = planner.empty(shape, x.dtype, order)
    tensors |= dict(x=_as_pixels(planner, x, order), weight=weight, out=out)
    if residual is not None:
        tensors["residual"] = _as_pixels(planner, residual.expand(shape), order)
    numbers = window.describe(x.shape, shape, taps, *geometry)
    spec = Options(activation, weight="packed" if packed else "by rows", residual_first=True)
    if groups > 1:
        line = depthwise.unrolled(taps[-1]), geometry.stride[-1], geometry.dilation[-1]
        run = planner.kernel(depthwise.write, activation, *line, **tensors)
        run(**numbers, **window.by_lines(numbers, batch))
    elif packed and by_patches:
        run = planner.kernel(winograd.write, spec, **tensors)
        run(**numbers, **winograd.blocking(planner.target, shape, channels))
    else:
        is_pointwise = {*taps, *geometry.stride} == {1} and not any(geometry.padding)
        run = planner.kernel(linear.write if is_pointwise else write, spec, **tensors)
        span, depth = taps[-1] if geometry.dilation[-1] == 1 else 1, channels * math.prod(taps)
        numbers |= product.blocking(planner.target, pixels, features, depth, False, x.dtype)
        run(**numbers, span=span, weight_strides=(depth, 1))
    return out


def _as_pixels(planner: Planner, image: Tensor, order: Sequence[int]) -> Tensor:
    """The image or a copy of it, as a dense matrix with a row for each pixel."""
    return dense(planner, image.permute(*order)).view(-1, image.shape[1])
