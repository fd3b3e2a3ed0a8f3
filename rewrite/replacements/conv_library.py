"""`conv` on the convolution kernels that PyTorch ships."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.replacements import prepack, private
from rewrite.replacements.activations import ACTIVATIONS, NO_EPILOGUE

# The layout of the result, by rank.
LAYOUTS = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}


class Geometry(NamedTuple):
    """One value for each axis, in the order in which oneDNN's operators take them."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Plan(NamedTuple):
    """What follows from the sizes, dtypes and devices of a call."""

    geometry: Geometry
    layout: torch.memory_format
    row_major: bool  # compute in row-major order, whatever the result's layout
    packs: bool
    full_residual: bool


def plan(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    residual: Tensor | None,
    shape: list[int],
) -> Plan:
    axes = len(shape) - 2
    pads, steps, gaps = (tuple(v) * (axes // len(v)) for v in (padding, stride, dilation))
    geometry = Geometry(pads, steps, gaps, groups)
    return Plan(
        geometry,
        LAYOUTS[len(shape)],
        # oneDNN's channels-last kernels can crash on such a window.
        row_major=x.is_cpu and _sees_only_padding(x, weight, geometry),
        # Packing gains nothing in one dimension, where the result must be transposed back.
        packs=x.is_cpu and axes > 1,
        full_residual=residual is not None and list(residual.shape) == shape,
    )


def run(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> Tensor:
    act, geometry, layout = ACTIVATIONS[activation], plan.geometry, plan.layout
    if plan.row_major:
        y = _plain(_row_major(x), _row_major(weight), bias, geometry)
    elif not (plan.packs and private.works("onednn_conv", x.dtype)):
        y = _plain(x.contiguous(memory_format=layout), weight, bias, geometry)
    else:
        x = x.contiguous(memory_format=layout)
        packed = prepack.packed(weight, geometry, lambda: _pack(weight, geometry, x))
        operands = (packed, None if bias is None else bias.contiguous(), *geometry)
        fused = torch.ops.mkldnn._convolution_pointwise
        if residual is None and act.onednn:
            return fused.default(x, *operands, *act.onednn).contiguous(memory_format=layout)
        if residual is not None and plan.full_residual:
            other, residual = residual.contiguous(memory_format=layout), None
            y = fused.binary(x, other, *operands, "add", None, None, (), None)
        else:
            y = fused.default(x, *operands, *NO_EPILOGUE)
    y = y.contiguous(memory_format=layout)
    return act.in_place(y if residual is None else y.add_(residual))


def _sees_only_padding(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether some window may miss the input altogether."""
    return any(geometry.padding) and any(
        pad > gap * (taps - 1) or size < gap
        for size, taps, pad, gap in zip(
            x.shape[2:], weight.shape[2:], geometry.padding, geometry.dilation, strict=True
        )
    )


def _row_major(x: Tensor) -> Tensor:
    # With axes of size 1, a contiguous tensor may still pass for channels-last.
    return x.reshape(-1).contiguous().view(x.shape)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    padding, stride, dilation, groups = geometry
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


def _pack(weight: Tensor, geometry: Geometry, x: Tensor) -> Tensor:
    # The first input's size picks the layout; oneDNN converts it if a later size needs another.
    dense = weight.detach().contiguous()
    return torch.ops.mkldnn._reorder_convolution_weight(dense, *geometry, x.shape)
