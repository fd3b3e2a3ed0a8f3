"""Attention's arguments as PyTorch's kernels and the Triton ones take them."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

from torch import Tensor

from rewrite.replacements.operators.attention import lifted
from rewrite.replacements.operators.scores import Heads


def rank_four(given: Heads, derived: Any = operator.call) -> Heads:
    """All of rank 4, and with one batch and one count of heads for the keys and the values.

    Only views, but for the step that goes through `derived(function, tensor)`.
    """
    q, k, v = (lifted(x, 4) for x in given[:3])
    masks = (None if mask is None else lifted(mask, 4) for mask in given[3:])
    spread = partial(_spread, q.shape[0], math.lcm(k.shape[1], v.shape[1]))
    return Heads(q, derived(spread, k), derived(spread, v), *masks)


def _spread(batch: int, groups: int, x: Tensor) -> Tensor:
    have_batch, have_groups, _, _ = x.shape
    if have_groups not in (1, groups):
        x = x.repeat_interleave(groups // have_groups, 1)  # k and v are grouped differently
    return x if (have_batch, have_groups) == (batch, groups) else x.expand(batch, groups, -1, -1)
