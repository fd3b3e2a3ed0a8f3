"""Device code: rotary position embedding."""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.numerics import narrow


@triton.jit
def _load_pairs(
    source: tl.tensor, strides: tl.tuple, place: tl.tuple, real: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The first and the second element of each pair, in some rows."""
    source += (place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2]) * SPEC.unit
    if SPEC.interleaved:
        columns = tl.arange(0, 2 * SPEC.block)[None, :]
        both = tl.load(source + columns, real & (columns < 2 * SPEC.half))
        first, second = both.reshape(SPEC.rows, SPEC.block, 2).split()
    else:
        columns = tl.arange(0, SPEC.block)[None, :]
        first = tl.load(source + columns, real & (columns < SPEC.half))
        second = tl.load(source + SPEC.half + columns, real & (columns < SPEC.half))
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit(do_not_specialize=range(4, 16))
def rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    x_outer: tl.int64,
    x_middle: tl.int64,
    x_inner: tl.int64,
    cos_outer: tl.int64,
    cos_middle: tl.int64,
    cos_inner: tl.int64,
    sin_outer: tl.int64,
    sin_middle: tl.int64,
    sin_inner: tl.int64,
    middle: tl.int32,
    inner: tl.int32,
    count: tl.int32,
    SPEC: tl.constexpr,
) -> None:
    """Some of the `count` rows of `[outer, middle, inner, width]`. Strides are in `SPEC.unit`."""
    rows = (tl.program_id(0) * SPEC.rows + tl.arange(0, SPEC.rows))[:, None]
    real = rows < count
    outer, within = (rows // inner // middle).to(tl.int64), (rows // inner % middle).to(tl.int64)
    place = (outer, within, (rows % inner).to(tl.int64))
    a, b = _load_pairs(x, (x_outer, x_middle, x_inner), place, real, SPEC)
    cos_a, cos_b = _load_pairs(cos, (cos_outer, cos_middle, cos_inner), place, real, SPEC)
    sin_a, sin_b = _load_pairs(sin, (sin_outer, sin_middle, sin_inner), place, real, SPEC)
    first = narrow(a * cos_a - b * sin_a, out.dtype.element_ty)
    second = narrow(b * cos_b + a * sin_b, out.dtype.element_ty)
    out += rows.to(tl.int64) * (2 * SPEC.half)
    if SPEC.interleaved:
        columns = tl.arange(0, 2 * SPEC.block)[None, :]
        both = tl.join(first, second).reshape(SPEC.rows, 2 * SPEC.block)
        tl.store(out + columns, both, real & (columns < 2 * SPEC.half))
    else:
        columns = tl.arange(0, SPEC.block)[None, :]
        tl.store(out + columns, first, real & (columns < SPEC.half))
        tl.store(out + SPEC.half + columns, second, real & (columns < SPEC.half))
