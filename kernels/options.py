"""The options of attention, as the operator and the kernels' launchers share them."""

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


NO_EXTRAS = Extras()
