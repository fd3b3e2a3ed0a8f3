"""How the operators with a matrix product, or with two results, run when they record gradients.

The others are cheap, and are computed again in the backward pass.
"""

from collections.abc import Callable
from typing import Any

from rewrite.replacements.gradients import attention, layers, no_gradient  # noqa: F401

RECORDING: dict[str, Callable[[Any], Any]] = {
    "attention": attention.recorded,
    "linear": layers.recorded_linear,
    "quantized_linear": layers.recorded_quantized,
    "experts": layers.recorded_experts,
    "conv": layers.recorded_conv,
    "add_rms_norm": layers.recorded_sum_and_norm,
    "add_layer_norm": layers.recorded_sum_and_norm,
}
