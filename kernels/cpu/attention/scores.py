"""From the product of a query and a key to its score: what both attention kernels share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import exp, tanh
from rewrite.kernels.cpu.jit.memory import rounded
from rewrite.kernels.cpu.jit.values import Real, Test
from rewrite.kernels.options import query_scale

MIN_ROOM = 64
KEYS = 96
"""Keys in a block."""


class Steps(NamedTuple):
    """The steps from a product to a score, in their order. Each default changes nothing."""

    scale: float = 1.0
    cap: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    keep_adds: bool = False
    """Whether a score that is not kept has `fill` added to it. If not, `fill` replaces it."""
    causal: bool = False
    fill: float = -math.inf
    causal_bias: float = 0.0
    swallows: float = -math.inf
    """After the bias, a score below this is rounded to the dtype of the queries."""
    floor: float = -math.inf
    safe: bool = False


class Options(NamedTuple):
    """What attention is built for, besides the dtypes of its operands."""

    room: int
    """A power of two that no head is wider than."""
    dense: bool = True
    """Whether every last stride is 1."""
    capped: bool = False


def describe(steps: Steps, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
    """The numbers of `Problem`."""
    (_, heads, queries, width), q_scale = q.shape, query_scale(steps.scale)
    bounds = ("cap", "low", "high", "swallows", "floor")
    return dict(
        steps._replace(scale=steps.scale / q_scale)._asdict(),
        q_scale=q_scale,
        **dict(heads=heads, queries=queries, keys=k.shape[2], width=width, v_width=v.shape[3]),
        **dict(k_ratio=heads // k.shape[1], v_ratio=heads // v.shape[1]),
        triangular=steps.causal or steps.causal_bias != 0,
        bounded=any(getattr(steps, name) != getattr(Steps(), name) for name in bounds),
    )


class Problem:
    """Declares the operands, which are expanded to rank 4, their sizes, and the steps."""

    def __init__(self, k: Builder, spec: Options) -> None:
        self.builder, self.spec = k, spec
        self.q, self.k, self.v, self.bias, self.keep = k.tensors("q k v bias? keep?", 4, spec.dense)
        extras = k.tensors("score_factor? weight_factor? sink?", 4, spec.dense)
        self.score_factor, self.weight_factor, self.sink = extras
        self.heads, self.queries, self.keys = k.integers("heads queries keys")
        self.width, self.v_width = k.integers("width v_width")
        self.k_ratio, self.v_ratio = k.integers("k_ratio v_ratio")
        self.q_scale, self.scale = k.reals("q_scale scale")
        self._fill, self._causal_bias = k.reals("fill causal_bias")
        self._cap, self._low, self._high = k.reals("cap low high")
        self._swallows, self._floor = k.reals("swallows floor")
        self._keep_adds, self._causal, self._safe = k.tests("keep_adds causal safe")
        # Whether a score's place matters, and whether it may change though no mask touches it.
        self.is_triangular, self.is_bounded = k.tests("triangular bounded")

    def score(
        self,
        s: Real,
        kept: Test | None,
        future: Test,
        bias: Real | None,
        factor: Real | None = None,
    ) -> Real:
        """The steps after the scale. With no factor, it never falls as `s` or `bias` rises."""
        if self.spec.capped:
            s = tanh(s / self._cap) * self._cap
        s = s.at_least(self._low).at_most(self._high)
        if factor is not None:
            s *= factor
        if kept is not None:
            s = kept.choose(s, self._keep_adds.choose(s, 0.0) + self._fill)
        s = future.choose(self._causal.choose(self._fill, s) + self._causal_bias, s)
        if bias is not None:
            s += bias
        if self.q.dtype != torch.float32:
            s = (s < self._swallows).choose(rounded(s, self.q.dtype), s)
        return s.at_least(self._floor)

    def over(self, total: Real, most: Real, sink: Real | None) -> Real:
        """One over a row's sum of weights. For a row that is all -inf, 1 if safe and else NaN.

        `total` is the sum of the keys' weights, if a score of `most` weighs 1.
        """
        shrink = total.like(1.0)
        if sink is not None:
            top = origin(most.at_least(sink))
            shrink = exp(most - top)
            total = total.fma(shrink, exp(sink - top))
        empty = self._safe.choose(total.like(1.0), math.nan)
        return total.equals(0.0).choose(empty, shrink / total)


def origin(most: Real) -> Real:
    """What to subtract from scores up to `most`. Where all are -inf, -inf would give NaN."""
    return most.equals(-math.inf).choose(most.like(0.0), most)
