"""`experts` on PyTorch's kernels: a product for each expert that has rows."""

from __future__ import annotations

from rewrite.replacements.backends.aten.activations import in_range
from rewrite.replacements.operators.experts import OPERATOR, Experts
from rewrite.replacements.operators.record import Plan


def prepare(call: Experts) -> Plan:
    return in_range(OPERATOR, call, OPERATOR.plan_of(call, OPERATOR.reference))
