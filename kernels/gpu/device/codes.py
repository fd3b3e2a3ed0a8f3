"""Device code: tiles of a quantised weight.

`coding` is the bytes in a row of codes, the scales, the zeros, and the size of a group. A `window`
is as in `linear.py`.
"""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.numerics import narrow


@triton.jit
def _load_codes(
    codes: tl.tensor, width: tl.tensor, window: tl.tuple, SPEC: tl.constexpr
) -> tl.tensor:
    """With one code in each byte. Those past the end of a row mean nothing."""
    first, n, start, _ = window
    lanes = tl.arange(0, SPEC.block_n)[:, None]
    steps = start // (8 // SPEC.bits) + tl.arange(0, SPEC.block_k * SPEC.bits // 8)[None, :]
    places = first.to(tl.int64) * width + (lanes * width + steps)
    tile = tl.load(codes + places, (lanes < n - first) & (steps < width), other=0)
    for level in tl.static_range(3):
        if SPEC.bits <= 4 >> level:
            tile = tl.interleave(tile & ((1 << (4 >> level)) - 1), tile >> (4 >> level))
    return tile


@triton.jit
def _value(tile: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A float8 is read as the float16 with its bits, which needs no support from the chip."""
    if SPEC.float8 == "e5m2":
        tile = (tile.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif SPEC.float8 == "e4m3fn":
        size = (tile & 127).to(tl.uint16) << 7
        bits = ((tile & 128).to(tl.uint16) << 8) | tl.where(size == 127 << 7, 0x7E00, size)  # NaN
        tile = bits.to(tl.float16, bitcast=True) * 256.0  # the exponents' biases differ by 8
    return tile.to(tl.float32)


@triton.jit
def weight_tile(
    codes: tl.tensor, coding: tl.tuple, window: tl.tuple, dtype: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """A tile of `(codes - zeros) * scales`, or of `codes - SPEC.shift` for an integer product."""
    width, scales, zeros, group = coding
    first, n, start, k = window
    tile = _load_codes(codes, width, window, SPEC)
    lanes = tl.arange(0, SPEC.block_n)[:, None]
    steps = start + tl.arange(0, SPEC.block_k)[None, :]
    if SPEC.integer:
        tile = (tile ^ SPEC.shift).to(tl.int8)
    else:
        tile = _value(tile, SPEC)
        entries, listed = (first.to(tl.int64) + lanes) * tl.cdiv(k, group), lanes < n - first
        if SPEC.whole_groups:
            entries += start // group
        else:
            entries, listed = entries + steps // group, listed & (steps < k)
        if zeros is not None:
            tile -= tl.load(zeros + entries, listed, other=0).to(tl.float32)
        tile = narrow(tile * tl.load(scales + entries, listed, other=0.0).to(tl.float32), dtype)
    if not SPEC.whole_steps:  # past the edge, an infinite scale would make a NaN
        tile = tl.where(steps < k, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def unpack(
    codes: tl.tensor,
    width: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """One tile of the whole weight, as floats."""
    steps, coding = tl.cdiv(k, SPEC.block_k), (width, scales, zeros, group)
    first, start = tl.program_id(0) // steps * SPEC.block_n, tl.program_id(0) % steps * SPEC.block_k
    tile = weight_tile(codes, coding, (first, n, start, k), out.dtype.element_ty, SPEC)
    rows = first + tl.arange(0, SPEC.block_n)[:, None]
    columns = start + tl.arange(0, SPEC.block_k)[None, :]
    tl.store(out + rows.to(tl.int64) * k + columns, tile, (rows < n) & (columns < k))


@triton.jit
def _parts(zero: tl.tensor) -> tl.tuple:
    """An integer of size up to 128, and the rest, which is 0 if the zero is itself a code."""
    whole = tl.where(tl.abs(zero) <= 128, zero, 0.0).to(tl.int32)
    return whole, zero - whole.to(tl.float32)


@triton.jit
def rescaled(
    sums: tl.tuple, inputs: tl.tuple, coding: tl.tuple, rows: tl.tuple, SPEC: tl.constexpr
) -> tl.tensor:
    """From sums of products of codes, those of what the codes stand for.

    `rows` is the tile's first row of the weight, and their number. The terms of the zeros can
    nearly cancel, so they are taken out in integers.
    """
    total, column_sums = sums
    _, scales, zeros, _ = coding
    first, n = rows
    x_scale, x_zero, row_sums, depth = inputs
    columns = first + tl.arange(0, SPEC.block_n)[None, :]
    rest = 0.0
    if SPEC.x_zeros:
        x_whole, x_rest = _parts(x_zero)
        total -= x_whole * column_sums[None, :]
        row_sums -= x_whole * depth
        rest = x_rest * column_sums[None, :]
    if zeros is not None or SPEC.shift:
        zero = tl.full(columns.shape, -SPEC.shift, tl.float32)
        if zeros is not None:
            zero += tl.load(zeros + columns, columns < n, other=0).to(tl.float32)
        whole, fraction = _parts(zero)
        total -= whole * row_sums
        rest += fraction * row_sums
        if SPEC.x_zeros:
            rest -= x_rest * depth * zero
    scale = tl.load(scales + columns, columns < n, other=0.0).to(tl.float32)
    return (total.to(tl.float32) - rest) * x_scale * scale
