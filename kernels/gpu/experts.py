"""Launch a mixture of experts. The host never learns how many tokens an expert has."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.gpu import layout, linear, quantized
from rewrite.kernels.gpu.chip import Chip
from rewrite.kernels.gpu.configs import LinearConfig, experts_configs
from rewrite.kernels.gpu.device import experts as device
from rewrite.kernels.gpu.layout import ceil_div
from rewrite.kernels.gpu.planner import Planner
from rewrite.kernels.gpu.specialization import BaseSpecialization

BLOCK = 1024


@dataclass(frozen=True)
class Specialization(BaseSpecialization):
    """The gate, as the operator has it."""

    activation: str
    slope: float = 0.01
    gated: bool = False
    interleaved: bool = False
    limit: float | None = None
    offset: float = 0.0


def experts(
    planner: Planner, *tensors: Any, bits: int = 4, config: LinearConfig | None = None, **gate: Any
) -> Tensor:
    """It takes the operator's tensors, with x, chosen and shares as matrices."""
    config = config or configs(planner.chip, *tensors)[0]
    spec = Specialization(**gate)
    spec = replace(spec, interleaved=spec.interleaved and spec.gated)
    x, up, down, chosen, shares, *rest = (_dense(planner, t, at) for at, t in enumerate(tensors))
    (tokens, choices), count, tile = chosen.shape, len(up), config.block_m
    slots = tokens * choices
    tiles = min(slots, count + slots // tile)
    places, owners = (planner.empty((size,), torch.int32) for size in (slots, tiles))
    sizes = slots, tiles, count, layout.power_of_two(count + 1, 64), BLOCK, tile
    planner.launch(device.route, count + 1, chosen, places, owners, *sizes, num_warps=4)

    def step(kernel: Any, source: Tensor, rows: int, width: int, *args: Any) -> Tensor:
        is_last = kernel is device.add_up
        out = planner.empty((tokens if is_last else tiles * tile, width), x.dtype)
        programs = rows * ceil_div(width, BLOCK)
        planner.launch(kernel, programs, source, places, out, width, *args, num_warps=4)
        return out

    def product(rows: Tensor, weight: Tensor, bias: Any, scales: Any, zeros: Any) -> Tensor:
        options: Any = dict(activation="none", gated=False, config=config, owners=owners)
        if scales is None:
            return linear.linear(planner, rows, weight, bias, None, None, **options)
        given = rows, weight, scales, zeros, bias, None, None
        return quantized.quantized_linear(planner, *given, bits=bits, **options)

    hidden = product(
        step(device.gather, x, slots, x.shape[1], choices, BLOCK), up, rest[0], *rest[2:4]
    )
    gated = step(device.gate, hidden, slots, up.shape[1] // (1 + spec.gated), BLOCK, spec)
    y = product(gated, down, rest[1], *rest[4:])
    return step(device.add_up, y, tokens, down.shape[1], choices, shares, BLOCK)


def _dense(planner: Planner, tensor: Any, at: int) -> Any:
    """A stack of floats may also be stored transposed."""
    if at in (1, 2) and tensor.itemsize > 1 and tensor.mT.is_contiguous():
        return layout.dense(planner, tensor.mT).mT
    return tensor if tensor is None else layout.dense(planner, tensor)


def configs(chip: Chip, *tensors: Any, **_: Any) -> tuple[LinearConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    x, up, down, chosen, *_rest = tensors
    is_coded, is_skinny = min(up.itemsize, down.itemsize) == 1, chosen.numel() <= 16 * len(up)
    return experts_configs(chip.family, x.itemsize, is_skinny, is_coded)


def shape_class(x: Tensor, *others: Any, **options: Any) -> tuple[object, ...]:
    """What calls must have in common to share one choice of kernel."""
    layouts = [(*t.shape, t.stride(2) == 1, t.dtype) for t in others[:2]]
    given = [t is not None and (t.dtype, t.shape[-1]) for t in others[2:]]
    return samples.length_class(len(x)), *layouts, *given, *options.values()


def typical(
    x: Tensor, up: Tensor, down: Tensor, chosen: Tensor, shares: Tensor, *rest: Any, **_: Any
) -> Any:
    """This call with its own weights, and with noise that spreads evenly over the experts."""
    choices, noise = chosen.shape[1], samples.Noise(x.device)
    rows = samples.typical_rows(len(x), choices * max(*up.shape[1:], down.shape[1]))
    spread = torch.arange(rows * choices, device=x.device, dtype=chosen.dtype) % len(up)
    sample, weights = (noise.rows_like(matrix, rows) for matrix in (x, shares))
    return sample, up, down, spread.view(rows, choices), weights, *rest
