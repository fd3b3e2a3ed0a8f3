"""A matrix product as oneDNN's 1x1 convolution, with a row in each pixel.

On AMD's processors MKL does not pack weights, and this is the fastest fp32 product that PyTorch
ships: faster than oneDNN's own inner product too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rewrite.replacements import pages
from rewrite.replacements.activations import NO_EPILOGUE

_GEOMETRY = (0, 0), (1, 1), (1, 1), 1  # padding, stride, dilation, groups


def fits(rows: int, weight: Tensor) -> bool:
    """Whether every offset into the "image" fits in 32 bits."""
    return rows * max(weight.shape) * weight.itemsize < 1 << 31


def pack(weight: Tensor, rows: int) -> Tensor:
    """A copy for just this many rows. With another number, oneDNN may repack on every call."""
    taps = weight.detach().contiguous()[:, :, None, None]
    size = 1, weight.shape[1], 1, rows
    return torch.ops.mkldnn._reorder_convolution_weight(taps, *_GEOMETRY, size)


def product(x: Tensor, packed: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    features = packed.shape[0]
    if pages.helps(x, rows * features):
        return large_product(x, packed, bias, rows)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    y = convolve(_image(x, rows), packed, _dense(bias), *_GEOMETRY, *NO_EPILOGUE)
    return y.transpose(1, 3).reshape(*x.shape[:-1], features)


def large_product(x: Tensor, packed: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    """Only the form that accumulates lets the caller allocate the result."""
    y = pages.empty(x, (*x.shape[:-1], packed.shape[0])).zero_()
    operands = _image(y, rows), _image(x, rows), packed, _dense(bias)
    accumulate = torch.ops.mkldnn._convolution_pointwise_.binary
    accumulate(*operands, *_GEOMETRY, "add", None, None, (), None)
    return y


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


def _image(x: Tensor, rows: int) -> Tensor:
    width = x.shape[-1]
    return x.contiguous().as_strided((1, width, 1, rows), (rows * width, 1, rows * width, width))
