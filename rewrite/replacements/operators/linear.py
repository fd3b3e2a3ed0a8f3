"""``rewrite::linear``: a matrix product with its bias, activation, gate, factor and residual."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.replacements.operators import activations, checks
from rewrite.replacements.operators.checks import BadArgument, surely
from rewrite.replacements.operators.record import Operator, lowered, promoted


class Linear(NamedTuple):
    """`activation(x @ weight.T + bias) * factor + residual`.

    If `gated`, the activated first half of the product is multiplied by its second half.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    activation: str = "none"
    factor: Tensor | None = None
    residual: Tensor | None = None
    gated: bool = False
    frozen: bool = False
    promote: bool = False
    slope: float = 0.01
    live: Tensor | None = None


def reference(call: Linear) -> Tensor:
    return after_product(F.linear(call.x, call.weight, call.bias), call)


def after_product(y: Tensor, call: Linear) -> Tensor:
    act, half = activations.chosen(call), call.weight.shape[0] // 2
    return _finish(act(y[..., :half]) * y[..., half:] if call.gated else act(y), call)


def _finish(y: Tensor, call: Linear) -> Tensor:
    if call.factor is not None:
        y = y * call.factor
    if call.residual is not None:
        y = y + call.residual
    return y.contiguous()


def shape(call: Linear) -> tuple[int, ...]:
    checks.floating("x", call.x, 1)
    checks.alike(call.x, weight=call.weight)
    return shape_with(call, call.weight.shape)


def shape_with(call: Linear, weight: Sequence[int]) -> tuple[int, ...]:
    """For a weight of this shape."""
    x = call.x
    activations.check(call.activation)
    *batch, width = x.shape
    if len(weight) != 2 or surely(weight[1] != width):
        raise BadArgument(f"weight has shape {list(weight)}, but must be [N, {width}]")
    features = weight[0]
    checks.alike(x, bias=call.bias)
    checks.per_feature(features, bias=call.bias)
    if call.gated and surely(features % 2 != 0):
        raise BadArgument(f"a gated weight needs an even number of rows, not {features}")
    sizes = (*batch, features // 2 if call.gated else features)
    checks.elementwise(x, sizes, factor=call.factor, residual=call.residual)
    return sizes


def under_autocast(device: str, call: Linear) -> Tensor:
    x, weight, bias = lowered(device, *call[:3])
    frozen = call.frozen and weight is call.weight  # a copy for one call is not worth packing
    if call.promote:
        y = promoted(torch.ops.rewrite.linear(x, weight, frozen=frozen), call.weight, call.bias)
        return after_product(y if call.bias is None else y + call.bias, call)
    low = call._replace(x=x, weight=weight, bias=bias, frozen=frozen)
    if all(operand is None or operand.dtype == x.dtype for operand in (low.factor, low.residual)):
        return torch.ops.rewrite.linear(*low)
    # Autocast lowers only the product; a wider factor or residual then widens the result.
    return _finish(torch.ops.rewrite.linear(*low._replace(factor=None, residual=None)), call)


OPERATOR = Operator(
    name="linear",
    call=Linear,
    reference=reference,
    shape=shape,
    axes=lambda call: "...K, {0}K, {0}, ...{0}, ...{0}, ...K -> ...{0}".format(
        "N" if call.gated else "n"
    ),
    sample=lambda t, b, n: Linear(t(b, n, 4), t(6, 4), t(6), "gelu", t(3), t(b, n, 3), True),
    autocast=under_autocast,
    kernels=("native", "triton"),
    hints=("live",),
)
