"""Launch the kernels of a quantised layer."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.codes import Quantizer
from rewrite.kernels.cpu import linear, product
from rewrite.kernels.cpu.elementwise import as_rows
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.panels import Layout
from rewrite.kernels.cpu.quantized import floats, integers, quantizer
from rewrite.kernels.cpu.quantized.weights import NARROWED, Specialization


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *rest: Tensor | None,
    activation: str,
    slope: float,
    gated: bool,
    bits: int,
    group: int,
    rounding: Quantizer,
    packs_tables: bool,
    packed: torch.dtype | None = None,
    chosen: Tensor | None = None,
) -> Tensor:
    """`rest` is bias, factor, residual, live, and the scales and zeros of x.

    With `packed`, which is its dtype, `weights.pack` stands for the weight. With `packs_tables`,
    `panels.pack` stands for the scales and zeros. For `chosen`, see `linear.launch`.
    """
    (*epilogue, live, x_scales, x_zeros), grouped = rest, chosen is not None
    groups, experts, numbers = scales.shape[-1], len(weight) * grouped, dict(group=group)
    layout: Layout = "packed" if packed else "by rows"
    given = (tensor is not None for tensor in epilogue)
    inner = product.Specialization(x.dtype, layout, activation, gated, *given)
    inner = inner._replace(slope=slope, listed=grouped or live is not None, grouped=grouped)
    tables: Layout = "packed" if packs_tables else "by rows" if groups > 1 else "by columns"

    def table(name: str, tensor: Tensor | None) -> Any:
        if tensor is not None and tables != "packed":
            tensor, numbers[name] = as_rows(planner, tensor if groups > 1 else tensor.mT)
        numbers.setdefault(name, groups)
        return tensor

    scales, zeros = table("scales_stride", scales), table("zeros_stride", zeros)
    bits = 4 if packed == NARROWED else bits
    kinds = scales.dtype, None if zeros is None else zeros.dtype
    spec = Specialization(inner, weight.dtype, bits, tables, *kinds)
    out = linear.result_of(planner, x, weight, gated, chosen)
    sizes = math.prod(out.shape[:-1]), out.shape[-1], x.shape[-1]
    kernel, notes = floats.write, list[Tensor]()
    if rounding.quantize != "none":
        x, *notes = quantizer.launch(planner, x, x_scales, x_zeros, live, rounding)
        is_shifted = x_zeros is not None or rounding.shift > 0 or rounding.quantize == "asymmetric"
        kernel, spec = integers.write, spec._replace(x_zeros=is_shifted)
    (left, *others), strides = linear.arranged(planner, x, weight, bool(packed), *epilogue, out)
    numbers |= product.blocking(planner.target, *sizes, gated, x.dtype, experts)
    lists = linear.lists_of(planner, out, live, chosen, experts, numbers["height"])
    tensors = left, *notes, scales, zeros, *others, *lists
    planner.launch(kernel, spec, *tensors, **numbers, **strides)
    return out
