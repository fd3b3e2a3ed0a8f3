"""The options of attention, as the operator and the kernels' launchers share them."""

from typing import NamedTuple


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
