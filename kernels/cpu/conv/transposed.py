"""A transposed convolution, as an ordinary one that gives each pixel's whole block of the result.

With a stride of 2, an input pixel starts a block of 2 by 2. Each place in that block takes its own
quarter of the taps, so no product with an inserted zero is computed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rewrite.kernels.cpu import elementwise
from rewrite.kernels.cpu.conv import direct
from rewrite.kernels.cpu.elementwise import dense
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.window import Geometry
from rewrite.kernels.unsupported import Unwritten


def _ordinary(weight: Tensor, stride: Sequence[int]) -> Tensor:
    """`[C, O, *K]` as `[prod(stride) * O, C, *K / stride]`."""
    pairs = [(size // step, step) for size, step in zip(weight.shape[2:], stride, strict=True)]
    split = weight.detach().reshape(*weight.shape[:2], *(n for pair in pairs for n in pair))
    taps, places = range(2, split.dim(), 2), range(3, split.dim(), 2)
    return split.flip(tuple(taps)).permute(*places, 1, 0, *taps).flatten(0, len(stride))


def pack(weight: Tensor, stride: Sequence[int], target: Target) -> Tensor:
    return direct.pack(_ordinary(weight, stride), 1, target)


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    shape: Sequence[int],
    geometry: Geometry,
    groups: int,
    **options: Any,
) -> Tensor:
    """Like `direct.launch`. The weight is always packed."""
    (stride, padding, dilation), window, (batch, features) = geometry, weight.shape[2:], shape[:2]
    axes, places = len(stride), math.prod(stride)
    is_whole = not any(size % step for size, step in zip(window, stride, strict=True))
    has_others = options["residual"] is not None or options["norm_mean"] is not None
    if not is_whole or groups > 1 or max(dilation) > 1 or has_others:
        raise Unwritten("transposed, a window must be whole strides, with no other option")
    taps = [size // step for size, step in zip(window, stride, strict=True)]
    outline = weight.as_strided((places * features, len(weight), *taps), [0] * weight.dim())
    rims = [count - 1 for count in taps]
    blocks = [size + rim for size, rim in zip(x.shape[2:], rims, strict=True)]
    whole = [count * step for count, step in zip(blocks, stride, strict=True)]
    kept = [slice(pad, pad + size) for pad, size in zip(padding, shape[2:], strict=True)]
    if any(part.stop > size for part, size in zip(kept, whole, strict=True)):
        raise Unwritten("the output padding is more than the padding")
    if (bias := options["bias"]) is not None:
        options["bias"] = dense(planner, bias.expand(places, -1)).view(-1)
    options |= dict(geometry=Geometry([1] * axes, rims, [1] * axes), groups=1)
    sizes = batch, places * features, *blocks
    y = direct.launch(planner, x, outline, shape=sizes, **options).movedim(1, -1)
    order = 0, *(1 + axis + side for axis in range(axes) for side in (0, axes)), -1
    y = dense(planner, y.view(batch, *blocks, *stride, features).permute(order))
    y = y.view(batch, *whole, features)[(slice(None), *kept)]
    if any(padding) or y.shape[1:-1] != tuple(whole):
        y = elementwise.launch(planner, "copy", planner.empty(y.shape, y.dtype), y)
    return y.view(-1).view(y.shape).movedim(-1, 1)
