"""Launch the rotary kernel."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.chip import MAX_AXIS, Chip
from rewrite.kernels.gpu.configs import RowsConfig, rows_configs
from rewrite.kernels.gpu.device.rotary import rotate
from rewrite.kernels.gpu.planner import Planner, Specialization
from rewrite.kernels.strides import unexpanded
from rewrite.kernels.unsupported import Unwritten

MAX_WIDTH = 2048


def rotary(
    planner: Planner, *operands: Tensor, interleaved: bool, config: RowsConfig | None = None
) -> Tensor:
    """`x * cos + rotate(x) * sin`, for the `operands` x, cos and sin, of one shape of rank 4."""
    x = operands[0]
    config = config or configs(planner.chip, x)[0]
    count, half = math.prod(x.shape[:3]), x.shape[3] // 2
    block = layout.power_of_two(half)
    unit = layout.row_unit(2 * half if interleaved else half, x.dtype)
    height = config.elements // (2 * block)
    spec = Specialization(rows=height, block=block, half=half, unit=unit, interleaved=interleaved)
    rows = [layout.as_rows(planner, unexpanded(operand, axes=3), unit) for operand in operands]
    out = planner.empty(x.shape, x.dtype)
    planner.launch(
        rotate,
        layout.ceil_div(count, spec.rows),
        *(*rows, out, *(step for operand in rows for step in layout.strides(operand, unit)[:3])),
        *(*x.shape[1:3], count, spec),
        num_warps=config.warps,
    )
    return out


def configs(chip: Chip, x: Tensor, *tables: Tensor, **options: Any) -> tuple[RowsConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    if x.dim() > 4 or x.shape[-1] > MAX_WIDTH or math.prod(x.shape[:-1]) > MAX_AXIS:
        raise Unwritten(
            f"the kernel takes up to 4 axes, and under 2**31 rows up to {MAX_WIDTH} wide"
        )
    return rows_configs(x.shape[-1])[:1]


def shape_class(x: Tensor, *tables: Tensor, interleaved: bool) -> tuple[object, ...]:
    """What calls must have in common to share one choice of kernel."""
    return samples.length_class(math.prod(x.shape[:3])), x.shape[3], interleaved


def typical(x: Tensor, *tables: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """This call on noise, in bounded memory."""
    noise, (*outer, length, width) = samples.Noise(x.device), x.shape
    length = samples.typical_rows(length, width)
    heads = max(samples.typical_rows(math.prod(outer) * length, width) // length, 1)
    sample = noise.like(x, (1, heads, length, width))
    return sample, *(noise.like(x, (length, width)) for _ in tables)
