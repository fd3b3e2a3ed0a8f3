"""`activation(x @ weight.T + bias) * factor + residual`, from one row to thousands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu import few_rows, product, routing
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
            copy_row(k, x + (p.source(top + row) * stride + front), size, rows(row))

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
    chosen: Tensor | None = None,
) -> Tensor:
    """`rest` is bias, factor, residual and live. If `packed`, see `panels.pack_weight`.

    With `chosen`, weight and bias are stacks, and it picks from them for each row of the result.
    """
    depth, (*epilogue, live), grouped = x.shape[-1], rest, chosen is not None
    out = result_of(planner, x, weight, gated, chosen)
    rows, features = math.prod(out.shape[:-1]), out.shape[-1]
    by_columns = weight.stride(-1) != 1 and weight.stride(-2) == 1
    given = (tensor is not None for tensor in epilogue)
    layout: Any = "packed" if packed else "by columns" if by_columns else "by rows"
    spec = Specialization(x.dtype, layout, activation, gated, *given)
    spec = spec._replace(slope=slope, listed=grouped, grouped=grouped)
    stored = weight.mT if layout == "by columns" else weight
    tensors, strides = arranged(planner, x, stored, bool(packed), *epilogue, out)
    limit, groups = few_rows.max_rows(x.dtype, layout), len(weight) * grouped
    many = spec._replace(listed=grouped or live is not None)
    # Both are built now, so that no later length waits for the compiler.
    for kernel, own in ((write, many), (few_rows.write, spec)) if limit else ():
        machine.compiled(kernel, planner.target, own)
    if rows <= limit * max(groups // 2, 1):
        sizes = few_rows.blocking(planner.target, rows, features, depth, gated)
        kernel, live, sizes["height"] = few_rows.write, None, limit
    else:
        sizes = product.blocking(planner.target, rows, features, depth, gated, x.dtype, groups)
        kernel, spec = write, many
    lists = lists_of(planner, out, live, chosen, groups, sizes["height"])
    planner.launch(kernel, spec, *tensors, *lists, **strides, **sizes)
    return out


def result_of(planner: Planner, x: Tensor, weight: Tensor, gated: bool, chosen: Any) -> Tensor:
    batch = x.shape[:-1] if chosen is None else chosen.shape
    return planner.empty((*batch, weight.shape[-2] // (1 + gated)), x.dtype)


def lists_of(
    planner: Planner, out: Tensor, live: Any, chosen: Any, groups: int, height: int
) -> list[Tensor]:
    """Those that say which rows a product computes."""
    return routing.routed(planner, chosen, groups, height) if groups else listed(planner, live, out)


def arranged(
    planner: Planner, x: Tensor, weight: Tensor, packed: bool, *rest: Any
) -> tuple[Sequence[Any], dict[str, int]]:
    """x, weight, bias, factor, residual and result as a kernel takes them, and their strides."""
    (bias, factor, residual, out), strides = rest, {}
    strides["repeats"] = math.prod(out.shape[:-1]) // math.prod(x.shape[:-1])
    x, strides["row_stride"] = as_rows(planner, x)
    weight, strides["weight_stride"] = (weight, 0) if packed else as_rows(planner, weight)
    factor, strides["factor_stride"] = as_rows(planner, factor, out.shape)
    residual, strides["residual_stride"] = as_rows(planner, residual, out.shape)
    return (x, weight, as_rows(planner, bias)[0], factor, residual, out), strides
