"""``rewrite::rotary``: rotary position embedding, x * cos + rotate(x) * sin."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.replacements.operators import checks
from rewrite.replacements.operators.checks import BadArgument, surely
from rewrite.replacements.operators.record import Operator


class Rotary(NamedTuple):
    """`x * cos + rotate(x) * sin`. It pairs neighbours if `interleaved`, and else the halves."""

    x: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool = False


def reference(call: Rotary) -> Tensor:
    x = call.x
    if call.interleaved:
        rotated = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        half = x.shape[-1] // 2
        rotated = torch.cat((-x[..., half:], x[..., :half]), -1)
    return (x * call.cos + rotated * call.sin).contiguous()


def shape(call: Rotary) -> torch.Size:
    x = call.x
    checks.floating("x", x, 1)
    if surely(x.shape[-1] % 2 != 0):
        raise BadArgument(f"x needs an even width, not {x.shape[-1]}")
    checks.elementwise(x, x.shape, cos=call.cos, sin=call.sin)
    return x.shape


def _autocast(device: str, call: Rotary) -> Tensor:
    # `x` often comes from a product that autocast has lowered, while the tables stay in fp32.
    x, cos, sin, interleaved = call
    dtype = torch.promote_types(torch.result_type(x, cos), torch.result_type(x, sin))
    return torch.ops.rewrite.rotary(x.to(dtype), cos.to(dtype), sin.to(dtype), interleaved)


OPERATOR = Operator(
    name="rotary",
    call=Rotary,
    reference=reference,
    shape=shape,
    axes=lambda call: "...D, ...D, ...D -> ...D",
    sample=lambda t, b, n: Rotary(t(b, n, 4), t(n, 4), t(n, 4), True),
    autocast=_autocast,
    kernels=("native", "triton"),
    left_to_inductor=True,
)
