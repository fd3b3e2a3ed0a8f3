"""Device code: a matrix product and its epilogue. `SPEC` is a `linear.Specialization`.

A gated product keeps two accumulators, one for each half of the weight.
"""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.codes import rescaled, weight_tile
from rewrite.kernels.gpu.device.numerics import activate, dot, narrow, zero_tile

BAND = tl.constexpr(8)
"""Rows of tiles that are walked column by column, so that neighbours share operands in L2."""


@triton.jit
def _load_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    BLOCK: tl.constexpr,
    K_FIRST: tl.constexpr,
    SPEC: tl.constexpr,
    STACKED: tl.constexpr = False,
) -> tl.tensor:
    """A tile of a `[count, depth]` matrix, or of a `[depth, count]` one if `K_FIRST`."""
    if SPEC.descriptors:
        corner = (start, first) if K_FIRST else (first, start)
        if STACKED:  # `stride` is then the number of the matrix
            tile = matrix.load([stride, corner[0], corner[1]])
            tile = tile.reshape(tile.shape[1], tile.shape[2])
        else:
            tile = matrix.load([corner[0], corner[1]])
    else:
        stride *= SPEC.unit
        if K_FIRST:
            steps, lanes = tl.arange(0, SPEC.block_k)[:, None], tl.arange(0, BLOCK)[None, :]
            pointers = matrix + tl.cast(start, tl.int64) * stride + first + (steps * stride + lanes)
        else:
            lanes, steps = tl.arange(0, BLOCK)[:, None], tl.arange(0, SPEC.block_k)[None, :]
            pointers = matrix + first.to(tl.int64) * stride + start + (lanes * stride + steps)
        inside = lanes < count - first
        if not SPEC.whole_steps:
            inside &= steps < depth - start
        tile = tl.load(pointers, inside, other=0.0)
    return tile


@triton.jit
def _finish(
    total: tl.tensor,
    up: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    epilogue: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Apply the epilogue to the sums of one tile, and store it."""
    bias, factor, residual, out = epilogue
    rows = tl.arange(0, total.shape[0])[:, None]
    columns = left + tl.arange(0, total.shape[1])[None, :]
    corner, offsets = top.to(tl.int64) * n, rows * n + columns
    inside = (rows < m - top) & (columns < n)
    if SPEC.bias:
        total += tl.load(bias + columns, columns < n).to(tl.float32)
    total = activate(total, SPEC)
    if SPEC.gated:
        if SPEC.bias:
            up += tl.load(bias + n + columns, columns < n).to(tl.float32)
        total *= up
    if SPEC.factor:
        total *= tl.load(factor + corner + offsets, inside).to(tl.float32)
    if SPEC.residual:
        total += tl.load(residual + corner + offsets, inside).to(tl.float32)
    tl.store(out + corner + offsets, narrow(total, out.dtype.element_ty), inside)


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _multiply_tile(
    index: tl.tensor, operands: tl.tuple, sizes: tl.tuple, epilogue: tl.tuple, SPEC: tl.constexpr
) -> None:
    x, weight, up_weight, x_stride, weight_stride = operands
    m, n, k, span, live, notes = sizes
    tiles_m, tiles_n = tl.cdiv(m, SPEC.block_m), tl.cdiv(n, SPEC.block_n)
    first, last = 0, k
    if SPEC.split:
        split = index // (tiles_m * tiles_n)
        index %= tiles_m * tiles_n
        first = split * span
        last = first + tl.minimum(span, k - first)
    band, place = index // (BAND * tiles_n), index % (BAND * tiles_n)
    height = tl.minimum(tiles_m - band * BAND, BAND)
    top = (band * BAND + place % height) * SPEC.block_m
    left = place // height * SPEC.block_n
    if SPEC.live:  # a tile of dead rows has only its epilogue
        lanes = top + tl.arange(0, SPEC.block_m)
        last = tl.where(tl.max(tl.load(live + lanes, lanes < m, other=0)) > 0, last, first)
    if SPEC.grouped:
        expert = tl.load(live + top // SPEC.block_m)
        last, before = tl.where(expert < 0, first, last), tl.maximum(expert, 0).to(tl.int64) * n
        epilogue = (epilogue[0] + before, epilogue[1], epilogue[2], epilogue[3])
        if SPEC.bits:
            codes, width, scales, zeros, group = weight
            entries = before * (k // group)
            weight = (codes + before * width, width, scales + entries, zeros + entries, group)
        elif SPEC.descriptors:
            weight_stride = tl.maximum(expert, 0)
        else:
            weight += before * k // SPEC.unit * SPEC.unit

    total = zero_tile(SPEC.block_m, SPEC.block_n)
    up = zero_tile(SPEC.block_m, SPEC.block_n)
    if SPEC.integer:
        total, up = total.to(tl.int32), up.to(tl.int32)
        row_sums, column_sums, up_sums = tl.sum(total, 1), tl.sum(total, 0), tl.sum(up, 0)
    for start in range(first, last, SPEC.block_k):
        a = _load_tile(x, x_stride, top, m, start, k, SPEC.block_m, False, SPEC)
        if SPEC.bits:
            b = weight_tile(weight, left, n, start, k, a.dtype, SPEC)
        else:
            b = _load_tile(
                weight,
                weight_stride,
                left,
                n,
                start,
                k,
                SPEC.block_n,
                SPEC.transposed,
                SPEC,
                SPEC.grouped,
            )
        total = dot(a, b if SPEC.transposed else b.T, total, SPEC)
        if SPEC.integer:  # the compiler drops the sums that no zero needs
            row_sums += tl.sum(a.to(tl.int32), 1)
            column_sums += tl.sum(b.to(tl.int32), 1)
        if SPEC.gated:
            if SPEC.bits:
                b = weight_tile(weight, n + left, 2 * n, start, k, a.dtype, SPEC)
            else:
                b = _load_tile(
                    up_weight, weight_stride, left, n, start, k, SPEC.block_n, SPEC.transposed, SPEC
                )
            up = dot(a, b if SPEC.transposed else b.T, up, SPEC)
            if SPEC.integer:
                up_sums += tl.sum(b.to(tl.int32), 1)

    if SPEC.integer:
        rows = top + tl.arange(0, SPEC.block_m)[:, None]
        noted = notes + 2 * rows.to(tl.int64)
        scale, zero = tl.load(noted, rows < m, other=0.0), tl.load(noted + 1, rows < m, other=0.0)
        inputs = (scale, zero, row_sums[:, None], last - first)
        total = rescaled(total, column_sums, inputs, weight, left, n, SPEC)
        if SPEC.gated:
            up = rescaled(up, up_sums, inputs, weight, n + left, 2 * n, SPEC)
    if SPEC.split:
        rows = top + tl.arange(0, SPEC.block_m)[:, None]
        columns = left + tl.arange(0, SPEC.block_n)[None, :]
        inside = (rows < m) & (columns < n)
        partials = epilogue[3] + (split.to(tl.int64) * m + rows) * n * (1 + SPEC.gated) + columns
        tl.store(partials, total, inside)
        if SPEC.gated:
            tl.store(partials + n, up, inside)
    elif SPEC.block_n * (1 + SPEC.gated) >= 128:
        # Half a tile at a time leaves registers for the epilogue's operands.
        total_left, total_right = _halves(total)
        up_left, up_right = _halves(up)
        _finish(total_left, up_left, top, left, m, n, epilogue, SPEC)
        _finish(total_right, up_right, top, left + SPEC.block_n // 2, m, n, epilogue, SPEC)
    else:
        _finish(total, up, top, left, m, n, epilogue, SPEC)


@triton.jit(do_not_specialize=["x_stride", "weight_stride", "tiles", "m"])
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    up_weight: tl.tensor,
    x_stride: tl.int32,
    weight_stride: tl.int32,
    tiles: tl.int32,
    m: tl.int32,
    n: tl.tensor,
    k: tl.tensor,
    span: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Tiles of `x @ weight.T`. With `SPEC.split`, raw float32 sums over one `span` of k each."""
    operands = (x, weight, up_weight, x_stride, weight_stride)
    sizes = (m, n, k, span, live, out)
    epilogue = (bias, factor, residual, out)
    if SPEC.persistent:
        # Flattened, the next tile's loads are in flight during this tile's epilogue.
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _multiply_tile(tl.cast(index, tl.int32), operands, sizes, epilogue, SPEC)
    else:
        _multiply_tile(tl.program_id(0), operands, sizes, epilogue, SPEC)


@triton.jit(do_not_specialize=["x_stride", "tiles", "m"])
def multiply_codes(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    notes: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    x_stride: tl.int32,
    tiles: tl.int32,
    m: tl.int32,
    n: tl.tensor,
    k: tl.tensor,
    span: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """The same for a dense quantised weight, which has one scale for each `group` codes.

    With `SPEC.integer`, x is codes too, and `notes` has a scale and a zero for each of its rows.
    """
    operands = (x, (codes, width, scales, zeros, group), out, x_stride, x_stride)
    sizes = (m, n, k, span, live, notes)
    _multiply_tile(tl.program_id(0), operands, sizes, (bias, factor, residual, out), SPEC)


@triton.jit(do_not_specialize=["splits", "m"])
def sum_splits(
    partials: tl.tensor,
    splits: tl.int32,
    m: tl.int32,
    n: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Add the partial sums in a fixed order, which atomics would not, and finish them."""
    row = tl.program_id(0) // tl.cdiv(n, BLOCK)
    left = tl.program_id(0) % tl.cdiv(n, BLOCK) * BLOCK
    columns = left + tl.arange(0, BLOCK)[None, :]
    total = zero_tile(1, BLOCK)
    up = zero_tile(1, BLOCK)
    for split in range(splits):
        part = partials + (tl.cast(split, tl.int64) * m + row) * n * (1 + SPEC.gated) + columns
        total += tl.load(part, columns < n)
        if SPEC.gated:
            up += tl.load(part + n, columns < n)
    _finish(total, up, row, left, m, n, (bias, factor, residual, out), SPEC)
