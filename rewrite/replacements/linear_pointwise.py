"""A matrix product as oneDNN's 1x1 convolution, with a row in each pixel.

On AMD's processors MKL does not pack weights, and this is the fastest fp32 product that PyTorch
ships: faster than oneDNN's own inner product too.
"""

from __future__ import annotations

from collections.abc import Callable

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


def plan(
    x: Tensor, packed: Tensor, large: bool | None = None
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """The product of `packed` and any input of `x`'s shape, as a function of input and bias.

    A `large` result goes on huge pages. By default its size decides.
    """
    *batch, width = x.shape
    rows, features = x.numel() // width, packed.shape[0]
    shape = *batch, features
    x_image, y_image = _image(rows, width), _image(rows, features)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    accumulate = torch.ops.mkldnn._convolution_pointwise_.binary
    if large is None:
        large = pages.helps(x, rows * features)

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        image = x.contiguous().as_strided(*x_image)
        bias = None if bias is None else bias.contiguous()
        if not large:
            y = convolve(image, packed, bias, *_GEOMETRY, *NO_EPILOGUE)
            return y.transpose(1, 3).reshape(shape)
        # Only the form that accumulates lets the caller allocate the result.
        y = pages.empty(x, shape).zero_()
        accumulate(
            y.as_strided(*y_image), image, packed, bias, *_GEOMETRY, "add", None, None, (), None
        )
        return y

    return product


def _image(rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes and strides of a contiguous matrix, seen as one line of channels-last pixels."""
    return (1, width, 1, rows), (rows * width, 1, rows * width, width)
