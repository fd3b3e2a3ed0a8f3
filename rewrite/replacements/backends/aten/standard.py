"""Attention on a GPU through PyTorch's fused kernels, where that can be made exact.

The host must not wait for the data, so nothing here can look first. The kernels differ from the
chain in two ways. They give zeros for a row with no finite score, and they never multiply the
values that they skip. Both need an overflow, a number that is not finite, or a mask that hides
a whole row. A few reductions find where, and NaN is added there afterwards.

A mask that adds finite numbers is left to the chain. A row that it hides throughout owes its
weights to the chain's rounding, which a fused kernel does not share.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.compat import kernels
from rewrite.kernels.options import Options
from rewrite.replacements.backends.aten.blocked import scaled_first
from rewrite.replacements.operators.scores import Heads

_MIN_SCORES = 1 << 22  # below this, the chain's three launches take less time than these


def suits(given: Heads, options: Options) -> bool:
    """Whether `attend` gives the chain's result, and moves less memory."""
    q, k, v, bias, keep = given[:5]
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    steps = (bias, options.cap, options.low, options.high, options.floor)
    if any(step is not None for step in steps) or options.causal_bias or options.safe:
        return False
    if options.causal or keep is not None:
        is_padding = keep is not None and keep.shape[1:] == (1, 1, keys) and not options.causal
        is_square = keep is None and queries == keys
        if options.fill != -math.inf or not (is_padding or is_square):
            return False
    # The chain passes over the scores four times. The repairs pass over the others up to three.
    scores = batch * heads * queries * keys
    repairs = 3 * (batch * heads * queries * max(width, v.shape[3]) + k.numel() + v.numel())
    if scores < _MIN_SCORES or 4 * scores < repairs or not 0 < options.scale < math.inf:
        return False
    mask = None if keep is None else _added(keep, q)
    return kernels.has_fused_attention(q, k, v, mask, options.causal, heads != k.shape[1])


def attend(given: Heads, options: Options) -> Tensor:
    q, k, v, _, keep = given[:5]
    groups, key_peaks, mask = k.shape[1], _peaks(k, 3), None
    if keep is not None:  # a fill replaces a NaN, and an added mask would not
        k, mask = torch.where(keep.mT, k, 0), _added(keep, q)
        key_peaks = torch.where(keep.mT, key_peaks, math.inf)
    named: Any = dict(is_causal=options.causal, enable_gqa=groups != q.shape[1])
    may_overflow = q.dtype != torch.float16
    q, scale = scaled_first(q, options.scale) if may_overflow else (q, options.scale)
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, **named)
    # A row is NaN if its query is not finite, or if none of the keys that it sees is.
    seen = _least_so_far(key_peaks) if options.causal else key_peaks.amin(2, keepdim=True)
    sizes, grouped = _peaks(q, 3).unflatten(1, (groups, -1)), out.unflatten(1, (groups, -1))
    rows = torch.maximum(sizes, seen.unsqueeze(2))
    if may_overflow:  # or if it came out as zeros, and even its least key's score can overflow
        reach = sizes * seen.unsqueeze(2) * (scale * q.shape[3])
        rows = torch.where(_peaks(grouped, 4) == 0, rows + reach, rows)
    if options.causal or keep is not None:  # and a column is not finite if one of its values is not
        grouped.addcmul_(rows.mul_(0), _peaks(v, 2).unsqueeze(2))
    else:
        grouped.add_(rows, alpha=0)
    return out


def _peaks(x: Tensor, axis: int) -> Tensor:
    """The largest magnitudes along an axis, or NaN."""
    return torch.linalg.vector_norm(x, math.inf, axis, keepdim=True)


def _least_so_far(column: Tensor) -> Tensor:
    # Only a last axis is scanned in parallel.
    return column.squeeze(3).cummin(2).values.unsqueeze(3)


def _added(keep: Tensor, q: Tensor) -> Tensor:
    return torch.where(keep, q.new_zeros(()), -math.inf)
