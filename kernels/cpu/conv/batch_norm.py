"""The scale and the shift with which a convolution's epilogue applies its bias and a batch norm."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.values import Int


class Specialization(NamedTuple):
    """All that one build is specialised on: the dtype, and which terms are given."""

    dtype: torch.dtype
    gain: bool
    offset: bool
    bias: bool


def write(k: Builder, spec: Specialization) -> None:
    mean, variance, gain, offset, bias = (k.tensor(spec.dtype) for _ in range(5))
    shifts, scales = k.tensor(torch.float32), k.tensor(torch.float32)
    (channels,), (eps,) = k.integers("channels"), k.reals("eps")

    def compute(c: Int, n: Int | None) -> None:
        scale = 1.0 / (variance.vector(c, n) + eps).sqrt()
        scales.store(c, scale := scale * gain.vector(c, n) if spec.gain else scale, n)
        centre = (bias.vector(c, n) if spec.bias else 0.0) - mean.vector(c, n)
        shifts.store(c, centre.fma(scale, offset.vector(c, n) if spec.offset else 0.0), n)

    k.along(channels, compute)


def launch(planner: Planner, mean: Tensor, *terms: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    """The shift and the scale. `terms` are the variance, the norm's weight and bias, and the
    convolution's bias."""
    results = tuple(planner.empty(mean.shape, torch.float32) for _ in range(2))
    spec = Specialization(mean.dtype, *(term is not None for term in terms[1:]))
    numbers = dict(channels=len(mean), eps=eps, tasks=1, threads=1)
    planner.launch(write, spec, mean, *terms, *results, **numbers)
    return results
