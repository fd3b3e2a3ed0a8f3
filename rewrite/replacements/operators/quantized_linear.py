"""``rewrite::quantized_linear``: a linear layer whose weight is stored as 8 or 4-bit integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.codes import unpacked
from rewrite.replacements.operators import checks, linear
from rewrite.replacements.operators.checks import fault, surely
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.record import Operator


class QuantizedLinear(NamedTuple):
    """`linear` with the weight `(codes - zeros) * scales`.

    `weight` is int8 `[N, K]`, or uint8 `[N, K / 2]` with two codes in a byte, the low half first.
    `scales` and `zeros` are `[N, G]`: each row is cut into G equal groups.
    """

    x: Tensor
    weight: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    bias: Tensor | None = None
    activation: str = "none"
    factor: Tensor | None = None
    residual: Tensor | None = None
    frozen: bool = False
    slope: float = 0.01
    live: Tensor | None = None

    def with_weight(self, weight: Tensor) -> Linear:
        epilogue = self.activation, self.factor, self.residual
        return Linear(self.x, weight, self.bias, *epilogue, slope=self.slope, live=self.live)


def dequantized(weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    codes = unpacked(weight)
    groups = scales.shape[1]
    grouped = codes.to(scales.dtype).unflatten(1, (groups, codes.shape[1] // groups))
    if zeros is not None:
        grouped = grouped - zeros.to(scales.dtype)[..., None]
    return (grouped * scales[..., None]).flatten(1)


def plain(call: QuantizedLinear) -> Linear:
    return call.with_weight(dequantized(call.weight, call.scales, call.zeros))


def shape(call: QuantizedLinear) -> tuple[int, ...]:
    name, x, weight, scales, zeros = OPERATOR.name, *call[:4]
    checks.floating(name, "x", x, 1)
    if weight.dtype not in (torch.int8, torch.uint8) or weight.dim() != 2:
        found = f"{weight.dtype} of rank {weight.dim()}"
        raise fault(name, f"weight must be a matrix of int8 or uint8, not {found}")
    checks.beside(name, "weight", weight, x)
    checks.alike(name, "scales", scales, x)
    features, depth = weight.shape[0], weight.shape[1] * (2 if weight.dtype == torch.uint8 else 1)
    groups = scales.shape[1] if scales.dim() == 2 else 1
    checks.sized(name, "scales", scales.shape, (features, groups))
    if surely(groups == 0) or surely(depth % groups != 0):
        raise fault(name, f"rows of {depth} codes do not make {groups} groups")
    if zeros is not None:
        if zeros.dtype != torch.int8:
            checks.alike(name, "zeros", zeros, x)
        checks.beside(name, "zeros", zeros, x)
        checks.sized(name, "zeros", zeros.shape, scales.shape)
    return linear.shape_with(call.with_weight(weight), (features, depth), name)


def _sample(t: Callable[..., Tensor], b: int, n: int) -> QuantizedLinear:
    codes, zeros = ((t(*shape) * 4).detach().to(torch.int8) for shape in ((6, 4), (6, 2)))
    scales = t(6, 2)
    return QuantizedLinear(t(b, n, 4), codes, scales, zeros, t(6), "gelu", t(6), t(b, n, 6))


OPERATOR: Operator[QuantizedLinear] = Operator(
    name="quantized_linear",
    call=QuantizedLinear,
    reference=lambda call: linear.reference(plain(call)),
    shape=shape,
    axes=lambda call: "...K, nC, nG, nG, n, ...n, ...n, ...K -> ...n",
    sample=_sample,
    autocast=lambda device, call: linear.under_autocast(device, plain(call)),
    kernels=("native", "triton"),
    hints=("live",),
)
