"""Launch the RMSNorm and LayerNorm kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.chip import Chip
from rewrite.kernels.gpu.configs import RowsConfig, rows_configs
from rewrite.kernels.gpu.device.norm import normalize
from rewrite.kernels.gpu.planner import Planner, Specialization


def norm(
    planner: Planner,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    centred: bool,
    eps: float,
    offset: float = 0.0,
    config: RowsConfig | None = None,
    live: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """LayerNorm of `x + residual` if `centred`, and else RMSNorm. With a residual, the sum too."""
    config = config or configs(planner.chip, x)[0]
    m, width = x.shape
    block, unit = min(layout.power_of_two(width), config.elements), layout.row_unit(width, x.dtype)
    rows = config.elements // block
    x, residual = (layout.as_rows(planner, term, unit) for term in (x, residual))
    weight, bias = (layout.dense(planner, term) for term in (weight, bias))
    out = planner.empty((m, width), x.dtype)
    total = None if residual is None else planner.empty((m, width), x.dtype)
    planner.launch(
        normalize,
        layout.ceil_div(m, rows),
        *(x, residual, weight, bias, out, total, live),
        *(layout.row_stride(x, unit), layout.row_stride(residual, unit)),
        *(m, float(eps), float(offset)),
        Specialization(rows=rows, block=block, width=width, unit=unit, centred=centred),
        num_warps=config.warps,
    )
    return out if total is None else (out, total)


def configs(chip: Chip, x: Tensor, *others: Any, **options: Any) -> tuple[RowsConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    return rows_configs(x.shape[1])
