"""Device code: find the tiles of attention that can be left out without changing any result.

The keys are cut into at most `SPANS` spans. `look_ahead` runs before the attention kernel, and
notes two things about each span. Its *peak* is the largest magnitude among its keys. Its *survey*,
for one tile of queries, has `FACTS` numbers:

- the most that the masks add to a score that they let through;
- the highest score that they put in place of one;
- 1 if they change no score at all.

The first two are its *tops*. They are a little too high, so that no rounding can pass them.
"""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.numerics import INF, at_least, filled, nan_to_inf, zero_tile
from rewrite.kernels.gpu.device.scores import load_mask, mask_rows

SPANS = tl.constexpr(64)
FACTS = tl.constexpr(3)
HIDES = tl.constexpr(-500.0)
"""A span with both tops below this is hidden. `hidden_ceiling` decides if that was right."""


@triton.jit
def _above(x: tl.tensor) -> tl.tensor:
    return nan_to_inf(x * tl.where(x < 0, 63 / 64, 65 / 64))


@triton.jit
def triangle_tops(terms: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The tops above the diagonal, where there is no mask tensor."""
    added = _above(terms.causal_bias)
    return (-INF, _above(terms.fill) + added) if SPEC.causal else (added, -INF)


@triton.jit
def read_survey(survey: tl.tensor, span: tl.tensor, keys: tl.tensor) -> tl.tuple:
    """The range of keys outside which all are hidden, a clear range in it, and the outer tops."""
    spans = tl.arange(0, SPANS)
    real = spans < tl.cdiv(keys, span)
    added = tl.load(survey + spans, real, other=-INF)
    put = tl.load(survey + SPANS + spans, real, other=-INF)
    is_clear = tl.load(survey + 2 * SPANS + spans, real, other=0.0) != 0
    is_shown = tl.maximum(added, put) >= HIDES
    last = tl.max(tl.where(is_shown, spans + 1, 0))
    first = tl.min(tl.where(is_shown, spans, last))
    clear_first = tl.min(tl.where(is_clear, spans, last))
    clear_last = tl.min(tl.where(is_clear | (spans < clear_first), last, spans))
    outside = (spans < first) | (spans >= last)
    tops = (tl.max(tl.where(outside, added, -INF)), tl.max(tl.where(outside, put, -INF)))
    end = tl.minimum(last.to(tl.int64) * span, keys).to(tl.int32)
    start = tl.where(clear_first < clear_last, clear_first, first) * span
    return first * span, end, (start, start + (clear_last - clear_first) * span), tops


@triton.jit
def hidden_ceiling(
    operands: tl.tuple, peaks: tl.tuple, swept: tl.tuple, tops: tl.tuple, SPEC: tl.constexpr
) -> tl.tensor:
    """For each row, a bound on the scores of the keys outside the range that is `swept`.

    It is infinite or NaN where those keys could matter even under a weight of zero. `peaks` is
    their address, and the length of a span.
    """
    q, _, _, keys, _, _, terms = operands
    noted, span = peaks
    spans = tl.arange(0, SPANS)
    outside = (spans < swept[0] // span) | (spans >= swept[1] // span)
    largest_key = tl.max(tl.load(noted + spans, outside & (spans < tl.cdiv(keys, span)), other=0.0))
    ceiling = filled(SPEC.block_m, tops[1])
    if SPEC.adds:
        scores = tl.sum(tl.abs(q.to(tl.float32)), 1) * largest_key * terms.reach
        if SPEC.clamped:
            scores = at_least(scores, terms.low)
        ceiling = at_least(ceiling, scores + (tops[1] if SPEC.keep_adds else tops[0]))
    if SPEC.floored:
        ceiling = at_least(ceiling, terms.floor)
    return tl.where(largest_key < INF, ceiling, INF)


@triton.jit
def _largest(
    head: tl.tensor, stride: tl.tensor, swept: tl.tuple, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    first, last = swept
    ROWS: tl.constexpr = min(4096 // BLOCK, 128)
    columns = tl.arange(0, BLOCK)[None, :]
    largest = zero_tile(ROWS, BLOCK)
    for start in range(first, last, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        inside = (rows < last) & (columns < WIDTH)
        tile = tl.load(head + rows.to(tl.int64) * stride + columns, inside, other=0.0)
        largest = at_least(largest, tl.abs(tile.to(tl.float32)))
    return tl.max(nan_to_inf(largest))


@triton.jit
def _survey(
    masks: tl.tuple, positions: tl.tensor, swept: tl.tuple, terms: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """The facts of a range of keys, in the order of `scores.score`."""
    first, last = swept
    most_added, most_put, changes = -INF, -INF, 0
    for start in range(first, last, SPEC.block_n):
        columns = start + tl.arange(0, SPEC.block_n)[None, :]
        inside = columns < last
        through, added = inside, zero_tile(1, SPEC.block_n)
        if SPEC.keep != "none":
            through &= load_mask(masks[1], (start, last), tl.constexpr(SPEC.keep), True, SPEC) != 0
        if SPEC.causal:
            through &= columns <= positions[:, None]
        if SPEC.bias != "none":
            bias = load_mask(masks[0], (start, last), tl.constexpr(SPEC.bias), True, SPEC)
            added = _above(bias.to(tl.float32))
        changed = ~through | (added != 0)
        if SPEC.causal_bias:
            future = columns > positions[:, None]
            changed |= future
            added = nan_to_inf(added + tl.where(future, _above(terms.causal_bias), 0.0))
        put = nan_to_inf(added + _above(terms.fill))
        most_added = tl.maximum(most_added, tl.max(tl.where(through, added, -INF)))
        most_put = tl.maximum(most_put, tl.max(tl.where(inside & ~through, put, -INF)))
        changes = tl.maximum(changes, tl.max(changed.to(tl.int32)))
    return most_added, most_put, changes == 0


@triton.jit(do_not_specialize=range(6, 27))
def look_ahead(
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    keep: tl.tensor,
    peaks: tl.tensor,
    survey: tl.tensor,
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
    mask_heads: tl.int32,
    tiles: tl.int32,
    pairs: tl.int32,
    kv_heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    span: tl.int32,
    terms: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """One span's peak, for one of the `pairs` of batch and head; or in later programs its survey.

    The chain multiplies every value by its weight, and zero times a NaN or an infinity is NaN. So
    a span with such a value has an infinite peak.
    """
    spans = tl.cdiv(keys, span)
    row = (tl.program_id(0) // spans).to(tl.int64)
    index = tl.program_id(0) % spans
    first = tl.multiple_of(index * span, tl.constexpr(SPEC.block_n))
    last = first + tl.minimum(span, keys - first)
    if row < pairs:
        values = v + (row // kv_heads * v_batch + row % kv_heads * v_head) * SPEC.unit
        largest = _largest(values, v_row * SPEC.unit, (first, last), SPEC.v_width, SPEC.block_f)
        peak = tl.where(largest < INF, 0.0, INF)
        if SPEC.adds:  # a fill replaces whatever the hidden keys give
            own = k + (row // kv_heads * k_batch + row % kv_heads * k_head) * SPEC.unit
            peak += _largest(own, k_row * SPEC.unit, (first, last), SPEC.width, SPEC.block_e)
        tl.store(peaks + row * SPANS + index, peak)
    elif SPEC.surveyed:
        tile = row - pairs
        top = (tile % tiles).to(tl.int32) * SPEC.block_m
        positions = tl.minimum(top + tl.arange(0, SPEC.block_m), queries - 1)
        place = (tile // tiles // mask_heads, tile // tiles % mask_heads, positions)
        bias_strides = (bias_batch, bias_head, bias_row, bias_key)
        keep_strides = (keep_batch, keep_head, keep_row, keep_key)
        masks = (
            mask_rows(bias, bias_strides, place, tl.constexpr(SPEC.bias)),
            mask_rows(keep, keep_strides, place, tl.constexpr(SPEC.keep)),
        )
        added, put, is_clear = _survey(masks, positions, (first, last), terms, SPEC)
        facts = survey + tile * (FACTS * SPANS) + index
        tl.store(facts, added)
        tl.store(facts + SPANS, put)
        tl.store(facts + 2 * SPANS, (is_clear & (last - first == span)).to(tl.float32))
