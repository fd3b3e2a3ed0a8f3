"""Launch the matrix-product kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.chip import Chip, Unsupported
from rewrite.kernels.gpu.configs import LinearConfig, linear_configs
from rewrite.kernels.gpu.device.linear import multiply, sum_splits
from rewrite.kernels.gpu.layout import ceil_div
from rewrite.kernels.gpu.planner import Planner, Specialization

MAX_SKINNY_ROWS = 64
MAX_SPLITS = 16
SHORTEST_SPAN = 256
SUM_BLOCK = 512


class Coded(NamedTuple):
    """What goes with a dense weight of codes."""

    coding: tuple[Any, ...]
    """The bytes in a row, the dense scales and zeros, and the size of a group."""
    notes: Tensor | None
    """For an x of codes, the scale and the zero of each row."""
    dtype: torch.dtype
    """Of the result."""
    spec: Specialization


def linear(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str,
    gated: bool,
    slope: float = 0.01,
    config: LinearConfig | None = None,
    coded: Coded | None = None,
    live: Tensor | None = None,
    owners: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) * factor + residual`, for x `[M, K]` and weight `[N, K]`.

    If `gated`, the weight is `[2N, K]`, and the second half multiplies the activated first half.
    `live` has a byte for each row. With `owners`, the weight and all that goes with it are dense
    stacks, and each tile of rows takes the matrix that it names, or none for -1.
    """
    chip = planner.chip
    config = config or configs(chip, x)[0]
    (m, k), n = x.shape, weight.shape[-2] // (1 + gated)
    if max(n, k) > layout.MAX_STRIDE:
        raise Unsupported(f"rows may be up to {layout.MAX_STRIDE} long, not {max(n, k)}")
    unit = layout.row_unit(math.gcd(n, k), x.dtype)
    transposed = not coded and weight.stride(-1) != 1 and layout.has_rows(weight.mT, unit)
    if not transposed:
        unit = layout.row_unit(k, x.dtype)
        weight = weight if coded else layout.as_rows(planner, weight, unit)
    x = layout.as_rows(planner, x, unit)
    halves: tuple[Tensor, ...] = (weight,)
    if gated:  # in a weight of codes, the kernel finds the second half by itself
        halves = (weight, weight) if coded else (weight[:n], weight[n:])
    operands: list[Any] = [x, *(half.mT if transposed else half for half in halves)]
    x_stride, weight_stride = (layout.row_stride(operand, unit) for operand in operands[:2])
    descriptors = config.descriptors and chip.has_sound_descriptors and not coded
    descriptors = descriptors and all(map(layout.describable, operands))
    coded = coded or Coded((None,) * 4, None, x.dtype, Specialization(bits=0, integer=False))
    spec = Specialization(
        coded.spec,
        block_m=config.block_m,
        block_n=config.block_n // (1 + gated),
        block_k=config.block_k,
        unit=unit,
        precision=chip.precision(x.dtype),
        descriptors=descriptors,
        persistent=config.persistent and descriptors,
        split=config.split and k > SHORTEST_SPAN,
        transposed=transposed,
        whole_steps=k % config.block_k == 0,
        activation=activation,
        slope=slope,
        gated=gated,
    )
    if descriptors:
        tile = (spec.block_k, spec.block_n) if transposed else (spec.block_n, spec.block_k)
        operands[0] = layout.describe(planner, x, spec.block_m, spec.block_k)
        operands[1:] = (layout.describe(planner, half, *tile) for half in operands[1:])
    out = target = planner.empty((m, n), coded.dtype)
    extras = [layout.dense(planner, extra) for extra in (bias, factor, residual)]

    tiles = ceil_div(m, spec.block_m) * ceil_div(n, spec.block_n)
    span, splits = k, 1
    if spec.split:
        wanted = min(MAX_SPLITS, chip.splits_to_fill(tiles))
        span = ceil_div(k, wanted * SHORTEST_SPAN) * SHORTEST_SPAN
        splits = ceil_div(k, span)
        target = planner.empty((splits, m, weight.shape[0]), torch.float32)
    planner.launch(
        multiply,
        min(tiles, chip.processors) if spec.persistent else tiles * splits,
        *(operands[0], x_stride, coded.notes),
        *(operands[1], operands[2] if gated else None, weight_stride, *coded.coding),
        *(tiles, m, n, k, span, *extras, target, live, owners, spec),
        num_warps=config.warps,
        num_stages=config.stages,
        roomy=m <= MAX_SKINNY_ROWS,
    )
    if spec.split:
        planner.launch(
            sum_splits,
            m * ceil_div(n, SUM_BLOCK),
            *(target, splits, m, n, *extras, out, SUM_BLOCK, spec),
            num_warps=4,
        )
    return out


def configs(chip: Chip, x: Tensor, *others: Any, **options: Any) -> tuple[LinearConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    return linear_configs(chip.family, x.dtype.itemsize, x.shape[0] <= MAX_SKINNY_ROWS)
