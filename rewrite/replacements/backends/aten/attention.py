"""`attention` on the kernels that PyTorch ships."""

from __future__ import annotations

from torch import Tensor

from rewrite.replacements.backends import heads
from rewrite.replacements.backends.aten import flash
from rewrite.replacements.backends.aten.blocked import blocked
from rewrite.replacements.operators.attention import OPERATOR, Attention, reference
from rewrite.replacements.operators.record import Plan
from rewrite.replacements.operators.scores import positions


def prepare(call: Attention) -> Plan:
    if call.sdpa:
        return OPERATOR.plan_of(call, reference)
    options = call.options

    def compute(given: heads.Heads) -> Tensor:
        # The fast path looks at the data, which on an accelerator would stall the host.
        out = flash.attempt(given, options) if given.q.is_cpu else None
        return blocked(given, positions(given.q, options), options) if out is None else out

    return heads.plan(call, compute)
