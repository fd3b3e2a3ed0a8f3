"""Device code: a matrix product and its epilogue.

A gated product keeps two accumulators, one for each half of the weight. A `window` says where a
tile lies in a matrix: its first row, the number of rows, its first column, and their number.
"""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.codes import rescaled, weight_tile
from rewrite.kernels.gpu.device.numerics import activate, dot, narrow, zero_tile

BAND = tl.constexpr(8)
"""Rows of tiles that are walked column by column, so that neighbours share operands in L2."""


@triton.jit
def _load_tile(
    source: tl.tuple, window: tl.tuple, BLOCK: tl.constexpr, FLIP: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """If `FLIP`, the matrix is stored transposed, and so is the tile."""
    matrix, stride = source
    first, count, start, depth = window
    if SPEC.descriptors:
        corner = (start, first) if FLIP else (first, start)
        if len(matrix.shape) == 3:  # `stride` is then the number of the matrix
            tile = matrix.load([stride, corner[0], corner[1]])
            tile = tile.reshape(tile.shape[1], tile.shape[2])
        else:
            tile = matrix.load([corner[0], corner[1]])
    else:
        stride *= SPEC.unit
        if FLIP:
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
def _add_product(
    sums: tl.tuple, a: tl.tensor, weight: tl.tuple, window: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """`sums` are those of the products and, for a product of integers, of the weight's rows."""
    total, column_sums = sums
    matrix, stride, coding = weight
    if SPEC.bits:
        b = weight_tile(matrix, coding, window, a.dtype, SPEC)
    else:
        b = _load_tile((matrix, stride), window, SPEC.block_n, SPEC.transposed, SPEC)
    total = dot(a, b if SPEC.transposed else b.T, total, SPEC)
    if SPEC.integer:  # the compiler drops the sums that no zero needs
        column_sums += tl.sum(b.to(tl.int32), 1)
    return total, column_sums


@triton.jit
def _finish(
    total: tl.tensor, up: tl.tensor, window: tl.tuple, epilogue: tl.tuple, SPEC: tl.constexpr
) -> None:
    """Apply the epilogue to the sums of one tile of the result, and store it."""
    top, m, left, n = window
    bias, factor, residual, out = epilogue
    rows = tl.arange(0, total.shape[0])[:, None]
    columns = left + tl.arange(0, total.shape[1])[None, :]
    corner, offsets = top.to(tl.int64) * n, rows * n + columns
    inside = (rows < m - top) & (columns < n)
    if bias is not None:
        total += tl.load(bias + columns, columns < n).to(tl.float32)
    total = activate(total, SPEC)
    if SPEC.gated:
        if bias is not None:
            up += tl.load(bias + n + columns, columns < n).to(tl.float32)
        total *= up
    if factor is not None:
        total *= tl.load(factor + corner + offsets, inside).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + corner + offsets, inside).to(tl.float32)
    tl.store(out + corner + offsets, narrow(total, out.dtype.element_ty), inside)


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _multiply_tile(
    index: tl.tensor, operands: tl.tuple, sizes: tl.tuple, epilogue: tl.tuple, SPEC: tl.constexpr
) -> None:
    x, x_stride, notes, weight, up_weight, weight_stride, width, scales, zeros, group = operands
    m, n, k, span, live, owners = sizes
    bias, factor, residual, out = epilogue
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
    if live is not None:  # a tile of dead rows has only its epilogue
        lanes = top + tl.arange(0, SPEC.block_m)
        last = tl.where(tl.max(tl.load(live + lanes, lanes < m, other=0)) > 0, last, first)
    if owners is not None:
        expert = tl.load(owners + top // SPEC.block_m)
        last, before = tl.where(expert < 0, first, last), tl.maximum(expert, 0).to(tl.int64) * n
        if bias is not None:
            epilogue = (bias + before, factor, residual, out)
        if SPEC.bits:
            entries = before * (k // group)
            weight, scales = weight + before * width, scales + entries
            if zeros is not None:
                zeros += entries
        elif SPEC.descriptors:
            weight_stride = tl.maximum(expert, 0)
        else:
            weight += before * k // SPEC.unit * SPEC.unit

    coding = (width, scales, zeros, group)
    skipped = n if SPEC.bits else 0  # both halves of a weight of codes are in one matrix
    blank = zero_tile(SPEC.block_m, SPEC.block_n).to(tl.int32 if SPEC.integer else tl.float32)
    sums, row_sums = (blank, tl.sum(blank, 0)), tl.sum(blank, 1)
    up_sums = sums
    for start in range(first, last, SPEC.block_k):
        a = _load_tile((x, x_stride), (top, m, start, k), SPEC.block_m, False, SPEC)
        sums = _add_product(sums, a, (weight, weight_stride, coding), (left, n, start, k), SPEC)
        if SPEC.integer:
            row_sums += tl.sum(a.to(tl.int32), 1)
        if SPEC.gated:
            window = (skipped + left, skipped + n, start, k)
            up_sums = _add_product(up_sums, a, (up_weight, weight_stride, coding), window, SPEC)

    total, up = sums[0], up_sums[0]
    rows = top + tl.arange(0, SPEC.block_m)[:, None]
    if SPEC.integer:
        noted = notes + 2 * rows.to(tl.int64)
        scale, zero = tl.load(noted, rows < m, other=0.0), tl.load(noted + 1, rows < m, other=0.0)
        inputs = (scale, zero, row_sums[:, None], last - first)
        total = rescaled(sums, inputs, coding, (left, n), SPEC)
        if SPEC.gated:
            up = rescaled(up_sums, inputs, coding, (n + left, 2 * n), SPEC)
    if SPEC.split:
        columns = left + tl.arange(0, SPEC.block_n)[None, :]
        inside = (rows < m) & (columns < n)
        partials = out + (split.to(tl.int64) * m + rows) * n * (1 + SPEC.gated) + columns
        tl.store(partials, total, inside)
        if SPEC.gated:
            tl.store(partials + n, up, inside)
    elif SPEC.block_n * (1 + SPEC.gated) >= 128:
        # Half a tile at a time leaves registers for the epilogue's operands.
        total_left, total_right = _halves(total)
        up_left, up_right = _halves(up)
        _finish(total_left, up_left, (top, m, left, n), epilogue, SPEC)
        _finish(total_right, up_right, (top, m, left + SPEC.block_n // 2, n), epilogue, SPEC)
    else:
        _finish(total, up, (top, m, left, n), epilogue, SPEC)


@triton.jit(do_not_specialize=["x_stride", "weight_stride", "tiles", "m"])
def multiply(
    x: tl.tensor,
    x_stride: tl.int32,
    notes: tl.tensor,
    weight: tl.tensor,
    up_weight: tl.tensor,
    weight_stride: tl.int32,
    width: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group: tl.tensor,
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
    owners: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Tiles of `x @ weight.T`. With `SPEC.split`, raw float32 sums over one `span` of k each.

    With `SPEC.bits`, the weight is dense codes, with one scale for each `group`. With
    `SPEC.integer`, x is codes too, and `notes` has a scale and a zero for each of its rows.
    """
    operands = (x, x_stride, notes, weight, up_weight, weight_stride, width, scales, zeros, group)
    sizes = (m, n, k, span, live, owners)
    epilogue = (bias, factor, residual, out)
    if SPEC.persistent:
        # Flattened, the next tile's loads are in flight during this tile's epilogue.
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _multiply_tile(tl.cast(index, tl.int32), operands, sizes, epilogue, SPEC)
    else:
        _multiply_tile(tl.program_id(0), operands, sizes, epilogue, SPEC)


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
    _finish(total, up, (row, m, left, n), (bias, factor, residual, out), SPEC)
