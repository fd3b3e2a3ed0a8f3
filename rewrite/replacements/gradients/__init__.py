"""How the operators with a matrix product run when they record gradients.

The others are cheap, and are computed again on the way back. These keep what they need instead.
"""

from collections.abc import Callable
from typing import Any

from rewrite.replacements.gradients import attention, layers

RECORDING: dict[str, Callable[[Any], Any]] = {
    "attention": attention.recorded,
    "linear": layers.recorded_linear,
    "quantized_linear": layers.recorded_quantized,
    "conv": layers.recorded_conv,
}
