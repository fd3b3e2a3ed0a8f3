"""Launch the kernel that rounds a layer's input to codes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rewrite.kernels.codes import DYNAMIC, Quantizer
from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.device.quantizer import quantize_rows
from rewrite.kernels.gpu.planner import Planner
from rewrite.kernels.gpu.specialization import BaseSpecialization

MAX_BLOCK = 2048


@dataclass(frozen=True)
class Specialization(BaseSpecialization):
    """All that one build of the kernel is specialised on. It starts with a `Quantizer`'s fields."""

    quantize: str
    low: int
    high: int
    per_row: bool
    divide: bool
    eps: float
    shift: int
    width: int
    block: int
    unit: int
    integer: bool
    zeros: bool
    live: bool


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
    flags = integer, zeros is not None, live is not None
    spec = Specialization(*rounding, rounding.shift, width, block, unit, *flags)
    x = ends = layout.as_rows(planner, x, unit)
    if rounding.quantize in DYNAMIC and not rounding.per_row:
        ends = planner.derived(lambda whole: torch.stack(whole.aminmax()), x)
    tables = [
        x if table is None else layout.as_rows(planner, table, 1) for table in (scales, zeros)
    ]
    strides = layout.strides(x, unit)[0], *(layout.strides(table)[0] for table in tables)
    out = planner.empty((m, width), torch.int8 if integer else x.dtype)
    notes = planner.empty((m, 2), torch.float32) if integer else None
    others = (out if tensor is None else tensor for tensor in (notes, live))
    planner.launch(quantize_rows, m, x, *tables, *strides, ends, out, *others, spec, num_warps=4)
    return out, notes
