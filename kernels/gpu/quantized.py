"""Launch the matrix-product kernel on a weight of codes, and perhaps on an input of codes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.codes import FLOAT8, Quantizer
from rewrite.kernels.gpu import layout, linear, quantizer
from rewrite.kernels.gpu.chip import Chip
from rewrite.kernels.gpu.configs import LinearConfig, quantized_configs, unpacking_configs
from rewrite.kernels.gpu.device.codes import unpack
from rewrite.kernels.gpu.planner import Planner
from rewrite.kernels.gpu.specialization import BaseSpecialization

MAX_INTEGER_DEPTH = 2**15 - 1
"""A code less its zero is at most 256 in size, so this many products of two fit an int32."""
_UNPACKED_ROWS, _UNPACKED_DEPTH = 32, 128


@dataclass(frozen=True)
class Unpacking(BaseSpecialization):
    """The part of a `linear.Specialization` that says how codes become floats."""

    block_n: int
    block_k: int
    whole_steps: bool
    bits: int
    zeros: bool
    whole_groups: bool
    float8: str
    integer: bool = False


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
    fields: dict[str, Any] = dict(bits=bits if is_unsigned else 8, zeros=zeros is not None)
    step = _UNPACKED_DEPTH if config.unpacks else config.block_k
    fields |= dict(integer=integer, whole_groups=group == k or group % step == 0)
    if rounding:
        x, notes = quantizer.quantize(planner, x, x_scales, x_zeros, live, rounding, integer)
        has_zeros = x_zeros is not None or rounding.quantize == "asymmetric" or rounding.shift > 0
        fields |= dict(x_zeros=has_zeros, shift=128 * (is_unsigned and bits == 8))
    if weight.dtype in FLOAT8:
        fields["float8"], weight = str(weight.dtype).partition("_")[2], weight.view(torch.uint8)
    tables = [None if table is None else layout.dense(planner, table) for table in (scales, zeros)]
    options |= dict(config=config, live=live)
    if config.unpacks:
        weight = _unpacked(planner, layout.dense(planner, weight), tables, group, x, fields)
    else:
        options["coded"] = linear.Coded((*tables, notes), group, dtype, fields)
    return linear.linear(planner, x, weight, bias, factor, residual, **options)


def _unpacked(
    planner: Planner, codes: Tensor, tables: list[Any], group: int, x: Tensor, fields: Any
) -> Tensor:
    (n, width), k = codes.shape, x.shape[1]
    out = planner.empty((n, k), x.dtype)
    own = {name: fields.get(name, "") for name in ("bits", "zeros", "whole_groups", "float8")}
    spec = Unpacking(_UNPACKED_ROWS, _UNPACKED_DEPTH, k % _UNPACKED_DEPTH == 0, **own)
    tiles = layout.ceil_div(n, spec.block_n) * layout.ceil_div(k, spec.block_k)
    given = codes, *(out if table is None else table for table in tables)
    planner.launch(unpack, tiles, *given, width, group, n, k, out, spec, num_warps=4)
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


def shape_class(
    x: Tensor, weight: Tensor, *others: Tensor | None, **options: Any
) -> tuple[object, ...]:
    plain = linear.shape_class(x, weight, *others, **options)
    return *plain, x.shape[1], weight.dtype, *map(options.get, ("bits", "group", "rounding"))


def typical(
    x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, *others: Any, **options: Any
) -> tuple[Tensor | None, ...]:
    """Scales and zeros of x are made up too, so that the sample's codes span their range."""
    *epilogue, x_scales, x_zeros = others
    rows, noise = (
        samples.typical_rows(len(x), max(len(weight), x.shape[1])),
        samples.Noise(x.device),
    )
    sample = noise.like(x, (rows, x.shape[1]))
    epilogue[1:] = (noise.rows_like(matrix, rows) for matrix in epilogue[1:])
    if x_scales is not None:
        how = options["rounding"]
        x_scales = (noise.like(x_scales, (rows, 1)).abs() + 4) / (how.high - how.low)
        x_zeros = None if x_zeros is None else x_zeros.new_full((rows, 1), how.high // 2)
        if how.quantize == "codes":
            sample.div_(x_scales).round_()
    return sample, weight, scales, zeros, *epilogue, x_scales, x_zeros
