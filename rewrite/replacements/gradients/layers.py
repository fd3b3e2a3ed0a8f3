"""Linear and convolution layers that record gradients. Autograd does the epilogue."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rewrite.compat.dispatch import without_autocast
from rewrite.replacements.operators import conv, linear, quantized_linear
from rewrite.replacements.operators.conv import Conv
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.quantized_linear import QuantizedLinear

# Autograd keeps their results, which the program is free to overwrite.
_KEPT = ("relu", "sigmoid", "tanh")


class _Product(torch.autograd.Function):
    """`x @ weight.T + bias + residual`, on the fused kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, residual: Any, frozen: bool) -> Any:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)
        ctx.shapes = [None if term is None else term.shape for term in (bias, residual)]
        return torch.ops.rewrite.linear(x, weight, bias, residual=residual, frozen=frozen).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        added = zip(ctx.shapes, ctx.needs_input_grad[2:], strict=False)
        with without_autocast():
            return (
                None if weight is None else grad @ weight,
                None if x is None else _rows(grad).T @ _rows(x),
                *(grad.sum_to_size(shape) if needed else None for shape, needed in added),
                None,
            )


def _rows(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).flatten(0, -2)


def recorded_linear(call: Linear) -> Tensor:
    linear.shape(call)
    if call.activation == "none" and call.factor is None and not call.gated:
        return _Product.apply(*call[:3], call.residual, call.frozen)
    y = linear.after_product(_Product.apply(*call[:3], None, call.frozen), call)
    is_last = call.factor is None and call.residual is None and not call.gated
    return y.clone() if is_last and call.activation in _KEPT else y


def recorded_quantized(call: QuantizedLinear) -> Tensor:
    quantized_linear.shape(call)
    return recorded_linear(quantized_linear.plain(call))


def recorded_conv(call: Conv) -> Tensor:
    conv.shape(call)
    y = conv.reference(call)
    return y.clone() if call.activation in _KEPT else y
