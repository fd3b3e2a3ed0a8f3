"""`activation(x @ weight.T + bias) * factor + residual`, from one row to thousands."""

from __future__ import annotations

import math
from collections.abc import Callable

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
    x, (stride,) = k.tensor(form.dtype), k.integers("row_stride")

    def gather(top: Int, height: Int, front: Int, size: Int, rows: Callable[[Int], Memory]) -> None:
        with k.loop(0, height) as row:
            copy_row(k, x + ((top + row) * stride + front), size, rows(row))

    Product(k, form).write(gather, lambda row, front: x + (row * stride + front))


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
    weight_stride, fix_weight = (0, None) if packed else operands.as_rows(stored, stored.shape)
    x_stride, fix_x = operands.as_rows(x, x.shape)
    factor_stride, fix_factor = operands.as_rows(factor, shape)
    residual_stride, fix_residual = operands.as_rows(residual, shape)
    launch = machine.compiled(write, target, form).bound(
        **product.blocking(target, math.prod(batch), shape[-1], depth, gated),
        row_stride=x_stride,
        weight_stride=weight_stride,
        factor_stride=factor_stride,
        residual_stride=residual_stride,
    )
    fixes = fix_x, fix_weight, operands.as_vector(bias), fix_factor, fix_residual
    return operands.returning(operands.fixing(launch, *fixes), operands.allocator(shape, x.dtype))
