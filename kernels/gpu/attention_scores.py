"""Device code: from the products of queries and keys to the scores that softmax sees.

`FORM` is an `attention.Form`. `terms` holds the run-time numbers of `attention.Terms`, and a mask
is a pair: the address of each row's first element, and the stride between keys. Triton 3.6
passes a string to a function only inside `tl.constexpr`.
"""

import triton
import triton.language as tl

from rewrite.kernels.gpu.numerics import (
    INF,
    at_least,
    at_most,
    filled,
    nan_to_inf,
    narrow,
    tanh,
    zero_tile,
)

SUMMARIES = tl.constexpr(64)
"""The most spans into which `summarize_keys` divides a head."""


@triton.jit
def load_mask(
    mask: tl.tuple,
    start: tl.tensor,
    keys: tl.tensor,
    KIND: tl.constexpr,
    EDGE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    rows, stride = mask
    columns = start + tl.arange(0, FORM.block_n)
    if KIND == "padded":
        # Stopping at the padding's end, not at the last key, keeps the loads vectorised.
        pointers = rows[:, None] + columns[None, :]
        inside = columns[None, :] < tl.cdiv(keys, 16) * 16
    elif KIND == "row":
        pointers = rows + columns * stride
        inside = columns < keys
    else:
        pointers = rows[:, None] + columns[None, :] * stride
        inside = columns[None, :] < keys
    values = tl.load(pointers, inside, other=0) if EDGE else tl.load(pointers)
    if KIND == "row":
        values = values[None, :]
    return values


@triton.jit
def absorb(scores: tl.tensor, dtype: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Round a sum with a huge mask as the unfused half-precision chain does.

    There the mask swallows the score, and a wholly hidden row gets equal weights. Ordinary scores
    keep their float32 precision.
    """
    if FORM.absorbs:
        scores = tl.where(scores < -1000.0, narrow(scores, dtype).to(tl.float32), scores)
    return scores


@triton.jit
def score(
    products: tl.tensor,
    start: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    bias: tl.tuple,
    keep: tl.tuple,
    terms: tl.tuple,
    dtype: tl.constexpr,
    EDGE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """The scores of one tile. Only an `EDGE` tile may cross the diagonal or the last key."""
    scale, fill, causal_bias, cap, cap_scale, low, high, floor, _, _ = terms
    columns = tl.arange(0, FORM.block_n)[None, :]
    future = columns > (positions - start)[:, None]
    scores = cap * tanh(products * cap_scale) if FORM.capped else products * scale
    if FORM.clamped:
        scores = at_most(at_least(scores, low), high)
    if FORM.keep != "none":
        kept = load_mask(keep, start, keys, tl.constexpr(FORM.keep), EDGE, FORM)
        scores = tl.where(kept != 0, scores, fill)
    if EDGE and FORM.causal:
        scores = tl.where(future, fill, scores)
    if EDGE and FORM.causal_bias:
        scores = tl.where(future, scores + causal_bias, scores)
    if FORM.bias != "none":
        added = load_mask(bias, start, keys, tl.constexpr(FORM.bias), EDGE, FORM)
        scores += added.to(tl.float32)
    if EDGE or FORM.bias != "none":
        scores = absorb(scores, dtype, FORM)
    if FORM.floored:
        scores = at_least(scores, floor)
    if EDGE:
        scores = tl.where(columns < keys - start, scores, -INF)
    return scores


@triton.jit
def hidden_ceiling(
    q: tl.tensor,
    summaries: tl.tensor,
    span: tl.tensor,
    first: tl.tensor,
    keys: tl.tensor,
    bias: tl.tuple,
    terms: tl.tuple,
    FORM: tl.constexpr,
) -> tl.tensor:
    """For each row, a bound on the scores of the keys from `first` on, all above the diagonal.

    It is infinite or NaN where those keys could matter even under a weight of zero.
    """
    _, fill, causal_bias, _, _, low, _, floor, reach, _ = terms
    spans = tl.arange(0, SUMMARIES)
    wanted = (spans >= first // span) & (spans < tl.cdiv(keys, span))
    largest_key = tl.max(tl.load(summaries + spans, wanted, other=0.0))
    if FORM.causal:
        ceiling = filled(FORM.block_m, fill)
    else:
        ceiling = tl.sum(tl.abs(q.to(tl.float32)), 1) * largest_key * reach
        if FORM.clamped:
            ceiling = at_least(ceiling, low)
        if FORM.keep != "none":
            ceiling = at_least(ceiling, fill)
    if FORM.causal_bias:
        ceiling += causal_bias
    if FORM.bias != "none":
        rows: tl.constexpr = 1 if FORM.bias == "row" else FORM.block_m
        largest = filled(rows, -INF)
        for start in tl.range(first, keys, FORM.block_n, num_stages=1):
            added = load_mask(bias, start, keys, tl.constexpr(FORM.bias), True, FORM)
            added = nan_to_inf(added.to(tl.float32))
            inside = start + tl.arange(0, FORM.block_n)[None, :] < keys
            largest = tl.maximum(largest, tl.max(tl.where(inside, added, -INF), 1))
        ceiling += largest
    ceiling = absorb(ceiling, q.dtype, FORM)
    if FORM.floored:
        ceiling = at_least(ceiling, floor)
    return tl.where(largest_key < INF, ceiling, INF)


@triton.jit
def _largest(
    head: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = min(4096 // BLOCK, 128)
    columns = tl.arange(0, BLOCK)[None, :]
    largest = zero_tile(ROWS, BLOCK)
    for start in range(first, last, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        inside = (rows < last) & (columns < WIDTH)
        tile = tl.load(head + rows.to(tl.int64) * stride + columns, inside, other=0.0)
        largest = at_least(largest, tl.abs(tile.to(tl.float32)))
    return tl.max(nan_to_inf(largest))


@triton.jit(do_not_specialize=range(3, 12))
def summarize_keys(
    k: tl.tensor,
    v: tl.tensor,
    summaries: tl.tensor,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int32,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int32,
    kv_heads: tl.int32,
    keys: tl.int32,
    span: tl.int32,
    FORM: tl.constexpr,
) -> None:
    """For each span of keys, their largest magnitude; infinity if a value there is not finite.

    The chain multiplies every value by its weight, and zero times a NaN or an infinity is NaN.
    One pass here tells all query tiles whether they may leave those products out.
    """
    spans = tl.cdiv(keys, span)
    pair = (tl.program_id(0) // spans).to(tl.int64)
    index = tl.program_id(0) % spans
    batch, head = pair // kv_heads, pair % kv_heads
    first = index * span
    last = first + tl.minimum(span, keys - first)
    v += (batch * v_batch + head * v_head) * FORM.unit
    largest_value = _largest(v, v_row * FORM.unit, first, last, FORM.v_width, FORM.block_f)
    if FORM.causal:  # the fill replaces whatever the hidden keys give
        largest_key = 0.0
    else:
        k += (batch * k_batch + head * k_head) * FORM.unit
        largest_key = _largest(k, k_row * FORM.unit, first, last, FORM.width, FORM.block_e)
    tl.store(summaries + pair * SUMMARIES + index, tl.where(largest_value < INF, largest_key, INF))
