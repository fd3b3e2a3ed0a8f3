"""`conv` on the convolution kernels that PyTorch ships."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.replacements import prepack, private
from rewrite.replacements.activations import NO_EPILOGUE, Activation

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(y: Tensor) -> Tensor:
    """The layout of every result. PyTorch has no name for it in one dimension."""
    if y.dim() == 3:
        return y.mT.contiguous().mT
    # With axes of size 1, `contiguous` accepts strides that later operators take for row-major.
    layout = _LAYOUTS[y.dim()]
    return y.contiguous(memory_format=layout).to(memory_format=layout)


class Geometry(NamedTuple):
    """One value for each axis, in the order in which oneDNN's operators take them."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @staticmethod
    def of(
        axes: int,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
    ) -> Geometry:
        pads, steps, gaps = (tuple(v) * (axes // len(v)) for v in (padding, stride, dilation))
        return Geometry(pads, steps, gaps, groups)


# Takes x, weight, bias and residual, with the sizes, dtypes and devices that it was made for.
Plan = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


def plan(
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    residual: Tensor | None,
    full_residual: bool,
    act: Activation,
) -> Plan:
    make = partial(
        _plan, weight, has_residual=residual is not None, full_residual=full_residual, act=act
    )
    if x.dim() > 3:
        return make(x, weight, geometry)
    padding, stride, dilation, groups = geometry
    one_line = Geometry((0, *padding), (1, *stride), (1, *dilation), groups)
    return partial(_as_line, make(x.unsqueeze(2), weight.unsqueeze(2), one_line))


def _as_line(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    """One dimension, as an image that is one pixel high: only images have channels-last kernels."""
    if residual is not None and residual.dim():
        residual = residual.unsqueeze(-2)
    return plan(x.unsqueeze(2), weight.unsqueeze(2), bias, residual).squeeze(2)


def _plan(
    owner: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    has_residual: bool,
    full_residual: bool,
    act: Activation,
) -> Plan:
    # oneDNN's channels-last kernels can crash on such a window.
    row_major = x.is_cpu and _sees_only_padding(x, weight, geometry)
    if row_major or not (x.is_cpu and private.works("onednn_conv", x.dtype)):
        return partial(_unpacked, geometry, row_major, act.in_place)

    packed = prepack.packed(owner, geometry, lambda: _pack(weight, geometry, x))
    fused = torch.ops.mkldnn._convolution_pointwise
    unary, binary = fused.default, fused.binary
    epilogue = None if has_residual else act.onednn
    options = (
        *geometry,
        *(("add", None, None, (), None) if full_residual else epilogue or NO_EPILOGUE),
    )

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        # With a packed weight, oneDNN takes any layout and answers in channels-last.
        bias = None if bias is None else bias.contiguous()
        if full_residual:
            y = binary(x, residual, packed, bias, *options)
        else:
            y = unary(x, packed, bias, *options)
            if residual is not None:
                y.add_(residual)
        y = channels_last(y)
        return y if epilogue else act.in_place(y)

    return run


def _unpacked(
    geometry: Geometry,
    row_major: bool,
    activate: Callable[[Tensor], Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    if row_major:
        x, weight = _row_major(x), _row_major(weight)
    else:
        x = x.contiguous(memory_format=_LAYOUTS[x.dim()])
    padding, stride, dilation, groups = geometry
    y = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)
    y = channels_last(y)
    return activate(y if residual is None else y.add_(residual))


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


def _pack(weight: Tensor, geometry: Geometry, x: Tensor) -> Tensor:
    # The first input's size picks the layout; oneDNN converts it if a later size needs another.
    dense = weight.detach().contiguous()
    return torch.ops.mkldnn._reorder_convolution_weight(dense, *geometry, x.shape)
