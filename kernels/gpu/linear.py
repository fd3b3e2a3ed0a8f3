"""Launch the matrix-product kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.chip import Chip, Unsupported
from rewrite.kernels.gpu.configs import LinearConfig, linear_configs
from rewrite.kernels.gpu.device.linear import multiply, multiply_codes, sum_splits
from rewrite.kernels.gpu.layout import ceil_div
from rewrite.kernels.gpu.planner import Planner
from rewrite.kernels.gpu.specialization import BaseSpecialization

ACTIVATIONS = (
    "none",
    "relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "hardswish",
    "hardsigmoid",
    "relu6",
    "leaky_relu",
    "quick_gelu",
    "sigmoid",
    "tanh",
)
MAX_SKINNY_ROWS = 64
MAX_SPLITS = 16
SHORTEST_SPAN = 256
SUM_BLOCK = 512


@dataclass(frozen=True)
class Specialization(BaseSpecialization):
    """All that one build of the kernel is specialised on. The number of rows is no part of it."""

    block_m: int
    block_n: int
    block_k: int
    unit: int
    precision: str
    descriptors: bool
    persistent: bool
    split: bool
    transposed: bool
    whole_steps: bool
    activation: str
    slope: float
    gated: bool
    bias: bool
    factor: bool
    residual: bool
    live: bool = False
    grouped: bool = False
    bits: int = 0
    """Of each code of a quantised weight."""
    zeros: bool = False
    whole_groups: bool = False
    """Whether each step along k lies in one group."""
    float8: str = ""
    integer: bool = False
    """Whether x is int8 codes, which are multiplied by the weight's codes less `shift`."""
    shift: int = 0
    x_zeros: bool = False


class Coded(NamedTuple):
    """What goes with a weight of codes."""

    tables: tuple[Tensor | None, ...]
    """Its dense scales and zeros, and the notes of an x of codes."""
    group: int
    dtype: torch.dtype
    """Of the result."""
    fields: dict[str, Any]
    """Of the `Specialization`."""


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
    if activation not in ACTIVATIONS:
        raise Unsupported(f"no activation {activation!r}")
    chip = planner.chip
    config = config or configs(chip, x, weight)[0]
    (m, k), n = x.shape, weight.shape[-2] // (1 + gated)
    if max(n, k) > layout.MAX_STRIDE:
        raise Unsupported(f"rows may be up to {layout.MAX_STRIDE} long, not {max(n, k)}")
    unit = layout.row_unit(math.gcd(n, k), x.dtype)
    transposed = not coded and weight.stride(-1) != 1 and layout.has_rows(weight.mT, unit)
    if not transposed:
        unit = layout.row_unit(k, x.dtype)
        weight = layout.dense(planner, weight) if coded else layout.as_rows(planner, weight, unit)
    x = layout.as_rows(planner, x, unit)
    halves = (weight[:n], weight[n:]) if gated else (weight,)
    operands: list[Any] = [x, *(half.mT if transposed else half for half in halves)]
    descriptors = config.descriptors and chip.has_sound_descriptors and not coded
    descriptors = descriptors and all(map(layout.describable, operands))
    spec = Specialization(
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
        bias=bias is not None,
        factor=factor is not None,
        residual=residual is not None,
        live=live is not None,
        grouped=owners is not None,
    )
    strides = [layout.strides(operand, unit)[-2] for operand in operands[:2]]
    if descriptors:
        tile = (spec.block_k, spec.block_n) if transposed else (spec.block_n, spec.block_k)
        operands[0] = layout.describe(planner, x, spec.block_m, spec.block_k)
        operands[1:] = (layout.describe(planner, half, *tile) for half in operands[1:])
    out = target = planner.empty((m, n), coded.dtype if coded else x.dtype)
    extras = [out if e is None else layout.dense(planner, e) for e in (bias, factor, residual)]

    kernel: Any = multiply
    weights: tuple[Any, ...] = operands[1], operands[2] if gated else out, *strides
    if coded:
        tables = (out if table is None else table for table in coded.tables)
        kernel, spec = multiply_codes, replace(spec, **coded.fields)
        weights = weight, *tables, weight.shape[-1], coded.group, strides[0]

    tiles = ceil_div(m, spec.block_m) * ceil_div(n, spec.block_n)
    span, splits = k, 1
    if spec.split:
        wanted = min(MAX_SPLITS, chip.splits_to_fill(tiles))
        span = ceil_div(k, wanted * SHORTEST_SPAN) * SHORTEST_SPAN
        splits = ceil_div(k, span)
        target = planner.empty((splits, m, weight.shape[0]), torch.float32)
    notes = next(tensor for tensor in (owners, live, out) if tensor is not None)
    planner.launch(
        kernel,
        min(tiles, chip.processors) if spec.persistent else tiles * splits,
        *(operands[0], *weights),
        *(tiles, m, n, k, span, *extras, target, notes, spec),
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


def configs(
    chip: Chip, x: Tensor, weight: Tensor, *extras: Tensor | None, **options: Any
) -> tuple[LinearConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    if x.dtype != weight.dtype:
        raise Unsupported(f"the input is {x.dtype} and the weight {weight.dtype}")
    return linear_configs(chip.family, x.dtype.itemsize, x.shape[0] <= MAX_SKINNY_ROWS)


def shape_class(
    x: Tensor, weight: Tensor, *extras: Tensor | None, activation: str, gated: bool, **_: Any
) -> tuple[object, ...]:
    """What calls must have in common to share one choice of kernel."""
    return (
        samples.length_class(len(x)),
        *(*weight.shape, weight.stride(1) == 1, activation, gated),
        *(extra is not None and extra.dtype for extra in extras),
    )


def typical(
    x: Tensor, weight: Tensor, bias: Tensor | None, *extras: Tensor | None, **options: Any
) -> tuple[Tensor | None, ...]:
    """This call in bounded memory, with its own weight and bias and with noise for the rest."""
    rows, noise = samples.typical_rows(len(x), max(weight.shape)), samples.Noise(x.device)
    sample, *others = (noise.rows_like(matrix, rows) for matrix in (x, *extras))
    return (sample, weight, bias, *others)
