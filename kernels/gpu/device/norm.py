"""Device code: RMSNorm and LayerNorm, after an optional add."""

import triton
import triton.language as tl

from rewrite.kernels import options
from rewrite.kernels.gpu.device.numerics import INF, narrow, zero_tile

_SHRINK, _TINY = tl.constexpr(options.SHRINK), tl.constexpr(options.TINY)


@triton.jit
def _load_total(sources: tl.tuple, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x, residual = sources
    total = tl.load(x + columns, inside, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + columns, inside, other=0.0).to(tl.float32)
        # The statistics are those of the sum as the rest of the program sees it.
        total = narrow(total, x.dtype.element_ty).to(tl.float32)
    return total


@triton.jit
def _store(
    total: tl.tensor, scaled: tl.tensor, targets: tl.tuple, columns: tl.tensor, inside: tl.tensor
) -> None:
    weight, bias, offset, out, total_out = targets
    # Loaded in the tile's own shape, the weights need no trip through shared memory.
    columns = tl.broadcast_to(columns, inside.shape)
    if weight is not None:
        scaled *= tl.load(weight + columns, inside).to(tl.float32) + offset
    if bias is not None:
        scaled += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + columns, narrow(scaled, out.dtype.element_ty), inside)
    if total_out is not None:
        tl.store(total_out + columns, narrow(total, out.dtype.element_ty), inside)


@triton.jit
def _spread(total: tl.tensor, inside: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Whole rows less their means, and their variances."""
    if SPEC.centred:
        total = tl.where(inside, total - tl.sum(total, 1)[:, None] / SPEC.width, 0.0)
    return total, tl.sum(total * total, 1)[:, None] / SPEC.width


@triton.jit
def _moments(sources: tl.tuple, real: tl.tensor, by: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The means and variances of long rows, each times `by`."""
    columns = tl.arange(0, SPEC.block)[None, :]
    mean = zero_tile(SPEC.rows, 1)
    if SPEC.centred:
        for start in range(0, SPEC.width, SPEC.block):
            inside = real & (start + columns < SPEC.width)
            mean += tl.sum(_load_total(sources, start + columns, inside) * by, 1)[:, None]
        mean /= SPEC.width
    squares = zero_tile(SPEC.rows, 1)
    for start in range(0, SPEC.width, SPEC.block):
        inside = real & (start + columns < SPEC.width)
        total = _load_total(sources, start + columns, inside)
        spread = tl.where(inside, total * by - mean, 0.0)
        squares += tl.sum(spread * spread, 1)[:, None]
    return mean, squares / SPEC.width


@triton.jit(do_not_specialize=["x_stride", "residual_stride", "m"])
def normalize(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total_out: tl.tensor,
    live: tl.tensor,
    x_stride: tl.int32,
    residual_stride: tl.int32,
    m: tl.int32,
    eps: tl.float32,
    offset: tl.float32,
    SPEC: tl.constexpr,
) -> None:
    """The variance is taken around the mean, since E[x²] - E[x]² cancels.

    A LayerNorm takes a row whose variance overflows again, shrunken. No variance of float16 does.
    """
    RETRIES: tl.constexpr = SPEC.centred and x.dtype.element_ty != tl.float16
    rows = (tl.program_id(0) * SPEC.rows + tl.arange(0, SPEC.rows))[:, None]
    real = rows < m
    rows = rows.to(tl.int64)
    read = rows
    if live is not None:  # a dead row repeats the first, which is in the cache
        read = tl.where(tl.load(live + rows, real, other=0) > 0, rows, 0)
    x += read * x_stride * SPEC.unit
    out += rows * SPEC.width
    if residual is not None:
        residual += read * residual_stride * SPEC.unit
        total_out += rows * SPEC.width
    sources, targets = (x, residual), (weight, bias, offset, out, total_out)
    columns = tl.arange(0, SPEC.block)[None, :]
    by = zero_tile(SPEC.rows, 1) + 1.0
    if SPEC.width <= SPEC.block:
        inside = real & (columns < SPEC.width)
        total = _load_total(sources, columns, inside)
        spread, variance = _spread(total, inside, SPEC)
        if RETRIES:
            by = tl.where(variance < INF, by, _SHRINK)
            if tl.min(by) < 1:
                spread, variance = _spread(total * by, inside, SPEC)
        scale = tl.rsqrt(variance + tl.where(by < 1, _TINY, eps))
        _store(total, spread * scale, targets, columns, inside)
    else:
        # The row does not fit in registers, so each pass reads it again, from the cache.
        mean, variance = _moments(sources, real, by, SPEC)
        if RETRIES:
            by = tl.where(variance < INF, by, _SHRINK)
            if tl.min(by) < 1:
                mean, variance = _moments(sources, real, by, SPEC)
        scale = tl.rsqrt(variance + tl.where(by < 1, _TINY, eps))
        for start in range(0, SPEC.width, SPEC.block):
            inside = real & (start + columns < SPEC.width)
            total = _load_total(sources, start + columns, inside)
            _store(total, (total * by - mean) * scale, targets, start + columns, inside)
