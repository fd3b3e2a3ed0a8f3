"""Launch the RMSNorm and LayerNorm kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.chip import Chip, chip_of, require_supported
from rewrite.kernels.gpu.configs import NormConfig, norm_configs
from rewrite.kernels.gpu.form import BaseForm
from rewrite.kernels.gpu.norm_kernel import normalize

Result = tuple[Tensor, Tensor | None]
"""The norm, and the sum before it if there is a residual."""


@dataclass(frozen=True)
class Form(BaseForm):
    """All that one build of the kernel is specialised on. The number of rows is no part of it."""

    rows: int
    block: int
    width: int
    unit: int
    centred: bool
    residual: bool
    weight: bool
    bias: bool


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor | None, **options: Any) -> Result:
    """RMSNorm of `x + residual`, times `weight + offset`."""
    return _normalize(x, residual, weight, None, centred=False, **options)


def layer_norm(x: Tensor, residual: Tensor | None, *affine: Any, **options: Any) -> Result:
    """LayerNorm of `x + residual`. `affine` are its weight and bias."""
    return _normalize(x, residual, *affine, centred=True, **options)


def configs(
    chip: Chip, x: Tensor, *others: Tensor | None, **options: Any
) -> tuple[NormConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    return norm_configs(x.shape[1])


def shape_class(x: Tensor, *others: Tensor | None, **options: Any) -> tuple[object, ...]:
    """What calls must have in common to share one choice of kernel."""
    return (
        "skinny" if x.shape[0] <= samples.MOST_SKINNY_ROWS else "tall",
        x.shape[1],
        *(other is not None and other.dtype for other in others),
    )


def typical(
    x: Tensor, residual: Tensor | None, *affine: Tensor | None, **options: Any
) -> tuple[Tensor | None, ...]:
    """This call at a middling size, with its own weight and bias and with noise for the rest."""
    rows, noise = samples.typical_rows(len(x), x.shape[1]), samples.Noise(x.device)
    return (noise.rows_like(x, rows), noise.rows_like(residual, rows), *affine)


def _normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    centred: bool,
    eps: float,
    offset: float = 0.0,
    config: NormConfig | None = None,
    chip: Chip | None = None,
) -> Result:
    require_supported(x, residual, weight, bias)
    chip = chip or chip_of(x.device)
    config = config or configs(chip, x)[0]
    m, width = x.shape
    block = min(layout.power_of_two(width), config.elements)
    form = Form(
        rows=config.elements // block,
        block=block,
        width=width,
        unit=layout.row_unit(width, x.dtype),
        centred=centred,
        residual=residual is not None,
        weight=weight is not None,
        bias=bias is not None,
    )
    x = layout.as_rows(x, form.unit)
    added = x if residual is None else layout.as_rows(residual, form.unit)
    out = x.new_empty(m, width)
    total = None if residual is None else x.new_empty(m, width)
    chip.launch(
        normalize,
        layout.ceil_div(m, form.rows),
        x.device,
        *(x, added, *(x if term is None else layout.dense(term) for term in (weight, bias))),
        *(out, out if total is None else total),
        *(layout.strides(x, form.unit)[0], layout.strides(added, form.unit)[0]),
        *(m, float(eps), float(offset), form),
        num_warps=config.warps,
    )
    return out, total
