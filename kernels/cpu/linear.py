"""`activation(x @ weight.T + bias) * factor + residual`, from one row to thousands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rewrite.kernels.cpu import product
from rewrite.kernels.cpu.jit import machine, operands
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.cpu.product import Form, Product
from rewrite.kernels.cpu.tile import copy_row


def write(k: Builder, form: Form) -> None:
    multiply(k, form.dtype, lambda: Product(k, form))


def multiply(k: Builder, dtype: torch.dtype, declare: Callable[[], Product]) -> None:
    """Declares x, and writes its product with the rows of a weight."""
    x, (stride,) = k.tensor(dtype), k.integers("row_stride")

    def gather(top: Int, height: Int, front: Int, size: Int, rows: Callable[[Int], Memory]) -> None:
        with k.loop(0, height) as row:
            copy_row(k, x + ((top + row) * stride + front), size, rows(row))

    declare().write(gather, lambda row, front: x + (row * stride + front))


def prepare(
    target: Target,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str,
    gated: bool,
    packed: bool,
    slope: float = 0.01,
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None], Tensor]:
    """A function of tensors like these. If `packed`, it takes `product.pack` of the weight."""
    *batch, depth = x.shape
    shape = *batch, weight.shape[0] // (1 + gated)
    by_columns = weight.stride(1) != 1 and weight.stride(0) == 1
    form = Form(
        x.dtype,
        "packed" if packed else "by columns" if by_columns else "by rows",
        activation,
        gated,
        *(tensor is not None for tensor in (bias, factor, residual)),
    )._replace(slope=slope)
    stored = weight.T if by_columns else weight
    numbers, fixes = arranged(x, None if packed else stored, bias, factor, residual, shape)
    launch = machine.compiled(write, target, form).bound(
        **product.blocking(target, math.prod(batch), shape[-1], depth, gated), **numbers
    )
    return operands.returning(operands.fixing(launch, *fixes), operands.allocator(shape, x.dtype))


def arranged(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    shape: Sequence[int],
) -> tuple[dict[str, int], Sequence[operands.Fix | None]]:
    """The strides that a kernel takes, and the copy that each tensor needs first."""
    row, fix_x = operands.as_rows(x, x.shape)
    weight_row, fix_weight = operands.as_rows(weight, () if weight is None else weight.shape)
    factor_row, fix_factor = operands.as_rows(factor, shape)
    residual_row, fix_residual = operands.as_rows(residual, shape)
    strides = dict(row_stride=row, weight_stride=weight_row)
    strides |= dict(factor_stride=factor_row, residual_stride=residual_row)
    return strides, (fix_x, fix_weight, operands.as_vector(bias), fix_factor, fix_residual)
