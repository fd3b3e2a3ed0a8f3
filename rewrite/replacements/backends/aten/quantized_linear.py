"""`quantized_linear` on PyTorch's kernels, which need the weight as floats for each call."""

from __future__ import annotations

from rewrite.replacements.backends.aten.activations import in_range
from rewrite.replacements.operators.quantized_linear import OPERATOR, QuantizedLinear
from rewrite.replacements.operators.record import Plan


def prepare(call: QuantizedLinear) -> Plan:
    return in_range(OPERATOR, call, OPERATOR.plan_of(call, OPERATOR.reference))
