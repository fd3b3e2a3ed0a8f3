"""Launch a mixture of experts. The host never learns how many tokens an expert has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.gpu import layout, linear, quantized
from rewrite.kernels.gpu.chip import Chip
from rewrite.kernels.gpu.configs import LinearConfig, experts_configs
from rewrite.kernels.gpu.device import experts as device
from rewrite.kernels.gpu.layout import ceil_div
from rewrite.kernels.gpu.planner import Planner, Specialization

BLOCK = 1024


def experts(
    planner: Planner, *tensors: Any, bits: int = 4, config: LinearConfig | None = None, **gate: Any
) -> Tensor:
    """It takes the operator's tensors, with x, chosen and shares as matrices, and its gate."""
    config = config or configs(planner.chip, *tensors)[0]
    x, up, down, chosen, shares, *tables = tensors
    x, chosen, shares, *tables = (layout.dense(planner, t) for t in (x, chosen, shares, *tables))
    up_bias, down_bias, up_scales, up_zeros, down_scales, down_zeros = tables
    spec = Specialization(gate, interleaved=gate["interleaved"] and gate["gated"])
    (tokens, choices), count, tile = chosen.shape, len(up), config.block_m
    slots = tokens * choices
    tiles = min(slots, count + slots // tile)
    places, owners = (planner.empty((size,), torch.int32) for size in (slots, tiles))
    sizes = slots, tiles, count, layout.power_of_two(count + 1, 64), BLOCK, tile
    planner.launch(device.route, count + 1, chosen, places, owners, *sizes, num_warps=4)

    def by_rows(kernel: Any, rows: int, source: Tensor, out: Tensor, *args: Any) -> None:
        programs = rows * ceil_div(width := out.shape[1], BLOCK)
        planner.launch(kernel, programs, source, places, out, width, *args, num_warps=4)

    def product(rows: Tensor, weight: Tensor, bias: Any, scales: Any, zeros: Any) -> Tensor:
        options: Any = dict(activation="none", gated=False, config=config, owners=owners)
        if scales is None:
            weight = _stack(planner, weight)
            return linear.linear(planner, rows, weight, bias, None, None, **options)
        given = rows, weight, scales, zeros, bias, None, None
        return quantized.quantized_linear(planner, *given, bits=bits, **options)

    gathered = planner.empty((tiles * tile, x.shape[1]), x.dtype)
    by_rows(device.gather, slots, x, gathered, choices, BLOCK)
    hidden = product(gathered, up, up_bias, up_scales, up_zeros)
    gated = planner.empty((tiles * tile, up.shape[1] // (1 + spec.gated)), x.dtype)
    by_rows(device.gate, slots, hidden, gated, BLOCK, spec)
    y = product(gated, down, down_bias, down_scales, down_zeros)
    out = planner.empty((tokens, down.shape[1]), x.dtype)
    by_rows(device.add_up, tokens, y, out, choices, shares, BLOCK)
    return out


def _stack(planner: Planner, weight: Tensor) -> Tensor:
    """A stack of floats may also be stored transposed."""
    is_turned = weight.mT.is_contiguous()
    return layout.dense(planner, weight.mT).mT if is_turned else layout.dense(planner, weight)


def configs(
    chip: Chip, x: Tensor, up: Tensor, down: Tensor, chosen: Tensor, *others: Any, **options: Any
) -> tuple[LinearConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    is_coded, is_skinny = min(up.itemsize, down.itemsize) == 1, chosen.numel() <= 16 * len(up)
    return experts_configs(chip.family, x.itemsize, is_skinny, is_coded)
