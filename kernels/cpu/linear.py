"""`activation(x @ weight.T + bias) * factor + residual`, from one row to thousands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu import few_rows, product
from rewrite.kernels.cpu.elementwise import as_rows
from rewrite.kernels.cpu.jit import machine
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.cpu.live import listed
from rewrite.kernels.cpu.product import Product, Specialization
from rewrite.kernels.cpu.tile import copy_row


def write(k: Builder, spec: Specialization) -> None:
    multiply(k, spec.dtype, lambda: Product(k, spec))


def multiply(k: Builder, dtype: torch.dtype, declare: Callable[[], Product]) -> None:
    """Declares x, and writes its product with the rows of a weight."""
    x, (stride,) = k.tensor(dtype), k.integers("row_stride")
    p = declare()

    def gather(top: Int, height: Int, front: Int, size: Int, rows: Callable[[Int], Memory]) -> None:
        with k.loop(0, height) as row:
            copy_row(k, x + (p.row(top + row) * stride + front), size, rows(row))

    p.write(gather, lambda row, front: x + (row * stride + front))


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    *rest: Tensor | None,
    activation: str,
    slope: float,
    gated: bool,
    packed: torch.dtype | None = None,
) -> Tensor:
    """`rest` is bias, factor, residual and live. If `packed`, see `panels.pack_weight`."""
    (*batch, depth), (*epilogue, live) = x.shape, rest
    rows, features = math.prod(batch), len(weight) // (1 + gated)
    by_columns = weight.stride(1) != 1 and weight.stride(0) == 1
    given = (tensor is not None for tensor in epilogue)
    layout: Any = "packed" if packed else "by columns" if by_columns else "by rows"
    spec = Specialization(x.dtype, layout, activation, gated, *given)._replace(slope=slope)
    out = planner.empty((*batch, features), x.dtype)
    stored = weight.T if layout == "by columns" else weight
    tensors, strides = arranged(planner, x, stored, bool(packed), *epilogue, out)
    limit = few_rows.max_rows(x.dtype, layout)
    many = spec._replace(listed=live is not None)
    # Both are built now, so that no later length waits for the compiler.
    for kernel, own in ((write, many), (few_rows.write, spec)) if limit else ():
        machine.compiled(kernel, planner.target, own)
    if rows <= limit:
        sizes = few_rows.blocking(planner.target, rows, features, depth, gated)
        planner.launch(few_rows.write, spec, *tensors, **strides, **sizes)
    else:
        sizes = product.blocking(planner.target, rows, features, depth, gated, x.dtype)
        planner.launch(write, many, *tensors, *listed(planner, live, out), **strides, **sizes)
    return out


def arranged(
    planner: Planner, x: Tensor, weight: Tensor, packed: bool, *rest: Any
) -> tuple[Sequence[Any], dict[str, int]]:
    """x, weight, bias, factor, residual and result as a kernel takes them, and their strides."""
    (bias, factor, residual, out), strides = rest, {}
    x, strides["row_stride"] = as_rows(planner, x)
    weight, strides["weight_stride"] = (weight, 0) if packed else as_rows(planner, weight)
    factor, strides["factor_stride"] = as_rows(planner, factor, out.shape)
    residual, strides["residual_stride"] = as_rows(planner, residual, out.shape)
    return (x, weight, as_rows(planner, bias)[0], factor, residual, out), strides
