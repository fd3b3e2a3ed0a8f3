"""What the scores of attention mean, step by step."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.options import Options

# In half precision, a mask at least this negative swallows the score that it is added to.
SWALLOWS = -1000.0
HALVES = (torch.float16, torch.bfloat16)

Ties = tuple[bool, bool]
"""The operator's `split_ties` and `clamped_floor`, which change only gradients."""


class Heads(NamedTuple):
    """Attention's tensors, in the operator's order. All after v broadcast to the scores."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    keep: Tensor | None = None
    score_factor: Tensor | None = None
    weight_factor: Tensor | None = None
    sink: Tensor | None = None
    positions: Tensor | None = None
    """A column with the index of each query, if these are only some of the queries."""


def rounds_masks(dtype: torch.dtype, bias: Tensor | None, options: Options) -> bool:
    """Whether the chain adds a mask in half precision.

    Scores are kept in fp32 here, but a row hidden throughout by such a mask owes its weights to
    the chain's rounding, so that much is reproduced.
    """
    if dtype not in HALVES:
        return False
    return options.causal_bias != 0 if bias is None else bias.dtype == dtype


def products(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """`q @ k.mT * scale`, in the order that overflows only where the result does."""
    return (q * scale) @ k.mT if abs(scale) < 1 else q @ k.mT if scale == 1 else q @ k.mT * scale


def weights(scores: Tensor, given: Heads, options: Options, ties: Ties = (False, False)) -> Tensor:
    """Turn scaled scores into weights."""
    q, _, _, bias, keep, score_factor, weight_factor, sink, _ = given
    split_ties, clamped_floor = ties
    if options.cap is not None:
        scores = torch.tanh(scores / options.cap) * options.cap
    scores = _bounded(scores, options.low, options.high, split_ties)
    if score_factor is not None:
        scores = scores * score_factor
    if keep is not None:
        scores = torch.where(keep, scores, options.fill)
    if options.causal or options.causal_bias:
        future = torch.arange(scores.shape[-1], device=scores.device) > positions(given)
        if options.causal:
            scores = torch.where(future, options.fill, scores)
        if options.causal_bias:
            scores = scores + torch.where(future, scores.new_zeros(()) + options.causal_bias, 0)
    if bias is not None:
        scores = scores + bias
    if scores.dtype != q.dtype and rounds_masks(q.dtype, bias, options):
        scores = torch.where(scores < SWALLOWS, scores.to(q.dtype), scores)
    scores = _bounded(scores, options.floor, None, not clamped_floor)
    if sink is None:
        shares = _softmax(scores, options.safe)
    else:
        joined = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
        shares = _softmax(joined, options.safe)[..., :-1]
    return shares if weight_factor is None else shares * weight_factor


def _bounded(scores: Tensor, low: float | None, high: float | None, split_ties: bool) -> Tensor:
    """A score that equals a bound gets half a gradient from `maximum`, and not from `clamp`."""
    if not split_ties:
        return scores if low is None and high is None else scores.clamp(low, high)
    for bound, choose in ((low, torch.maximum), (high, torch.minimum)):
        scores = scores if bound is None else choose(scores, scores.new_full((), bound))
    return scores


def _softmax(scores: Tensor, safe: bool) -> Tensor:
    if not safe:
        return scores.softmax(-1)
    # Clearing the row first keeps NaN out of the gradient too.
    hidden = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(hidden, 0).softmax(-1).masked_fill(hidden, 0)


def positions(given: Heads) -> Tensor:
    if given.positions is not None:
        return given.positions
    return torch.arange(given.q.shape[-2], device=given.q.device)[:, None]
