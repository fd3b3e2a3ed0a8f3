"""Attention's arguments as PyTorch's kernels and the Triton ones take them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rewrite.kernels.options import Extras
from rewrite.replacements.operators.attention import Attention, laid_out, lifted
from rewrite.replacements.operators.record import Plan


class Heads(NamedTuple):
    """Attention's tensors, all of rank 4. Keys and values have one batch and one count of heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    keep: Tensor | None


def rank_four(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keep: Tensor | None,
    derived: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor] = operator.call,
) -> Heads:
    """Only views, but for the step that goes through `derived(function, tensor)`."""
    q, k, v = lifted(q, 4), lifted(k, 4), lifted(v, 4)
    spread = partial(_spread, q.shape[0], math.lcm(k.shape[1], v.shape[1]))
    masks = (None if mask is None else lifted(mask, 4) for mask in (bias, keep))
    return Heads(q, derived(spread, k), derived(spread, v), *masks)


def _spread(batch: int, groups: int, x: Tensor) -> Tensor:
    have_batch, have_groups, _, _ = x.shape
    if have_groups not in (1, groups):
        x = x.repeat_interleave(groups // have_groups, 1)  # k and v are grouped differently
    return x if (have_batch, have_groups) == (batch, groups) else x.expand(batch, groups, -1, -1)


def extras_of_rank_four(*extras: Tensor | None) -> Extras:
    return Extras(*(None if x is None else lifted(x, 4) for x in extras))


def plan(call: Attention, compute: Callable[..., Tensor]) -> Plan:
    """The plan from a function of `Heads`, and of the call's `Extras` one by one."""
    shape, token_major = (*call.q.shape[:-1], call.v.shape[-1]), call.token_major
    arranged: Any = Heads if all(map(operator.is_, rank_four(*call[:5]), call)) else rank_four

    def run(*tensors: Any) -> Tensor:
        out = compute(arranged(*tensors[:5]), *tensors[5:-1])
        return laid_out(out if len(shape) == 4 else out.view(shape), token_major)

    return run
