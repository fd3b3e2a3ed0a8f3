"""`quantized_linear` on PyTorch's kernels. Most calls need the weight as floats each time."""

from __future__ import annotations

import torch
from torch import Tensor

from rewrite.compat.kernels import has_vnni, int_mm
from rewrite.replacements.backends.aten.activations import in_range
from rewrite.replacements.operators import linear
from rewrite.replacements.operators.quantized_linear import (
    OPERATOR,
    QuantizedLinear,
    quantized_input,
)
from rewrite.replacements.operators.record import Plan

_MAX_DEPTH = 1 << 16  # so that no sum overflows


def prepare(call: QuantizedLinear) -> Plan:
    compute = _on_integers if multiplies_integers(call) else OPERATOR.reference
    return in_range(OPERATOR, call, OPERATOR.plan_of(call, compute))


def multiplies_integers(call: QuantizedLinear) -> bool:
    """Whether oneDNN's product of int8 can take a call. It uses AMX, and saturates without VNNI."""
    is_plain = call.weight.dtype == torch.int8 and call.scales.shape[1] == 1 and call.zeros is None
    # It misreads the strides of an axis of size 1.
    is_dense = call.weight.is_contiguous() and min(call.weight.shape) > 1
    fits = is_dense and call.x.is_cpu and call.x.shape[-1] <= _MAX_DEPTH
    return bool(call.quantize != "none" and is_plain and fits and has_vnni())


def _on_integers(call: QuantizedLinear) -> Tensor:
    (codes, scales, zeros), shift = quantized_input(call), call.quantizer.shift
    rows = (codes - shift).to(torch.int8).flatten().view(-1, codes.shape[-1])
    y = int_mm(rows, call.weight.T).view(*codes.shape[:-1], -1)
    if zeros is not None or shift:
        y = y - ((0 if zeros is None else zeros.long()) - shift) * call.weight.sum(1)
    scales = scales if zeros is None else scales + 0 * zeros  # `long` has lost a NaN
    y = y.to(scales.dtype).mul_(scales).mul_(call.scales.T[0])
    y = (y if call.bias is None else y.add_(call.bias)).to(call.x.dtype)
    return linear.after_product(y, call.with_operands(call.x, call.weight))
