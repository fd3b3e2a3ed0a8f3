"""`activation(conv(x, weight) + bias + residual)` in one and two dimensions, channels last.

A result's pixel is a row of a matrix product, and its window is gathered as that row. So no
unfolded copy of the image exists beyond one block in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu import linear, panels, product, window
from rewrite.kernels.cpu.conv import batch_norm, depthwise, repacking, winograd
from rewrite.kernels.cpu.elementwise import as_vectors, dense
from rewrite.kernels.cpu.jit import dots
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.cpu.product import Product, Specialization
from rewrite.kernels.cpu.tile import copy_row
from rewrite.kernels.cpu.window import Axis, Geometry
from rewrite.kernels.unsupported import Unwritten


def write(k: Builder, spec: Specialization) -> None:
    image, ys, xs = k.tensor(spec.dtype), Axis(k, "y"), Axis(k, "x")
    # A run is `span` taps that lie side by side in memory: a line of the window, or one tap.
    channels, span = k.integers("channels span")
    run, runs = span * channels, xs.taps // span

    def gather(top: Int, height: Int, front: Int, size: Int, rows: Callable[[Int], Memory]) -> None:
        first_line, first_x = divmod(top, xs.out)
        first_n, first_y = divmod(first_line, ys.out)
        with k.loop(front // run, (front + size).ceil_div(run)) as i:
            tap_y, tap_x = divmod(i, runs)
            skip = front - i * run
            start, stop = skip.max(0), (skip + size).min(run)  # the part of the run in this step
            n, y, x = k.cell(first_n), k.cell(first_y), k.cell(first_x)
            with k.loop(0, height) as row:
                target = rows(row) + -skip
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
                    copy_row(k, image + (pixel * channels + low), high - low, target + low)
                ends_line = (x.get() + 1).equals(xs.out)
                ends_image = ends_line & (y.get() + 1).equals(ys.out)
                x.set((~ends_line).choose(x.get() + 1, 0))
                y.set((~ends_image).choose(ends_line.choose(y.get() + 1, y.get()), 0))
                n.set(ends_image.choose(n.get() + 1, n.get()))

    Product(k, spec).write(gather)


def pack(weight: Tensor, groups: int, target: Target) -> Tensor:
    if groups > 1:
        return weight.detach().flatten(1).T.clone(memory_format=torch.contiguous_format)
    return panels.pack_weight(weight.detach().movedim(1, -1).flatten(1), False, target)


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *norm: Tensor | None,
    shape: Sequence[int],
    geometry: Geometry,
    groups: int,
    activation: str,
    slope: float,
    eps: float,
    packed: torch.dtype | None = None,
    by_patches: bool = False,
) -> Tensor:
    """It gives `shape`. `norm` is a batch norm's mean, variance, weight and bias, or is all None.

    If `packed`, `pack` stands for the weight; or `winograd.pack` does, if also `by_patches`.
    """
    batch, channels, *sizes = x.shape
    features, _, *taps = weight.shape
    if len(sizes) > 2:
        raise Unwritten("the kernels take one or two dimensions")
    if groups > 1 and not groups == channels == features:
        raise Unwritten("the kernels take one group, or one for each channel")
    order = 0, *range(2, len(shape)), 1
    terms = *as_vectors(planner, bias), None
    if normalized := any(term is not None for term in norm):
        terms = batch_norm.launch(planner, *as_vectors(planner, *norm), terms[0], eps=eps)
    present = bias is not None and not normalized, False, residual is not None
    pixels = math.prod(shape) // features
    if not packed and groups == 1 and dots.for_dtype(planner.target, x.dtype) is dots.FLOATS:
        by_patches = winograd.suits(weight, geometry, groups) and pixels >= winograd.MIN_PIXELS
        packed = x.dtype if by_patches or not weight.permute(order).is_contiguous() else None
        weight = repacking.launch(planner, weight, by_patches) if packed else weight
    layout: Any = "packed" if packed or groups > 1 else "by rows"
    spec: Any = Specialization(
        x.dtype, layout, activation, False, *present, True, slope, normalized
    )
    x, out = dense(planner, x, order), planner.empty(shape, x.dtype, order)
    if not packed:
        weight = dense(planner, weight, (*order[1:], 0) if groups > 1 else order)
    residual = None if residual is None else dense(planner, residual.expand(shape), order)
    numbers = window.describe(x.shape, shape, taps, *geometry)
    kernel: Any = depthwise.write
    if groups > 1:
        numbers |= window.by_lines(numbers, batch)
        spec = spec, depthwise.Run.of(taps[-1], geometry.stride[-1], geometry.dilation[-1])
    elif packed and by_patches:
        kernel = winograd.write
        numbers |= winograd.blocking(planner.target, shape, channels)
    else:
        is_pointwise = {*taps, *geometry.stride} == {1} and not any(geometry.padding)
        kernel, depth = linear.write if is_pointwise else write, channels * math.prod(taps)
        numbers |= product.blocking(planner.target, pixels, features, depth, False, x.dtype)
        numbers |= dict(span=taps[-1] if geometry.dilation[-1] == 1 else 1, row_stride=channels)
    numbers |= dict(weight_stride=weight[0].numel(), factor_stride=0, residual_stride=features)
    planner.launch(kernel, spec, x, weight, *terms, residual, out, **numbers)
    return out
