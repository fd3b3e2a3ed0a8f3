"""`conv` on the convolution kernels that PyTorch ships."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.compat import kernels
from rewrite.replacements.backends.aten import probes
from rewrite.replacements.backends.aten.activations import IN_PLACE, ONEDNN, in_range
from rewrite.replacements.operators.activations import chosen
from rewrite.replacements.operators.conv import (
    LAYOUTS,
    OPERATOR,
    Conv,
    channels_last,
    finish,
    shape,
)
from rewrite.replacements.operators.record import Plan
from rewrite.weights import packing


class Geometry(NamedTuple):
    """One value for each axis, in the order in which oneDNN's operators take them."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def prepare(call: Conv) -> Plan:
    if call.norm_mean is None:
        plan = _for_any_rank(call)
        return in_range(OPERATOR, call, lambda *tensors: plan(*tensors[:4]))
    bare = _for_any_rank(call._replace(residual=None, activation="none"))
    whole = OPERATOR.plan_of(call, lambda own: finish(bare(*own[:3], None), own))
    return in_range(OPERATOR, call, whole)


def _for_any_rank(call: Conv) -> Plan:
    padding, stride, dilation = map(call.per_axis, ("padding", "stride", "dilation"))
    if call.x.dim() > 3:
        return _for_images(call, Geometry(padding, stride, dilation, call.groups))
    # A line is an image that is one pixel high: only images have channels-last kernels.
    plan = _for_images(call, Geometry((0, *padding), (1, *stride), (1, *dilation), call.groups))

    def as_line(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        if residual is not None and residual.dim():
            residual = residual.unsqueeze(-2)
        return plan(x.unsqueeze(2), weight, bias, residual).squeeze(2)

    return as_line


def _image(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


def _for_images(call: Conv, geometry: Geometry) -> Plan:
    x, activation, activate = _image(call.x), call.activation, chosen(call, IN_PLACE)
    kind = call.transposed, (0, *call.per_axis("output_padding"))[2 - x.dim() :]
    # oneDNN's channels-last kernels can crash on such a window.
    row_major = x.is_cpu and _sees_only_padding(x, _image(call.weight), geometry)
    padding, stride, dilation, groups = geometry
    # Its transposed ones pair an odd last channel of bf16 with the next pixel, which may be NaN.
    row_major |= x.is_cpu and call.transposed and x.itemsize == 2 and x.shape[1] // groups % 2 == 1
    is_cpu, layout = x.is_cpu, LAYOUTS[x.dim()]
    use: Hashable = "channels last", call.weight.shape, call.weight.stride(), x.dtype
    # cuDNN would convert the weight in each call. With groups it is often slower in this layout.
    converts = not is_cpu and groups == 1
    packs = call.frozen and converts and not _image(call.weight).is_contiguous(memory_format=layout)

    def unpacked(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        packed = packing.packed(weight, use, partial(_converted, layout)) if packs else None
        weight = _image(weight) if packed is None else packed
        if row_major:
            x, weight = _row_major(x), _row_major(weight)
        elif is_cpu or converts:
            x = x.contiguous(memory_format=layout)
        y = torch.convolution(x, weight, bias, stride, padding, dilation, *kind, groups)
        y = channels_last(y)
        return activate(y if residual is None else y.add_(residual))

    # oneDNN misreads its packed weight of one channel, if a large window covers the whole image.
    may_pack = call.frozen and is_cpu and not (row_major or call.transposed or len(call.weight) < 2)
    if not (may_pack and probes.works("onednn_conv", x.dtype)):
        return unpacked

    # In torch 2.11, oneDNN fails to add a residual of one channel or of one pixel.
    sizes = shape(call)
    has_one_layout = sizes[1] > 1 and max(sizes[2:]) > 1
    adds = call.residual is not None and list(call.residual.shape) == sizes and has_one_layout
    epilogue = ONEDNN.get(activation) if call.residual is None else None
    options = *geometry, *(("add", None, None, (), None) if adds else epilogue or ONEDNN["none"])
    use = "onednn", geometry, call.weight.shape, call.weight.stride(), x.dtype
    fused, pack = kernels.onednn_conv(), partial(_pack, geometry, x.shape)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        packed = packing.packed(weight, use, pack)
        if packed is None:
            return unpacked(x, weight, bias, residual)
        # With a packed weight, oneDNN takes any layout and answers in channels-last.
        bias = None if bias is None else bias.contiguous()
        if adds:
            y = fused.binary(x, residual, packed, bias, *options)
        else:
            y = fused.default(x, packed, bias, *options)
            if residual is not None:
                y.add_(residual)
        y = channels_last(y)
        return y if epilogue else activate(y)

    return run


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


def _converted(layout: torch.memory_format, weight: Tensor) -> Tensor:
    return _image(weight.detach()).clone(memory_format=layout)


def _pack(geometry: Geometry, size: torch.Size, weight: Tensor) -> Tensor:
    return kernels.pack_conv(_image(weight.detach()), geometry, size)
