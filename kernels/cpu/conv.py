"""`activation(conv(x, weight) + bias + residual)` in one and two dimensions, channels last.

A result's pixel is a row of a matrix product, and its window is gathered as that row. So no
unfolded copy of the image exists beyond one block in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rewrite.kernels.cpu import depthwise, linear, product, window
from rewrite.kernels.cpu.jit import machine, operands
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.operands import Fix
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.cpu.product import Form, Product
from rewrite.kernels.cpu.tile import copy_row
from rewrite.kernels.cpu.window import Axis
from rewrite.kernels.unsupported import Unwritten


def write(k: Builder, form: Form) -> None:
    image, ys, xs = k.tensor(form.dtype), Axis(k, "y"), Axis(k, "x")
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

    Product(k, form).write(gather)


def pack(weight: Tensor, groups: int, target: Target) -> Tensor:
    if groups > 1:
        return weight.detach().flatten(1).T.clone(memory_format=torch.contiguous_format)
    return product.pack(weight.detach().movedim(1, -1).flatten(1), False, target)


def _channels_last(tensor: Tensor | None, shape: Sequence[int]) -> Fix | None:
    if tensor is None or tensor.expand(shape).movedim(1, -1).is_contiguous():
        return None
    return lambda given: given.expand(shape).movedim(1, -1).contiguous()


def prepare(
    target: Target,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: Sequence[int],
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
    slope: float = 0.01,
) -> Callable[[Tensor, Tensor, Tensor | None, None, Tensor | None], Tensor]:
    """A function of x, `pack` of the weight, bias, no factor, and residual. It gives `shape`."""
    batch, channels, *sizes = x.shape
    features, _, *taps = weight.shape
    if len(sizes) > 2:
        raise Unwritten("the kernels take one or two dimensions")
    if groups > 1 and not groups == channels == features:
        raise Unwritten("the kernels take one group, or one for each channel")
    present = bias is not None, False, residual is not None
    form = Form(x.dtype, "packed", activation, False, *present, True, slope)
    numbers = window.describe(sizes, shape[2:], taps, stride, padding, dilation)
    if groups > 1:
        launch = depthwise.bound(target, form, numbers, batch, channels)
    else:
        is_pointwise = {*taps, *stride} == {1} and not any(padding)
        rows, depth = batch * math.prod(shape[2:]), channels * math.prod(taps)
        launch = machine.compiled(linear.write if is_pointwise else write, target, form).bound(
            **numbers,
            **product.blocking(target, rows, features, depth, False),
            **dict(channels=channels, span=taps[-1] if dilation[-1] == 1 else 1),
            **dict(row_stride=channels, weight_stride=0, factor_stride=0, residual_stride=features),
        )
    fixes = _channels_last(x, x.shape), None, operands.as_vector(bias), None
    launch = operands.fixing(launch, *fixes, _channels_last(residual, shape))
    order = 0, *range(2, len(shape)), 1
    return operands.returning(launch, operands.allocator(shape, x.dtype, order))
