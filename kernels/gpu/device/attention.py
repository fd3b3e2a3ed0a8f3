"""Device code: tiled attention with an online softmax.

A program owns one tile of query rows and sweeps over the keys. For each row it keeps the `peak`
score so far, the `mass` of the weights relative to that peak, and the weighted sum `mixed` of the
values. Its `operands` are what `attend` gathers for all its sweeps.
"""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.numerics import INF, LOG2E, dot, filled, narrow, zero_tile
from rewrite.kernels.gpu.device.scores import load_mask, mask_rows, score
from rewrite.kernels.gpu.device.skipping import SPANS, hidden_ceiling, read_survey, triangle_tops

UNDERFLOW = tl.constexpr(-104.0)
"""The exponential of anything less is zero in float32."""

TRUSTED = tl.constexpr(2.0**20)
"""The range of peaks in which `_sweep_plain` is accurate."""


@triton.jit
def _load_rows(
    source: tl.tuple,
    start: tl.tensor,
    keys: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """One tile of keys or values, with zeros past either edge. `keys` is None for an inner one."""
    if SPEC.descriptors:
        descriptor, batch, head = source
        tile = descriptor.load([batch, head, start, 0]).reshape(SPEC.block_n, BLOCK)
    else:
        first, stride = source
        rows = tl.arange(0, SPEC.block_n)[:, None]
        columns = tl.arange(0, BLOCK)[None, :]
        pointers = first + tl.cast(start, tl.int64) * stride + (rows * stride + columns)
        if keys is not None:
            tile = tl.load(pointers, (rows < keys - start) & (columns < WIDTH), other=0.0)
        elif WIDTH < BLOCK:
            tile = tl.load(pointers, columns < WIDTH, other=0.0)
        else:
            tile = tl.load(pointers)
    return tile


@triton.jit
def _weigh(products: tl.tensor, factor: tl.tensor, peak: tl.tensor, mass: tl.tensor) -> tl.tuple:
    """One multiply-add and one exp2 a score. Earlier weights must be multiplied by `decay`."""
    raised = tl.maximum(peak, tl.max(products, 1) * factor)
    weights = tl.exp2(products * factor - raised[:, None])
    decay = tl.exp2(peak - raised)
    return (weights, decay), raised, mass * decay + tl.sum(weights, 1)


@triton.jit
def _products(q: tl.tensor, k: tl.tuple, start: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return dot(q, _load_rows(k, start, None, SPEC.width, SPEC.block_e, SPEC).T, None, SPEC)


@triton.jit
def _mix(
    mixed: tl.tensor, weighed: tl.tuple, v: tl.tuple, start: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    weights, decay = weighed
    tile = _load_rows(v, start, None, SPEC.v_width, SPEC.block_f, SPEC)
    return dot(narrow(weights, tile.dtype), tile, mixed * decay[:, None], SPEC)


@triton.jit
def _sweep_plain(operands: tl.tuple, clear: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Sweep whole tiles whose scores are only scaled. Returns the state, and where it stopped."""
    q, k, v, _, _, _, terms = operands
    first, last = clear
    factor = terms.scale * LOG2E
    peak = filled(SPEC.block_m, -TRUSTED)
    mass = filled(SPEC.block_m, 0.0)
    mixed = zero_tile(SPEC.block_m, SPEC.block_f)
    if not SPEC.overlaps:
        for start in range(first, last, SPEC.block_n):
            weighed, peak, mass = _weigh(_products(q, k, start, SPEC), factor, peak, mass)
            mixed = _mix(mixed, weighed, v, start, SPEC)
    elif first < last:
        # The values are mixed in one step late. Nothing in a step then waits for that product, so
        # the tensor cores compute it while the other units do the next softmax.
        weighed, peak, mass = _weigh(_products(q, k, first, SPEC), factor, peak, mass)
        for start in range(first + SPEC.block_n, last, SPEC.block_n):
            products = _products(q, k, start, SPEC)
            mixed = _mix(mixed, weighed, v, start - SPEC.block_n, SPEC)
            weighed, peak, mass = _weigh(products, factor, peak, mass)
        mixed = _mix(mixed, weighed, v, last - SPEC.block_n, SPEC)
    # The multiply-add does not round its product, but the peak is rounded. For huge scores that
    # gap overflows exp2, so the work is dropped and left to the general sweep.
    trusted = tl.max(tl.abs(peak)) < TRUSTED
    peak = tl.where(trusted, peak * (1 / LOG2E), -INF)
    state = (peak, tl.where(trusted, mass, 0.0), tl.where(trusted, mixed, 0.0))
    return state, tl.where(trusted, last, first)


@triton.jit
def _sweep(
    state: tl.tuple, operands: tl.tuple, todo: tl.tuple, EDGE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """Sweep tiles with any scores at all, from `first` to `last` but for a range that is `done`."""
    peak, mass, mixed = state
    q, k, v, keys, _, masks, _ = operands
    first, last, done = todo
    gap, edge = done[1] - done[0], keys if EDGE else None
    # Edge sweeps are a tile or two long, so a pipeline would only cost registers.
    for step in tl.range(first, last - gap, SPEC.block_n, num_stages=1 if EDGE else None):
        start = tl.multiple_of(step + tl.where(step < done[0], 0, gap), tl.constexpr(SPEC.block_n))
        tile = _load_rows(k, start, edge, SPEC.width, SPEC.block_e, SPEC)
        scores = score(dot(q, tile.T, None, SPEC), start, operands, EDGE, SPEC)
        raised = tl.maximum(peak, tl.max(scores, 1))
        origin = tl.where(raised == -INF, 0.0, raised)
        # Subtract before going to base 2: finfo.min * log2(e) overflows.
        weights = tl.exp2((scores - origin[:, None]) * LOG2E)
        decay = tl.exp2((peak - origin) * LOG2E)
        peak = raised
        mass = mass * decay + tl.sum(weights, 1)
        if SPEC.weight_factor != "none":
            by = load_mask(masks[3], (start, keys), tl.constexpr(SPEC.weight_factor), EDGE, SPEC)
            weights *= by.to(tl.float32)
        tile = _load_rows(v, start, edge, SPEC.v_width, SPEC.block_f, SPEC)
        mixed = dot(narrow(weights, q.dtype), tile, mixed * decay[:, None], SPEC)
    return peak, mass, mixed


@triton.jit
def _sweep_all(
    operands: tl.tuple, bounds: tl.tuple, clear: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """Sweep from `first` to `last`. Edge tiles start at `inner`, and no mask acts in `clear`."""
    first, inner, last = bounds
    if SPEC.plain:
        state, stop = _sweep_plain(operands, clear, SPEC)
    else:
        mixed = zero_tile(SPEC.block_m, SPEC.block_f)
        state = (filled(SPEC.block_m, -INF), filled(SPEC.block_m, 0.0), mixed)
        stop = clear[0]
    if SPEC.plain and not SPEC.surveyed:
        inner = stop
    else:
        state = _sweep(state, operands, (first, inner, (clear[0], stop)), False, SPEC)
    return _sweep(state, operands, (inner, last, (0, 0)), True, SPEC)


@triton.jit
def _store_rows(
    out: tl.tensor, mixed: tl.tensor, place: tl.tuple, real: tl.tensor, SPEC: tl.constexpr
) -> None:
    """`place` is the first row of the batch in `out`, and the rows after it."""
    columns = tl.arange(0, SPEC.block_f)[None, :]
    out += place[0] * SPEC.v_width
    pointers = out + place[1].to(tl.int64)[:, None] * SPEC.v_width + columns
    narrowed = narrow(mixed, out.dtype.element_ty)
    tl.store(pointers, narrowed, real[:, None] & (columns < SPEC.v_width))


@triton.jit(do_not_specialize=range(13, 52))
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    keep: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    sink: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    peaks: tl.tensor,
    survey: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int32,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int32,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int32,
    bias_batch: tl.int64,
    bias_head: tl.int64,
    bias_row: tl.int64,
    bias_key: tl.int32,
    keep_batch: tl.int64,
    keep_head: tl.int64,
    keep_row: tl.int64,
    keep_key: tl.int32,
    before_batch: tl.int64,
    before_head: tl.int64,
    before_row: tl.int64,
    before_key: tl.int32,
    after_batch: tl.int64,
    after_head: tl.int64,
    after_row: tl.int64,
    after_key: tl.int32,
    sink_batch: tl.int64,
    sink_head: tl.int64,
    sink_row: tl.int64,
    survey_batch: tl.int64,
    survey_head: tl.int64,
    survey_tile: tl.int32,
    out_head: tl.int32,
    out_row: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    span: tl.int32,
    splits: tl.int32,
    terms: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Attention for one tile of rows. When decoding, for one `span` of the keys only.

    The strides of q, k and v are in multiples of `SPEC.unit`, and those of a padded mask in
    multiples of 16: that tells the compiler their alignment, whatever the lengths are. Those of
    `out` are in whole rows. `peaks` and `survey` are from `skipping.look_ahead`. `before` and
    `after` are the factors of the scores and of the weights.
    """
    program = tl.program_id(0)
    lanes = tl.arange(0, SPEC.block_m)
    # Rows past the end repeat the last one. They need no mask, and never sway a tile's decisions.
    if SPEC.decoding:
        # The heads of a group share a tile, so that their keys and values are read once.
        tiles = tl.cdiv(group * queries, SPEC.block_m)
        split = program // tiles % splits
        pair = program // tiles // splits
        top = program % tiles * SPEC.block_m
        height = group * queries
        rows = tl.minimum(top + lanes, height - 1)
        positions = rows % queries
        head = (pair % kv_heads * group + rows // queries).to(tl.int64)
        first = split * span
        last = first + tl.minimum(span, keys - first)
        visible = first if SPEC.triangular else last
    else:
        # The last tiles see the most keys under a causal mask, so they start first.
        tiles = tl.cdiv(queries, SPEC.block_m)
        top = (tiles - 1 - program % tiles) * SPEC.block_m
        pair = program // tiles // group
        height = queries
        positions = tl.minimum(top + lanes, queries - 1)
        head = (program // tiles % (kv_heads * group)).to(tl.int64)
        first = tl.zeros_like(top)
        last = keys
        visible = keys
        if SPEC.triangular:
            visible = tl.minimum(top + 1, keys)
        if SPEC.triangular and SPEC.skips:
            last = tl.minimum(tl.cdiv(top + SPEC.block_m, SPEC.block_n) * SPEC.block_n, keys)
    inner = visible // SPEC.block_n * SPEC.block_n
    batch, kv_head = (pair // kv_heads).to(tl.int64), pair % kv_heads
    if live is not None:  # noqa: SIM102  (the outer test is made when the kernel is built)
        if tl.max(tl.load(live + (program // tiles).to(tl.int64) * queries + positions)) == 0:
            start = batch * kv_heads * group * queries + head * out_head
            start += top.to(tl.int64) * out_row
            zeros = zero_tile(SPEC.block_m, SPEC.block_f)
            _store_rows(out, zeros, (start, lanes * out_row), lanes < height - top, SPEC)
            return

    q += (batch * q_batch + head * q_head + positions.to(tl.int64) * q_row) * SPEC.unit
    columns = tl.arange(0, SPEC.block_e)[None, :]
    q_tile = tl.load(q[:, None] + columns, columns < SPEC.width, other=0.0)
    if SPEC.q_scale != 1:
        q_tile = narrow(q_tile.to(tl.float32) * SPEC.q_scale, q_tile.dtype)
    if SPEC.descriptors:
        # A descriptor has size 1 along an axis that is broadcast.
        k_rows = (k, pair // kv_heads % k.shape[0], kv_head % k.shape[1])
        v_rows = (v, pair // kv_heads % v.shape[0], kv_head % v.shape[1])
    else:
        k += (batch * k_batch + kv_head.to(tl.int64) * k_head) * SPEC.unit
        v += (batch * v_batch + kv_head.to(tl.int64) * v_head) * SPEC.unit
        k_rows = (k, k_row * SPEC.unit)  # type: ignore[assignment]
        v_rows = (v, v_row * SPEC.unit)  # type: ignore[assignment]
    place = (batch, head, positions)
    bias_strides = (bias_batch, bias_head, bias_row, bias_key)
    bias_rows = mask_rows(bias, bias_strides, place, tl.constexpr(SPEC.bias))
    keep_strides = (keep_batch, keep_head, keep_row, keep_key)
    keep_rows = mask_rows(keep, keep_strides, place, tl.constexpr(SPEC.keep))
    before_strides = (before_batch, before_head, before_row, before_key)
    before_rows = mask_rows(before, before_strides, place, tl.constexpr(SPEC.score_factor))
    after_strides = (after_batch, after_head, after_row, after_key)
    after_rows = mask_rows(after, after_strides, place, tl.constexpr(SPEC.weight_factor))
    masks = (bias_rows, keep_rows, before_rows, after_rows)
    operands = (q_tile, k_rows, v_rows, keys, positions, masks, terms)

    clear = (first, inner)
    if SPEC.surveyed:
        survey += batch * survey_batch + head * survey_head
        survey += (top // SPEC.block_m).to(tl.int64) * survey_tile
        first, last, clear, tops = read_survey(survey, span, keys)
        inner = tl.maximum(first, tl.minimum(inner, last // SPEC.block_n * SPEC.block_n))
    elif SPEC.skips:
        tops = triangle_tops(terms, SPEC)
    if SPEC.skips:
        peaks += pair.to(tl.int64) * SPANS
        ceiling = hidden_ceiling(operands, (peaks, span), (first, last), tops, SPEC)
    state = _sweep_all(operands, (first, inner, last), clear, SPEC)
    if SPEC.skips:
        # The other tiles are left out only if each of their weights is exactly zero.
        vanishes = (ceiling == -INF) | (ceiling - state[0] < UNDERFLOW)
        matters = tl.max(tl.where(vanishes, 0, 1)) > 0
        done = (first, tl.cdiv(last, SPEC.block_n) * SPEC.block_n)
        state = _sweep(state, operands, (0, tl.where(matters, keys, 0), done), True, SPEC)

    peak, mass, mixed = state
    if sink is not None:
        sink += batch * sink_batch + head * sink_head + positions.to(tl.int64) * sink_row
        drain = tl.load(sink).to(tl.float32)
        if SPEC.decoding:  # of all the spans, only the first has it
            drain = tl.where(split == 0, drain, -INF)
        raised = tl.maximum(peak, drain)
        origin = tl.where(raised == -INF, 0.0, raised)
        decay = tl.exp2((peak - origin) * LOG2E)
        mass = mass * decay + tl.exp2((drain - origin) * LOG2E)
        peak, mixed = raised, mixed * decay[:, None]
    # Addressed from scalars, so that no vector of offsets stays in registers through the sweeps.
    real = lanes < height - top
    whole = mixed * (1 / tl.where(mass == 0, terms.empty_mass, mass))[:, None]
    corner = batch * kv_heads * group * queries
    if not SPEC.decoding:
        corner += head * out_head + top.to(tl.int64) * out_row
        _store_rows(out, whole, (corner, lanes * out_row), real, SPEC)
    elif splits == 1:
        _store_rows(out, whole, (corner, head * out_head + positions * out_row), real, SPEC)
    else:
        part = (pair.to(tl.int64) * height + top) * splits + split
        rows_at = partials + (part + lanes * splits) * (SPEC.v_width + 2)
        tl.store(rows_at, peak, real)
        tl.store(rows_at + 1, mass, real)
        across = tl.arange(0, SPEC.block_f)[None, :]
        tl.store(rows_at[:, None] + 2 + across, mixed, real[:, None] & (across < SPEC.v_width))


@triton.jit(do_not_specialize=range(2, 7))
def merge_splits(
    partials: tl.tensor,
    out: tl.tensor,
    out_head: tl.int32,
    out_row: tl.int32,
    heads: tl.int32,
    queries: tl.int32,
    splits: tl.int32,
    empty_mass: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Combine one row's peaks, masses and weighted sums from all spans of the keys."""
    row = tl.program_id(0).to(tl.int64)
    parts = tl.arange(0, MAX_SPLITS)
    columns = tl.arange(0, BLOCK)
    used = parts < splits
    partials += (row * splits + parts) * (WIDTH + 2)
    peaks = tl.load(partials, used, other=-INF)
    peak = tl.max(peaks)
    decay = tl.exp2((peaks - tl.where(peak == -INF, 0.0, peak)) * LOG2E)
    mass = tl.sum(tl.load(partials + 1, used, other=0.0) * decay)
    inside = used[:, None] & (columns[None, :] < WIDTH)
    mixed = tl.load(partials[:, None] + 2 + columns[None, :], inside, other=0.0)
    mixed = tl.sum(mixed * decay[:, None], 0) / tl.where(mass == 0, empty_mass, mass)
    within = row % (heads * queries)
    row += within // queries * out_head + within % queries * out_row - within
    tl.store(out + row * WIDTH + columns, narrow(mixed, out.dtype.element_ty), columns < WIDTH)
