"""``rewrite::rotary``: rotary position embedding, x * cos + rotate(x) * sin."""

from __future__ import annotations

import torch
from torch import Tensor

from rewrite.replacements import checks, registry
from rewrite.replacements.checks import fault, surely

SCHEMA = "rotary(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor"


def reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    if interleaved:
        rotated = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        half = x.shape[-1] // 2
        rotated = torch.cat((-x[..., half:], x[..., :half]), -1)
    return (x * cos + rotated * sin).contiguous()


def _fake(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    checks.floating("rotary", "x", x, 1)
    shape = x.shape
    if surely(shape[-1] % 2 != 0):
        raise fault("rotary", f"x needs an even width, not {shape[-1]}")
    for name, table in (("cos", cos), ("sin", sin)):
        checks.alike("rotary", name, table, x)
        checks.broadcasts("rotary", name, table.shape, shape)
    return x.new_empty(shape)


def _kernel(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    out = torch.mul(x, cos, out=_fake(x, cos, sin))
    if not out.numel():
        return out
    # Each half is updated in place from the other, so the rotated copy never exists.
    (out_a, out_b), (x_a, x_b) = _halves(out, interleaved), _halves(x, interleaved)
    sin_a, sin_b = _halves(sin, interleaved) if sin.dim() and sin.shape[-1] > 1 else (sin, sin)
    out_a.addcmul_(x_b, sin_a, value=-1)
    out_b.addcmul_(x_a, sin_b)
    return out


def _halves(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def _autocast(
    device: str, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    # `x` often comes from a product that autocast has lowered, while the tables stay in fp32.
    dtype = torch.promote_types(torch.result_type(x, cos), torch.result_type(x, sin))
    return torch.ops.rewrite.rotary(x.to(dtype), cos.to(dtype), sin.to(dtype), interleaved)


registry.define(SCHEMA, kernel=_kernel, reference=reference, fake=_fake, autocast=_autocast)
