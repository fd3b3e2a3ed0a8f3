"""Layers that record gradients. Autograd does what comes after a product, or before a norm."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewrite.compat.dispatch import never_compiled, without_autocast
from rewrite.replacements.operators import conv, experts, linear, quantized_linear
from rewrite.replacements.operators.conv import Conv
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.norms import AddLayerNorm, AddRmsNorm
from rewrite.replacements.operators.quantized_linear import QuantizedLinear

# Autograd keeps their results, which the program is free to overwrite.
_KEPT = ("relu", "sigmoid", "tanh")


def _product(x: Tensor, weight: Tensor, bias: Any, residual: Any, frozen: bool) -> Tensor:
    """`x @ weight.T + bias + residual`, on the fused kernel.

    A checkpoint computes again only until all is saved, so the operands are saved first.
    """
    run = partial(torch.ops.rewrite.linear, x, weight, bias, residual=residual, frozen=frozen)
    return _Value.apply(_Operands.apply(x, weight, bias, residual), run)


class _Value(torch.autograd.Function):
    """The result of `run`, with the history of a tensor of its shape."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, run: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return run().detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class _Operands(torch.autograd.Function):
    """The history of a product, without its values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, residual: Any) -> Tensor:
        needs = ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)
        ctx.shapes = [None if term is None else term.shape for term in (bias, residual)]
        return x.new_empty(()).expand(*x.shape[:-1], weight.shape[0])

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        x, weight = ctx.saved_tensors
        added = zip(ctx.shapes, ctx.needs_input_grad[2:], strict=False)
        with without_autocast():
            return (
                None if weight is None else grad @ weight,
                None if x is None else _rows(grad).t() @ _rows(x),
                *(grad.sum_to_size(shape) if needed else None for shape, needed in added),
            )


def _rows(x: Tensor) -> Tensor:
    """Batched gradients know `reshape`, and not `flatten`."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def recorded_linear(call: Linear) -> Tensor:
    if call.x.dim() > 2:  # PyTorch keeps such a copy, and so lets the program overwrite `x`
        call = call._replace(x=call.x.contiguous())
    if call.activation == "none" and call.factor is None and not call.gated:
        return _product(*call[:3], call.residual, call.frozen)
    y = linear.after_product(_product(*call[:3], None, call.frozen), call)
    is_last = call.factor is None and call.residual is None and not call.gated
    return y.clone() if is_last and call.activation in _KEPT else y


def recorded_quantized(call: QuantizedLinear) -> Tensor:
    return recorded_linear(quantized_linear.plain(call))


def recorded_experts(call: experts.Experts) -> Tensor:
    with without_autocast():
        return experts.reference(call)


def recorded_conv(call: Conv) -> Tensor:
    y = conv.reference(call)
    return y.clone() if call.activation in _KEPT else y


def recorded_sum_and_norm(call: AddRmsNorm | AddLayerNorm) -> tuple[Tensor, Tensor]:
    """In two steps, since a caller who asks for the sum's gradient wants the norm's share too."""
    norm = torch.ops.rewrite.rms_norm if type(call) is AddRmsNorm else torch.ops.rewrite.layer_norm
    total = (call.x + call.residual).contiguous()
    return norm(total, *call[2:]), total
