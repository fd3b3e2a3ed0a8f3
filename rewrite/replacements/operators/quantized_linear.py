"""``rewrite::quantized_linear``: a linear layer whose weight, and perhaps whose input, is codes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels import codes
from rewrite.kernels.codes import DYNAMIC, Quantizer
from rewrite.replacements.operators import checks, linear
from rewrite.replacements.operators.checks import BadArgument, surely
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.record import Operator, promoted


class QuantizedLinear(NamedTuple):
    """`linear` with the weight `(codes - zeros) * scales`.

    `weight` is int8 or float8 `[N, K]`, or uint8 with `bits` for each code, the low ones first.
    `scales` and `zeros` are `[N, G]`: a row has G equal groups, or else groups of `group` codes.

    `quantize` says how x is first rounded to codes from `low` to `high`: not at all ("none"), by
    `x_scales` and `x_zeros` ("given"), or by its own range ("symmetric", "asymmetric"). With
    "codes", x holds the codes already.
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
    gated: bool = False
    bits: int = 4
    group: int = 0
    quantize: str = "none"
    x_scales: Tensor | None = None
    x_zeros: Tensor | None = None
    low: int = -128
    high: int = 127
    per_row: bool = True
    divide: bool = False
    eps: float = 0.0

    def with_operands(self, x: Tensor, weight: Tensor) -> Linear:
        epilogue = self.activation, self.factor, self.residual, self.gated
        return Linear(x, weight, self.bias, *epilogue, slope=self.slope, live=self.live)

    @property
    def code_bits(self) -> int:
        return self.bits if self.weight.dtype == torch.uint8 else 8

    @property
    def group_size(self) -> int:
        return self.group or self.x.shape[-1] // self.scales.shape[1]

    @property
    def quantizer(self) -> Quantizer:
        return Quantizer(*(getattr(self, name) for name in Quantizer._fields))

    @property
    def mixes_rows(self) -> bool:
        return self.quantize in DYNAMIC and not self.per_row


def dequantized(call: QuantizedLinear) -> Tensor:
    depth, scales = call.x.shape[-1], promoted(call.scales, call.x)
    each, groups = codes.unpacked(call.weight, call.bits, depth).to(scales.dtype), scales.shape[1]
    if spare := groups * call.group_size - depth:
        each = torch.nn.functional.pad(each, [0, spare])
    grouped = each.unflatten(1, (groups, call.group_size))
    if call.zeros is not None:
        grouped = grouped - call.zeros.to(scales.dtype)[..., None]
    return (grouped * scales[..., None]).flatten(1)[:, :depth].to(call.x.dtype)


def _own_range(call: QuantizedLinear) -> tuple[Tensor, Tensor | None]:
    x, axes = call.x, [-1] if call.per_row else list(range(call.x.dim()))
    x = x if x.numel() else x.new_zeros([1] * x.dim())
    below, above = -x.amin(axes, True).clamp(max=0), x.amax(axes, True).clamp(min=0)
    if call.quantize == "symmetric":
        return (below.maximum(above) / ((call.high - call.low) / 2)).clamp(min=call.eps), None
    scales = ((above + below) / (call.high - call.low)).clamp(min=call.eps)
    return scales, (call.low + (below / scales).round()).clamp(max=call.high)


def quantized_input(call: QuantizedLinear) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes of x as floats, their scales, and their zeros."""
    wide = torch.promote_types(call.x.dtype, torch.float32)
    pair = _own_range(call) if call.quantize in DYNAMIC else (call.x_scales, call.x_zeros)
    y, scales, zeros = (None if t is None else t.to(wide) for t in (call.x, *pair))
    assert y is not None and scales is not None
    zeros = zeros if zeros is None else zeros.detach().round()
    if call.quantize != "codes":
        y = (y / scales if call.divide else y * scales.reciprocal()).round()
        y = y if zeros is None else y + zeros
    return y.detach().clamp(call.low, call.high).trunc().nan_to_num(0.0), scales, zeros


def plain(call: QuantizedLinear) -> Linear:
    x = call.x
    if call.quantize != "none":
        y, scales, zeros = quantized_input(call)
        x = ((y if zeros is None else y - zeros) * scales).to(x.dtype)
    return call.with_operands(x, dequantized(call))


def shape(call: QuantizedLinear) -> tuple[int, ...]:
    x, weight, scales, zeros = call[:4]
    checks.floating("x", x, 1)
    if weight.dtype not in codes.DTYPES or weight.dim() != 2:
        found = f"{weight.dtype} of rank {weight.dim()}"
        raise BadArgument(f"weight must be a matrix of int8, uint8 or float8, not {found}")
    if call.bits not in codes.BITS:
        raise BadArgument(f"bits must be 1, 2, 4 or 8, not {call.bits}")
    features, depth, per_byte = weight.shape[0], x.shape[-1], 8 // call.code_bits
    checks.sized("weight", weight.shape, (features, (depth + per_byte - 1) // per_byte))
    groups = scales.shape[1] if scales.dim() == 2 else 1
    if call.group > 0:
        groups = (depth + call.group - 1) // call.group
    elif call.group or surely(groups == 0) or surely(depth % groups != 0):
        wanted = f"groups of {call.group}" if call.group else f"{groups} groups"
        raise BadArgument(f"rows of {depth} codes do not make {wanted}")
    for name, table in (("scales", scales), ("zeros", zeros)):
        if table is not None:
            _check_table(name, table, x)
            checks.sized(name, table.shape, (features, groups))
    _check_quantizer(call)
    return linear.shape_with(call.with_operands(x, weight), (features, depth))


def _check_table(name: str, table: Tensor, x: Tensor) -> None:
    is_code = name.endswith("zeros") and table.dtype in (torch.int8, torch.uint8)
    if not is_code and table.dtype not in (x.dtype, torch.float32, torch.float16, torch.bfloat16):
        raise BadArgument(f"{name} cannot be {table.dtype} beside an x of {x.dtype}")


def _check_quantizer(call: QuantizedLinear) -> None:
    scheme, low, high = call.quantizer[:3]
    if scheme not in codes.SCHEMES:
        raise BadArgument(f"quantize must be one of {', '.join(codes.SCHEMES)}, not {scheme!r}")
    if not (-128 <= low <= 0 < high <= 127 or 0 == low < high <= 255):
        raise BadArgument(f"codes from {low} to {high} must include 0, and fit int8 or uint8")
    takes = scheme in ("given", "codes")
    if takes != (call.x_scales is not None) or (call.x_zeros is not None and not takes):
        message = 'x_scales and x_zeros are for quantize="given" or "codes", which need scales'
        raise BadArgument(message)
    for name, table in (("x_scales", call.x_scales), ("x_zeros", call.x_zeros)):
        if table is not None:
            _check_table(name, table, call.x)
            checks.broadcasts(name, table.shape, (*call.x.shape[:-1], 1))


def _under_autocast(device: str, call: QuantizedLinear) -> Tensor:
    if call.quantize == "none":
        return linear.under_autocast(device, plain(call))
    # A product of integers is not lowered. Its operands may have been.
    floats = {name: getattr(call, name) for name in ("x", "bias", "factor", "residual")}
    wide: Any = {
        name: x if x is None else promoted(x, *floats.values()) for name, x in floats.items()
    }
    return torch.ops.rewrite.quantized_linear(*call._replace(**wide))


def _axes(call: QuantizedLinear) -> str | None:
    terms = "...K, {0}C, {0}G, {0}G, {0}, ...{0}, ...{0}, ...K, ...K, ...K -> ...{0}"
    return None if call.mixes_rows else terms.format("N" if call.gated else "n")


def _sample(t: Callable[..., Tensor], b: int, n: int) -> QuantizedLinear:
    weight, zeros = ((t(*shape) * 4).detach().to(torch.int8) for shape in ((6, 4), (6, 2)))
    scales = t(6, 2)
    return QuantizedLinear(t(b, n, 4), weight, scales, zeros, t(6), "gelu", t(6), t(b, n, 6))


OPERATOR: Operator[QuantizedLinear] = Operator(
    name="quantized_linear",
    call=QuantizedLinear,
    reference=lambda call: linear.reference(plain(call)),
    shape=shape,
    axes=_axes,
    sample=_sample,
    autocast=_under_autocast,
    kernels=("native", "triton"),
    hints=("live",),
)
