"""`attention` on the kernels that PyTorch ships."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from rewrite.replacements.backends.aten import blocked, flash, standard
from rewrite.replacements.backends.heads import rank_four
from rewrite.replacements.operators.attention import OPERATOR, Attention, laid_out, reference
from rewrite.replacements.operators.record import Plan
from rewrite.replacements.operators.scores import Heads


def prepare(call: Attention) -> Plan:
    if call.sdpa:
        return OPERATOR.plan_of(call, reference)
    options, shape = call.options, (*call.q.shape[:-1], call.v.shape[-1])
    token_major = call.token_major  # a plan must not keep the call's tensors
    first = rank_four(own := Heads(*call[:5], *call.extras))
    is_arranged = all(map(operator.is_, first, own))
    has_extras = any(x is not None for x in call.extras)  # PyTorch's kernels have none of these
    is_standard = call.q.is_cuda and not has_extras and standard.suits(first, options)
    may_flash = call.q.is_cpu and not has_extras  # its look at the data would stall an accelerator
    chain = blocked.prepare(first, options, call.half_scores)

    def run(*tensors: Any) -> Tensor:
        given = Heads(*tensors[:8])
        given = given if is_arranged else rank_four(given)
        out = flash.attempt(given, options) if may_flash else None
        if out is None:
            out = standard.attend(given, options) if is_standard else chain(given)
        return laid_out(out if len(shape) == 4 else out.view(shape), token_major)

    return run
