"""Device code: RMSNorm and LayerNorm of rows, after an optional add. `FORM` is a `norm.Form`."""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.numerics import narrow, zero_tile


@triton.jit
def _load_total(
    sources: tl.tuple, columns: tl.tensor, inside: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    x, residual = sources
    total = tl.load(x + columns, inside, other=0.0).to(tl.float32)
    if FORM.residual:
        total += tl.load(residual + columns, inside, other=0.0).to(tl.float32)
        # The statistics are those of the sum as the rest of the program sees it.
        total = narrow(total, x.dtype.element_ty).to(tl.float32)
    return total


@triton.jit
def _store(
    total: tl.tensor,
    scaled: tl.tensor,
    targets: tl.tuple,
    columns: tl.tensor,
    inside: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    weight, bias, offset, out, total_out = targets
    # Loaded in the tile's own shape, the weights need no trip through shared memory.
    columns = tl.broadcast_to(columns, inside.shape)
    if FORM.weight:
        scaled *= tl.load(weight + columns, inside).to(tl.float32) + offset
    if FORM.bias:
        scaled += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + columns, narrow(scaled, out.dtype.element_ty), inside)
    if FORM.residual:
        tl.store(total_out + columns, narrow(total, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["x_stride", "residual_stride", "m"])
def normalize(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total_out: tl.tensor,
    x_stride: tl.int32,
    residual_stride: tl.int32,
    m: tl.int32,
    eps: tl.float32,
    offset: tl.float32,
    FORM: tl.constexpr,
) -> None:
    """The variance is taken around the mean, since E[x²] - E[x]² cancels."""
    rows = (tl.program_id(0) * FORM.rows + tl.arange(0, FORM.rows))[:, None]
    real = rows < m
    rows = rows.to(tl.int64)
    sources = (x + rows * x_stride * FORM.unit, residual + rows * residual_stride * FORM.unit)
    targets = (weight, bias, offset, out + rows * FORM.width, total_out + rows * FORM.width)
    columns = tl.arange(0, FORM.block)[None, :]
    if FORM.width <= FORM.block:
        inside = real & (columns < FORM.width)
        total = _load_total(sources, columns, inside, FORM)
        spread = total
        if FORM.centred:
            spread = tl.where(inside, total - tl.sum(total, 1)[:, None] / FORM.width, 0.0)
        scale = tl.rsqrt(tl.sum(spread * spread, 1)[:, None] / FORM.width + eps)
        _store(total, spread * scale, targets, columns, inside, FORM)
    else:
        # The row does not fit in registers, so each pass reads it again, from the cache.
        mean = zero_tile(FORM.rows, 1)
        if FORM.centred:
            for start in range(0, FORM.width, FORM.block):
                inside = real & (start + columns < FORM.width)
                mean += tl.sum(_load_total(sources, start + columns, inside, FORM), 1)[:, None]
            mean /= FORM.width
        squares = zero_tile(FORM.rows, 1)
        for start in range(0, FORM.width, FORM.block):
            inside = real & (start + columns < FORM.width)
            total = _load_total(sources, start + columns, inside, FORM)
            spread = tl.where(inside, total - mean, 0.0)
            squares += tl.sum(spread * spread, 1)[:, None]
        scale = tl.rsqrt(squares / FORM.width + eps)
        for start in range(0, FORM.width, FORM.block):
            inside = real & (start + columns < FORM.width)
            total = _load_total(sources, start + columns, inside, FORM)
            _store(total, (total - mean) * scale, targets, start + columns, inside, FORM)
