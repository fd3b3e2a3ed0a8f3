"""Launch the kernel that rounds a layer's input to codes."""

from __future__ import annotations

import torch
from torch import Tensor

from rewrite.kernels.codes import DYNAMIC, Quantizer
from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.device.quantizer import quantize_rows
from rewrite.kernels.gpu.planner import Planner, Specialization

MAX_BLOCK = 2048


def quantize(
    planner: Planner,
    x: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    live: Tensor | None,
    rounding: Quantizer,
    integer: bool,
) -> tuple[Tensor, Tensor | None]:
    """Int8 codes, with a scale and a zero for each row. Unless `integer`, what they stand for."""
    m, width = x.shape
    block, unit = min(layout.power_of_two(width), MAX_BLOCK), layout.row_unit(width, x.dtype)
    spec = Specialization(rounding._asdict(), shift=rounding.shift, integer=integer)
    spec.update(width=width, block=block, unit=unit)
    x, ends = layout.as_rows(planner, x, unit), None
    if rounding.quantize in DYNAMIC and not rounding.per_row:
        ends = planner.derived(lambda whole: torch.stack(whole.aminmax()), x)
    tables = [layout.as_rows(planner, table, 1) for table in (scales, zeros)]
    strides = layout.row_stride(x, unit), *map(layout.row_stride, tables)
    out = planner.empty((m, width), torch.int8 if integer else x.dtype)
    notes = planner.empty((m, 2), torch.float32) if integer else None
    args = x, *tables, *strides, ends, out, notes, live, spec
    planner.launch(quantize_rows, m, *args, num_warps=4)
    return out, notes
