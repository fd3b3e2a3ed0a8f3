"""Launch the kernels of a quantised layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.codes import Quantizer
from rewrite.kernels.cpu.elementwise import as_column, as_rows
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.linear import Layer
from rewrite.kernels.cpu.product import Options
from rewrite.kernels.cpu.quantized import floats, integers, quantizer
from rewrite.kernels.cpu.quantized.weights import NARROWED


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    spec: Options,
    bits: int,
    group: int,
    rounding: Quantizer,
    packs_tables: bool,
    packed: torch.dtype | None = None,
    **given: Any,
) -> Tensor:
    """`given` are the operator's other tensors, as for `Layer`.

    With `packed`, which is its dtype, `weights.pack` stands for the weight. With `packs_tables`,
    `panels.pack` stands for the scales and zeros.
    """
    spec = spec._replace(weight="packed" if packed else "by rows")
    layer, groups = Layer(planner, spec, x, weight, given), given["scales"].shape[-1]
    tables = "packed" if packs_tables else "by rows" if groups > 1 else "by columns"
    for name in ("scales", "zeros"):
        if (table := given[name]) is not None and not packs_tables:
            table = as_rows(planner, table if groups > 1 else table.mT)
        layer.tensors[name] = table
    options = layer.spec, 4 if packed == NARROWED else bits, tables
    if rounding.quantize == "none":
        kernel = planner.kernel(floats.write, *options, **layer.tensors)
    else:
        names = "x_scales", "x_zeros", "live"
        columns = {name: as_column(planner, given[name], x.shape) for name in names}
        layer.tensors |= quantizer.launch(planner, layer.tensors["x"], rounding, **columns)
        is_shifted = rounding.shift > 0 or rounding.quantize == "asymmetric"
        has_x_zeros = is_shifted or given["x_zeros"] is not None
        kernel = planner.kernel(integers.write, has_x_zeros, *options, **layer.tensors)
    return layer.launch_blocked(kernel, group=group, groups=groups)
