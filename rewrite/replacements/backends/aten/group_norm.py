"""`group_norm` on PyTorch's kernel, with the activation in place."""

from __future__ import annotations

from torch import Tensor

from rewrite.replacements.backends.aten.activations import IN_PLACE, in_range
from rewrite.replacements.operators.activations import chosen
from rewrite.replacements.operators.group_norm import OPERATOR, GroupNorm, laid_out, normalized
from rewrite.replacements.operators.record import Plan


def prepare(call: GroupNorm) -> Plan:
    activate = chosen(call, IN_PLACE)

    def compute(call: GroupNorm) -> Tensor:
        return laid_out(activate(normalized(call)), call)

    return in_range(OPERATOR, call, OPERATOR.plan_of(call, compute))
