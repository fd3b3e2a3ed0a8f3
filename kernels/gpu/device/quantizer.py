"""Device code: round the rows of a layer's input to codes."""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.numerics import INTERPRETED, at_least, at_most, filled, narrow


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Round half to even. `abs` keeps a product in x from being fused with the sum."""
    size = (tl.abs(x) + 2.0**23) - 2.0**23
    return tl.where(tl.abs(x) < 2.0**23, tl.where(x < 0, -size, size), x)


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(x, dtype).to(tl.float32)


@triton.jit
def _own_range(numbers: tl.tensor, COUNT: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """A scale and a zero. Each step is rounded to the input's dtype, as PyTorch's own steps are."""
    dtype: tl.constexpr = numbers.dtype.element_ty
    below, above = filled(SPEC.block, 0.0), filled(SPEC.block, 0.0)
    for start in range(0, COUNT, SPEC.block):
        columns = start + tl.arange(0, SPEC.block)
        x = tl.load(numbers + columns, columns < COUNT, other=0.0).to(tl.float32)
        below, above = at_least(below, -x), at_least(above, x)
    nan = tl.sum(tl.where(above == above, 0.0, above))  # `tl.max` drops a NaN
    below, above = tl.max(below) + nan, tl.max(above) + nan
    if SPEC.quantize == "symmetric":
        span, levels = at_least(below, above), (SPEC.high - SPEC.low) / 2
    else:
        span, levels = _rounded(below + above, dtype), (SPEC.high - SPEC.low) / 1
    # To divide by a Python number, PyTorch on a GPU multiplies by its reciprocal.
    scale = tl.div_rn(span, levels) if INTERPRETED else span * tl.div_rn(1.0, levels)
    scale, zero = _rounded(at_least(_rounded(scale, dtype), SPEC.eps), dtype), 0.0
    if SPEC.quantize == "asymmetric":
        zero = at_most(SPEC.low + _nearest(_rounded(tl.div_rn(below, scale), dtype)), SPEC.high)
    return scale, zero


@triton.jit(do_not_specialize=["x_stride", "scale_stride", "zero_stride"])
def quantize_rows(
    x: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    x_stride: tl.int32,
    scale_stride: tl.int32,
    zero_stride: tl.int32,
    ends: tl.tensor,
    out: tl.tensor,
    notes: tl.tensor,
    live: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """A row's codes and its `notes` (scale and zero), or else what the codes stand for."""
    row = tl.program_id(0).to(tl.int64)
    x += row * x_stride * SPEC.unit
    if scales is not None:
        scale, zero = tl.load(scales + row * scale_stride).to(tl.float32), 0.0
        if zeros is not None:
            zero = _nearest(tl.load(zeros + row * zero_stride).to(tl.float32))
    elif ends is None:
        scale, zero = _own_range(x, SPEC.width, SPEC)
    else:
        scale, zero = _own_range(ends, 2, SPEC)
    if live is not None:  # a dead row must stay finite, and a row of zeros can give 0 / 0
        is_live = tl.load(live + row) != 0
        scale, zero = tl.where(is_live, scale, 0.0), tl.where(is_live, zero, 0.0)
    if SPEC.integer:
        tl.store(notes + 2 * row, scale)
        tl.store(notes + 2 * row + 1, zero - SPEC.shift)
    for start in range(0, SPEC.width, SPEC.block):
        columns = start + tl.arange(0, SPEC.block)
        y = tl.load(x + columns, columns < SPEC.width, other=0.0).to(tl.float32)
        if SPEC.quantize != "codes":
            y = _nearest(tl.div_rn(y, scale) if SPEC.divide else y * tl.div_rn(1.0, scale)) + zero
        y = tl.where(y == y, tl.minimum(tl.maximum(y, SPEC.low), SPEC.high), 0.0)
        y = y - SPEC.shift if SPEC.integer else (y - zero) * scale
        y = narrow(y, out.dtype.element_ty)
        tl.store(out + row * SPEC.width + columns, y, columns < SPEC.width)
