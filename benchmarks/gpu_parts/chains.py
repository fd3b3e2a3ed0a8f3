"""Quantised layers and a mixture of experts, as they are written in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def int4_linear(x: Tensor, pairs: Tensor, scales: Tensor) -> Tensor:
    each = torch.stack([pairs & 15, pairs >> 4], -1).view(*scales.shape, -1)
    return F.linear(x, ((each.to(x.dtype) - 8) * scales[..., None]).flatten(1))


def tinygemm(x: Tensor, pairs: Tensor, scales: Tensor) -> Callable[[], Tensor]:
    """PyTorch's own int4 kernel, on a weight that is packed beforehand."""
    packed = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
    tables = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    return lambda: torch._weight_int4pack_mm(x, packed, x.shape[1] // scales.shape[1], tables)


def int8_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, codes.to(x.dtype)) * scales.T


def dynamic_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).float() / 127
    sums = torch._int_mm((x / step).round().clamp(-127, 127).to(torch.int8), codes.T)
    return (sums * step * scales.T).to(x.dtype)


def grouped_experts(x: Tensor, up: Tensor, down: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    owners, order = chosen.flatten().sort()
    experts = torch.arange(len(up), device=x.device)
    ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
    gate, partner = torch._grouped_mm(x[order // chosen.shape[1]], up.mT, ends).chunk(2, -1)
    y = torch._grouped_mm(F.silu(gate) * partner, down.mT, ends)
    return (y[order.argsort()].view(*chosen.shape, -1) * shares[..., None]).sum(1)
