"""A transposed convolution, as an ordinary one that gives each pixel's whole block of the result.

With a stride of 2, an input pixel starts a block of 2 by 2. Each place in that block takes its own
quarter of the taps, so no product with an inserted zero is computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rewrite.kernels.cpu import conv
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.unsupported import Unwritten


def _ordinary(weight: Tensor, stride: Sequence[int]) -> Tensor:
    """`[C, O, *K]` as `[prod(stride) * O, C, *K / stride]`."""
    pairs = [(size // step, step) for size, step in zip(weight.shape[2:], stride, strict=True)]
    split = weight.detach().reshape(*weight.shape[:2], *(n for pair in pairs for n in pair))
    taps, places = range(2, split.dim(), 2), range(3, split.dim(), 2)
    return split.flip(tuple(taps)).permute(*places, 1, 0, *taps).flatten(0, len(stride))


def pack(weight: Tensor, stride: Sequence[int], target: Target) -> Tensor:
    return conv.pack(_ordinary(weight, stride), 1, target)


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
    **epilogue: Any,
) -> Callable[..., Tensor]:
    """Like `conv.prepare`."""
    window, axes, places = weight.shape[2:], len(stride), math.prod(stride)
    is_whole = not any(size % step for size, step in zip(window, stride, strict=True))
    if not is_whole or groups > 1 or max(dilation) > 1 or residual is not None:
        raise Unwritten("transposed, a window must be whole strides, with no other option")
    outline = _ordinary(weight.to("meta"), stride)
    rims = [taps - 1 for taps in outline.shape[2:]]
    blocks = [size + rim for size, rim in zip(x.shape[2:], rims, strict=True)]
    whole = [count * step for count, step in zip(blocks, stride, strict=True)]
    kept = [slice(pad, pad + size) for pad, size in zip(padding, shape[2:], strict=True)]
    if any(part.stop > size for part, size in zip(kept, whole, strict=True)):
        raise Unwritten("the output padding is more than the padding")
    batch, features = shape[:2]

    def spread(bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.repeat(places)

    options: dict[str, Any] = epilogue | dict(
        stride=[1] * axes, padding=rims, dilation=[1] * axes, groups=1
    )
    sizes = batch, places * features, *blocks
    launch = conv.prepare(target, x, outline, spread(bias), None, sizes, **options)
    order = 0, *(1 + axis + side for axis in range(axes) for side in (0, axes)), -1

    def run(x: Tensor, packed: Tensor, bias: Tensor | None, *_: None) -> Tensor:
        y = launch(x, packed, spread(bias), None, None).movedim(1, -1)
        y = y.view(batch, *blocks, *stride, features).permute(order)
        y = y.reshape(batch, *whole, features)[(slice(None), *kept)]
        return y.contiguous().view(-1).view(y.shape).movedim(-1, 1)

    return run
