"""The norms on PyTorch's kernels. Its LayerNorm is fused everywhere, its RMSNorm not on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.options import SHRINK, TINY
from rewrite.replacements.operators.norms import AnyNorm, Norm, in_one_dtype
from rewrite.replacements.operators.record import Plan


def prepare(call: AnyNorm) -> Plan:
    norm = Norm.of(call)
    centred, eps, offset = norm.centred, norm.eps, norm.offset

    def run(x: Tensor, residual: Any, weight: Any, bias: Any, live: Tensor | None) -> Any:
        x = x if residual is None else (x + residual).contiguous()
        if centred:
            y = without_overflow(_layer_norm, x, weight, bias, eps).contiguous()
        else:
            y = _rms_norm(x.contiguous(), weight, eps, offset)
        return y if residual is None else (y, x)

    return norm.taking(run)


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    y, _, scales = torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)
    return y, scales


def without_overflow(
    compute: Callable[..., Any], x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """A centred norm. `compute` gives it, and the reciprocal deviation of each run of elements.

    Where a variance overflows, PyTorch's kernels give NaN or the bias. Such a run is taken again,
    shrunken. Looking would stall an accelerator, and no variance of fp16 overflows. A negative
    `eps` gives NaN for another reason.
    """
    dtype = x.dtype
    x, weight, bias = in_one_dtype(x, weight, bias)
    y, scales = compute(x, weight, bias, eps)
    if x.is_cpu and dtype != torch.float16 and eps >= 0 and not scales.min().item() > 0:
        shrink, tiny = (SHRINK**7, TINY**8) if dtype == torch.float64 else (SHRINK, TINY)
        again = compute(x * shrink, weight, bias, tiny)[0]
        fits = (scales > 0).view(-1, 1).expand(-1, x.numel() // scales.numel())
        y = torch.where(fits.reshape(x.shape), y, again)
    return y.to(dtype)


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
