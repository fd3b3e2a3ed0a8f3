"""``rewrite::conv``: a convolution with frozen weights, its residual and its activation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rewrite.replacements import activations, checks, conv_library, prepack, registry
from rewrite.replacements.activations import ACTIVATIONS
from rewrite.replacements.checks import fault, surely
from rewrite.replacements.conv_library import Geometry
from rewrite.replacements.prepack import outline

SCHEMA = (
    "conv(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    'int groups, Tensor? residual=None, str activation="none") -> Tensor'
)


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    y = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)
    return _finish(y, residual, activation)


def _finish(y: Tensor, residual: Tensor | None, activation: str) -> Tensor:
    y = ACTIVATIONS[activation].apply(y if residual is None else y + residual)
    return conv_library.channels_last(y)


def _per_axis(name: str, values: Sequence[int], axes: int, least: int) -> list[int]:
    if len(values) not in (1, axes) or min(values) < least:
        raise fault("conv", f"{name} needs 1 or {axes} values of {least} or more, not {values}")
    return list(values) * (axes // len(values))


def _checked_shape(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    residual: Tensor | None,
    activation: str,
) -> list[int]:
    checks.floating("conv", "x", x)
    checks.alike("conv", "weight", weight, x)
    activations.check("conv", activation)
    if not 3 <= x.dim() <= 5 or weight.dim() != x.dim():
        raise fault("conv", f"x and weight need one rank, 3 to 5, not {x.dim()} and {weight.dim()}")
    batch, channels, *sizes = x.shape
    features, per_group, *window = weight.shape
    if groups < 1 or surely(features % groups != 0) or surely(per_group * groups != channels):
        message = f"weight {list(weight.shape)} in {groups} groups does not fit {channels} channels"
        raise fault("conv", message)
    if bias is not None:
        checks.alike("conv", "bias", bias, x)
        checks.sized("conv", "bias", bias.shape, (features,))
    shape = [batch, features]
    for size, taps, step, pad, gap in zip(
        sizes,
        window,
        _per_axis("stride", stride, len(sizes), 1),
        _per_axis("padding", padding, len(sizes), 0),
        _per_axis("dilation", dilation, len(sizes), 1),
        strict=True,
    ):
        room = size + 2 * pad - gap * (taps - 1) - 1
        if surely(room < 0):
            raise fault("conv", f"the window {window} is larger than the padded input {sizes}")
        shape.append(room // step + 1)
    if residual is not None:
        checks.alike("conv", "residual", residual, x)
        checks.broadcasts("conv", "residual", residual.shape, shape)
    return shape


def _fake(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    shape = _checked_shape(x, weight, bias, stride, padding, dilation, groups, residual, activation)
    strides, step = [1] * len(shape), 1
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        strides[axis], step = step, step * shape[axis]
    return x.new_empty_strided(shape, strides)


def _kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    scalars = stride, padding, dilation, groups
    signature = outline(x), outline(bias), outline(residual), scalars, activation
    plan = prepack.planned(weight, signature, _plan, x, weight, bias, scalars, residual, activation)
    return plan(x, weight, bias, residual)


def _plan(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scalars: tuple[Sequence[int], Sequence[int], Sequence[int], int],
    residual: Tensor | None,
    activation: str,
) -> conv_library.Plan:
    shape = _checked_shape(x, weight, bias, *scalars, residual, activation)
    if not (x.numel() and weight.numel()):
        return partial(_without_products, shape, activation)
    geometry = Geometry.of(len(shape) - 2, *scalars)
    # In torch 2.11, oneDNN fails to add a residual of one channel or of one pixel.
    has_one_layout = shape[1] > 1 and max(shape[2:]) > 1
    full_residual = residual is not None and list(residual.shape) == shape and has_one_layout
    return conv_library.plan(x, weight, geometry, residual, full_residual, ACTIVATIONS[activation])


def _without_products(
    shape: list[int],
    activation: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    y = x.new_zeros(shape)
    if bias is not None:
        y.movedim(1, -1).add_(bias)
    return _finish(y, residual, activation)


def _autocast(
    device: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    # The lowered weight lasts one call, so there is nothing to gain from packing it.
    x, weight = registry.lowered(x, device), registry.lowered(weight, device)
    bias = None if bias is None else registry.lowered(bias, device)
    return reference(x, weight, bias, stride, padding, dilation, groups, residual, activation)


registry.define(SCHEMA, kernel=_kernel, reference=reference, fake=_fake, autocast=_autocast)
