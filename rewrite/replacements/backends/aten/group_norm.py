"""`group_norm` on PyTorch's kernel, with the activation in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rewrite.replacements.backends.aten.activations import IN_PLACE, in_range
from rewrite.replacements.backends.aten.norms import without_overflow
from rewrite.replacements.operators.activations import chosen
from rewrite.replacements.operators.group_norm import OPERATOR, GroupNorm, laid_out
from rewrite.replacements.operators.record import Plan


def prepare(call: GroupNorm) -> Plan:
    activate, groups, (batch, channels) = chosen(call, IN_PLACE), call.groups, call.x.shape[:2]
    sizes = batch, channels, call.x[0, 0].numel(), groups

    def standardized(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
        # Channels last, PyTorch's kernel would take E[x²] - E[x]², which cancels.
        weight, bias = (None if term is None else term.contiguous() for term in (weight, bias))
        y, _, scales = torch.native_group_norm(x.contiguous(), weight, bias, *sizes, eps)
        return y, scales

    def compute(call: GroupNorm) -> Tensor:
        y = without_overflow(standardized, call.x, call.weight, call.bias, call.eps)
        return laid_out(activate(y), call)

    return in_range(OPERATOR, call, OPERATOR.plan_of(call, compute))
