"""The norms on PyTorch's kernels. Its LayerNorm is fused everywhere, its RMSNorm not on a CPU."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rewrite.replacements.operators.norms import AnyNorm, Norm, layer_norm, rms_norm
from rewrite.replacements.operators.record import Plan


def prepare(call: AnyNorm) -> Plan:
    norm = Norm.of(call)
    centred, eps, offset = norm.centred, norm.eps, norm.offset

    def run(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        total = None if residual is None else (x + residual).contiguous()
        x = x if total is None else total
        if centred:
            return _layer_norm(x, weight, bias, eps), total
        return _rms_norm(x.contiguous(), weight, eps, offset), total

    return norm.plan(run)


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y = layer_norm(x, weight, bias, eps)
    # Where a variance overflows, PyTorch's kernel fills the row with NaN and the formula does not.
    # Looking would stall an accelerator, and no variance of fp16 overflows.
    if not x.is_cpu or x.dtype == torch.float16 or not math.isnan(y.select(-1, 0).sum()):
        return y
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    exact = rms_norm(wide - wide.mean(-1, keepdim=True), weight, eps, 0.0)
    return torch.where(y.isnan(), (exact if bias is None else exact + bias).to(y.dtype), y)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    if not x.is_cpu and not offset and (weight is None or weight.dtype == x.dtype):
        return torch.rms_norm(x, x.shape[-1:], weight, eps)
    half = x.dtype.itemsize == 2
    wide = x.float() if half else x
    # One reduction and two products: the squares are never stored.
    length = torch.linalg.vector_norm(wide, 2, -1, True)
    scale = torch.addcmul(length.new_full((), eps), length, length, value=1 / x.shape[-1]).rsqrt_()
    y = wide.mul_(scale) if half else wide * scale
    if weight is not None:
        y.mul_(weight.to(y.dtype) + offset if offset else weight)
    return y.to(x.dtype) if half else y
