"""The library path: every operator on the kernels that PyTorch ships, for any call and device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_args

from rewrite.replacements.backends.aten import attention, conv, linear, norms, rotary
from rewrite.replacements.operators.attention import Attention
from rewrite.replacements.operators.conv import Conv
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.norms import AnyNorm
from rewrite.replacements.operators.record import Implementation, Plan
from rewrite.replacements.operators.rotary import Rotary

_PLANNERS: dict[type, Callable[[Any], Plan]] = {
    Attention: attention.prepare,
    Conv: conv.prepare,
    Linear: linear.prepare,
    Rotary: rotary.prepare,
    **dict.fromkeys(get_args(AnyNorm), norms.prepare),
}

IMPLEMENTATION: Implementation[Any] = Implementation(
    "library",
    None,
    supports=lambda call: (None,),
    prepare=lambda call, config: _PLANNERS[type(call)](call),
)
