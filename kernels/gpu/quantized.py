"""Launch the matrix-product kernel on a weight of integer codes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rewrite.kernels.gpu import linear
from rewrite.kernels.gpu.chip import Chip
from rewrite.kernels.gpu.configs import LinearConfig, quantized_configs
from rewrite.kernels.gpu.planner import Planner


def quantized_linear(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *epilogue: Tensor | None,
    config: LinearConfig | None = None,
    **options: Any,
) -> Tensor:
    """`linear` with the weight `(codes - zeros) * scales`. For the codes, see `kernels.codes`."""
    config = config or configs(planner.chip, x)[0]
    options |= dict(gated=False, config=config, tables=(scales, zeros))
    return linear.linear(planner, x, weight, *epilogue, **options)


def configs(chip: Chip, x: Tensor, *others: Tensor | None, **_: Any) -> tuple[LinearConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    return quantized_configs(chip.family, len(x) <= linear.MAX_SKINNY_ROWS)


def shape_class(
    x: Tensor, weight: Tensor, scales: Tensor, *others: Tensor | None, **options: Any
) -> tuple[object, ...]:
    plain = linear.shape_class(x, weight, *others, **options, gated=False)
    return *plain, weight.dtype, scales.shape[1]


def typical(
    x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, *others: Any, **_: Any
) -> tuple[Tensor | None, ...]:
    sample, _weight, *epilogue = linear.typical(x, weight, *others)
    return sample, weight, scales, zeros, *epilogue
