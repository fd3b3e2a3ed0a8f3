"""The scale and the shift with which a convolution's epilogue applies its bias and a batch norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu.elementwise import dense
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner


def write(k: Builder) -> None:
    mean, variance, gain, offset = k.tensors("norm_mean norm_var norm_weight? norm_bias?")
    bias, shifts, scales = k.tensors("bias? shift scale")
    (channels,), (eps,) = k.integers("channels"), k.reals("eps")
    for c, n in k.along(channels):
        scale = 1.0 / (variance.vector(c, n) + eps).sqrt()
        scales.store(c, scale := scale * gain.vector(c, n) if gain else scale, n)
        centre = (bias.vector(c, n) if bias else 0.0) - mean.vector(c, n)
        shifts.store(c, centre.fma(scale, offset.vector(c, n) if offset else 0.0), n)


def launch(planner: Planner, channels: int, eps: float, **terms: Any) -> dict[str, Tensor]:
    """`terms` are the norm's tensors and the convolution's bias."""
    terms = {name: dense(planner, term) for name, term in terms.items()}
    results = {name: planner.empty((channels,), torch.float32) for name in ("shift", "scale")}
    planner.kernel(write, **terms, **results)(channels=channels, eps=eps, tasks=1, threads=1)
    return results
