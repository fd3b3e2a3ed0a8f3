"""`attention` on the kernels that PyTorch ships."""

from __future__ import annotations

from torch import Tensor

from rewrite.replacements.backends import heads
from rewrite.replacements.backends.aten import blocked, flash, standard
from rewrite.replacements.operators.attention import OPERATOR, Attention, reference
from rewrite.replacements.operators.record import Plan
from rewrite.replacements.operators.scores import positions


def prepare(call: Attention) -> Plan:
    if call.sdpa:
        return OPERATOR.plan_of(call, reference)
    options, first, is_cpu = call.options, heads.rank_four(*call[:5]), call.q.is_cpu
    if call.q.is_cuda and standard.suits(first, options):
        return heads.plan(call, lambda given: standard.attend(given, options))
    chain = blocked.prepare(first, options, call.half_scores)

    def compute(given: heads.Heads) -> Tensor:
        # This looks at the data, which on an accelerator would stall the host.
        out = flash.attempt(given, options) if is_cpu else None
        return chain(given, positions(given.q, options)) if out is None else out

    return heads.plan(call, compute)
