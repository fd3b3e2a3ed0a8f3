"""`rotary` on PyTorch's kernels."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from rewrite.replacements.operators.record import Plan
from rewrite.replacements.operators.rotary import Rotary


def prepare(call: Rotary) -> Plan:
    return partial(_rotary, call.interleaved)


def _rotary(interleaved: bool, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = torch.mul(x, cos, out=x.new_empty(x.shape))
    # Each half is updated in place from the other, so the rotated copy never exists.
    (out_a, out_b), (x_a, x_b) = _halves(out, interleaved), _halves(x, interleaved)
    sin_a, sin_b = _halves(sin, interleaved) if sin.dim() and sin.shape[-1] > 1 else (sin, sin)
    out_a.addcmul_(x_b, sin_a, value=-1)
    out_b.addcmul_(x_a, sin_b)
    return out


def _halves(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
