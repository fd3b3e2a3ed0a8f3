"""Launch the matrix-product kernel on a weight of codes, and perhaps on an input of codes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.codes import FLOAT8, Quantizer
from rewrite.kernels.gpu import layout, linear, quantizer
from rewrite.kernels.gpu.chip import Chip
from rewrite.kernels.gpu.configs import LinearConfig, quantized_configs, unpacking_configs
from rewrite.kernels.gpu.device.codes import unpack
from rewrite.kernels.gpu.planner import Planner, Specialization

MAX_INTEGER_DEPTH = 2**15 - 1
"""A code less its zero is at most 256 in size, so this many products of two fit an int32."""
_UNPACKED_ROWS, _UNPACKED_DEPTH = 32, 128


def quantized_linear(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    x_scales: Tensor | None = None,
    x_zeros: Tensor | None = None,
    *,
    bits: int = 4,
    group: int = 0,
    rounding: Quantizer | None = None,
    config: LinearConfig | None = None,
    live: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`linear` with the weight `(codes - zeros) * scales`. For the codes, see `kernels.codes`.

    `rounding` says how x is first made into codes. `x_scales` and `x_zeros` are `[M, 1]`.
    """
    config = config or configs(planner.chip, x, weight, scales, rounding=rounding)[0]
    k, dtype, notes = x.shape[1], x.dtype, None
    integer, is_unsigned = _is_integer(x, weight, scales, rounding), weight.dtype == torch.uint8
    group = min(group, k) or k // scales.shape[-1]
    step = _UNPACKED_DEPTH if config.unpacks else config.block_k
    spec = Specialization(
        bits=bits if is_unsigned else 8,
        float8=str(weight.dtype).partition("_")[2],
        whole_groups=group == k or group % step == 0,  # each step along k lies in one group
        integer=integer,  # x is int8 codes, which are multiplied by the weight's less `shift`
    )
    if rounding:
        x, notes = quantizer.quantize(planner, x, x_scales, x_zeros, live, rounding, integer)
        has_zeros = x_zeros is not None or rounding.quantize == "asymmetric" or rounding.shift > 0
        spec.update(x_zeros=has_zeros, shift=128 * (is_unsigned and bits == 8))
    weight = layout.dense(planner, weight.view(torch.uint8) if spec.float8 else weight)
    coding = weight.shape[-1], layout.dense(planner, scales), layout.dense(planner, zeros), group
    options |= dict(config=config, live=live)
    if config.unpacks:
        weight = _unpacked(planner, weight, coding, x, spec)
    else:
        options["coded"] = linear.Coded(coding, notes, dtype, spec)
    return linear.linear(planner, x, weight, bias, factor, residual, **options)


def _unpacked(
    planner: Planner, codes: Tensor, coding: tuple[Any, ...], x: Tensor, spec: Specialization
) -> Tensor:
    n, k, rows, depth = len(codes), x.shape[1], _UNPACKED_ROWS, _UNPACKED_DEPTH
    out = planner.empty((n, k), x.dtype)
    spec = Specialization(spec, block_n=rows, block_k=depth, whole_steps=k % depth == 0)
    tiles = layout.ceil_div(n, rows) * layout.ceil_div(k, depth)
    planner.launch(unpack, tiles, codes, *coding, n, k, out, spec, num_warps=4)
    return out


def _is_integer(x: Tensor, weight: Tensor, scales: Tensor, rounding: Quantizer | None) -> bool:
    """Whether codes are multiplied by codes. If not, both sides are made floats first."""
    is_plain = weight.dtype not in FLOAT8 and scales.shape[1] == 1
    return rounding is not None and is_plain and x.shape[1] <= MAX_INTEGER_DEPTH


def configs(
    chip: Chip, x: Tensor, weight: Tensor, scales: Tensor, *others: Tensor | None, **options: Any
) -> tuple[LinearConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    integer = _is_integer(x, weight, scales, options.get("rounding"))
    skinny = len(x) <= linear.MAX_SKINNY_ROWS
    own = quantized_configs(chip.family, skinny, integer)
    may_unpack = not (skinny or integer or x.shape[1] % 16)
    return own + unpacking_configs(chip.family, x.itemsize) * may_unpack
