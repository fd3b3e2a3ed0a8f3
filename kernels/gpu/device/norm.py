"""Device code: RMSNorm and LayerNorm of rows, after an optional add. `FORM` is a `norm.Form`."""

import triton
import triton.language as tl

from rewrite.kernels import options
from rewrite.kernels.gpu.device.numerics import INF, narrow, zero_tile

_SHRINK, _TINY = tl.constexpr(options.SHRINK), tl.constexpr(options.TINY)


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


@triton.jit
def _spread(total: tl.tensor, inside: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Whole rows less their means, and their variances."""
    if FORM.centred:
        total = tl.where(inside, total - tl.sum(total, 1)[:, None] / FORM.width, 0.0)
    return total, tl.sum(total * total, 1)[:, None] / FORM.width


@triton.jit
def _moments(sources: tl.tuple, real: tl.tensor, by: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The means and variances of long rows, each times `by`."""
    columns = tl.arange(0, FORM.block)[None, :]
    mean = zero_tile(FORM.rows, 1)
    if FORM.centred:
        for start in range(0, FORM.width, FORM.block):
            inside = real & (start + columns < FORM.width)
            mean += tl.sum(_load_total(sources, start + columns, inside, FORM) * by, 1)[:, None]
        mean /= FORM.width
    squares = zero_tile(FORM.rows, 1)
    for start in range(0, FORM.width, FORM.block):
        inside = real & (start + columns < FORM.width)
        total = _load_total(sources, start + columns, inside, FORM)
        spread = tl.where(inside, total * by - mean, 0.0)
        squares += tl.sum(spread * spread, 1)[:, None]
    return mean, squares / FORM.width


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
    """The variance is taken around the mean, since E[x²] - E[x]² cancels.

    A LayerNorm takes a row whose variance overflows again, shrunken. No variance of float16 does.
    """
    RETRIES: tl.constexpr = FORM.centred and x.dtype.element_ty != tl.float16
    rows = (tl.program_id(0) * FORM.rows + tl.arange(0, FORM.rows))[:, None]
    real = rows < m
    rows = rows.to(tl.int64)
    sources = (x + rows * x_stride * FORM.unit, residual + rows * residual_stride * FORM.unit)
    targets = (weight, bias, offset, out + rows * FORM.width, total_out + rows * FORM.width)
    columns = tl.arange(0, FORM.block)[None, :]
    by = zero_tile(FORM.rows, 1) + 1.0
    if FORM.width <= FORM.block:
        inside = real & (columns < FORM.width)
        total = _load_total(sources, columns, inside, FORM)
        spread, variance = _spread(total, inside, FORM)
        if RETRIES:
            by = tl.where(variance < INF, by, _SHRINK)
            if tl.min(by) < 1:
                spread, variance = _spread(total * by, inside, FORM)
        scale = tl.rsqrt(variance + tl.where(by < 1, _TINY, eps))
        _store(total, spread * scale, targets, columns, inside, FORM)
    else:
        # The row does not fit in registers, so each pass reads it again, from the cache.
        mean, variance = _moments(sources, real, by, FORM)
        if RETRIES:
            by = tl.where(variance < INF, by, _SHRINK)
            if tl.min(by) < 1:
                mean, variance = _moments(sources, real, by, FORM)
        scale = tl.rsqrt(variance + tl.where(by < 1, _TINY, eps))
        for start in range(0, FORM.width, FORM.block):
            inside = real & (start + columns < FORM.width)
            total = _load_total(sources, start + columns, inside, FORM)
            _store(total, (total * by - mean) * scale, targets, start + columns, inside, FORM)
