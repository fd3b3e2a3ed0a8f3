"""`attention` on the kernels that PyTorch ships."""

from __future__ import annotations

from torch import Tensor

from rewrite.kernels.options import NO_EXTRAS
from rewrite.replacements.backends import heads
from rewrite.replacements.backends.aten import blocked, flash, standard
from rewrite.replacements.operators.attention import OPERATOR, Attention, reference
from rewrite.replacements.operators.record import Plan
from rewrite.replacements.operators.scores import positions


def prepare(call: Attention) -> Plan:
    if call.sdpa:
        return OPERATOR.plan_of(call, reference)
    options, first, is_cpu = call.options, heads.rank_four(*call[:5]), call.q.is_cpu
    chain = blocked.prepare(first, options, call.half_scores)

    def with_extras(given: heads.Heads, *extras: Tensor | None) -> Tensor:
        return chain(given, positions(given.q, options), heads.extras_of_rank_four(*extras))

    if any(x is not None for x in call.extras):  # PyTorch's kernels have none of these
        return heads.plan(call, with_extras)
    if call.q.is_cuda and standard.suits(first, options):
        return heads.plan(call, lambda given, *_: standard.attend(given, options))

    def compute(given: heads.Heads, *_: None) -> Tensor:
        # This looks at the data, which on an accelerator would stall the host.
        out = flash.attempt(given, options) if is_cpu else None
        return chain(given, positions(given.q, options), NO_EXTRAS) if out is None else out

    return heads.plan(call, compute)
