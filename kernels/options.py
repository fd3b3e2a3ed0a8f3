"""Options and numbers that the operators and the kernels of every device share."""

import math
from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    """The scalars that take the product of a query and a key to its weight."""

    fill: float
    scale: float
    causal: bool
    causal_bias: float
    cap: float | None
    low: float | None
    high: float | None
    floor: float | None
    safe: bool


class Extras(NamedTuple):
    """The rarer tensors of attention. Each broadcasts to the scores; `sink` to one column."""

    score_factor: Tensor | None = None
    weight_factor: Tensor | None = None
    sink: Tensor | None = None

    @property
    def has_factor(self) -> bool:
        return self.score_factor is not None or self.weight_factor is not None


SHRINK = 2.0**-80
"""A norm takes a row whose variance overflows float32 again, times this and with `TINY` for eps."""
TINY = 2.0**-126


def query_scale(scale: float) -> float:
    """The power of two that queries take of `scale`, so that only a score's own size overflows."""
    return 2.0 ** max(min(math.frexp(scale)[1] - 1, 0), -126)
