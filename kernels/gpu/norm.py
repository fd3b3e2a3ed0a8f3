"""Launch the RMSNorm and LayerNorm kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.chip import Chip
from rewrite.kernels.gpu.configs import RowsConfig, rows_configs
from rewrite.kernels.gpu.device.norm import normalize
from rewrite.kernels.gpu.planner import Planner
from rewrite.kernels.gpu.specialization import BaseSpecialization


@dataclass(frozen=True)
class Specialization(BaseSpecialization):
    """All that one build of the kernel is specialised on. The number of rows is no part of it."""

    rows: int
    block: int
    width: int
    unit: int
    centred: bool
    residual: bool
    weight: bool
    bias: bool
    live: bool = False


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
    block = min(layout.power_of_two(width), config.elements)
    spec = Specialization(
        rows=config.elements // block,
        block=block,
        width=width,
        unit=layout.row_unit(width, x.dtype),
        centred=centred,
        residual=residual is not None,
        weight=weight is not None,
        bias=bias is not None,
        live=live is not None,
    )
    x = layout.as_rows(planner, x, spec.unit)
    added = x if residual is None else layout.as_rows(planner, residual, spec.unit)
    out = planner.empty((m, width), x.dtype)
    total = None if residual is None else planner.empty((m, width), x.dtype)
    affine = [x if term is None else layout.dense(planner, term) for term in (weight, bias)]
    planner.launch(
        normalize,
        layout.ceil_div(m, spec.rows),
        *(x, added, *affine, out, out if total is None else total, out if live is None else live),
        *(layout.strides(x, spec.unit)[0], layout.strides(added, spec.unit)[0]),
        *(m, float(eps), float(offset), spec),
        num_warps=config.warps,
    )
    return out if total is None else (out, total)


def configs(
    chip: Chip, x: Tensor, *others: Tensor | None, **options: Any
) -> tuple[RowsConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    return rows_configs(x.shape[1])


def shape_class(x: Tensor, *others: Tensor | None, **options: Any) -> tuple[object, ...]:
    """What calls must have in common to share one choice of kernel."""
    return (
        samples.length_class(len(x)),
        x.shape[1],
        *(other is not None and other.dtype for other in others),
    )


def typical(
    x: Tensor, residual: Tensor | None, *affine: Tensor | None, **options: Any
) -> tuple[Tensor | None, ...]:
    """This call in bounded memory, with its own weight and bias and with noise for the rest."""
    rows, noise = samples.typical_rows(len(x), x.shape[1]), samples.Noise(x.device)
    return (noise.rows_like(x, rows), noise.rows_like(residual, rows), *affine)
