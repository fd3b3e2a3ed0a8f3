"""Device code: from the products of queries and keys to the scores that softmax sees.

`terms` is an `attention.Terms`. A mask is a pair: the address of each row's first element, and the
stride between keys.
Triton 3.6 passes a string to a function only inside `tl.constexpr`.
"""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.numerics import INF, at_least, at_most, narrow, tanh


@triton.jit
def mask_rows(mask: tl.tensor, strides: tl.tuple, place: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    batch, head, positions = place
    by_batch, by_head, by_row, by_key = strides
    offsets = batch * by_batch + head * by_head
    if KIND != "row":
        offsets += positions.to(tl.int64) * by_row
    if KIND == "padded":
        offsets *= 16
    return 0 if mask is None else mask + offsets, by_key


@triton.jit
def load_mask(
    mask: tl.tuple, bounds: tl.tuple, KIND: tl.constexpr, EDGE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """`bounds` is the tile's first key, and the number of keys."""
    rows, stride = mask
    start, keys = bounds
    columns = start + tl.arange(0, SPEC.block_n)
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
def _absorb(scores: tl.tensor, dtype: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Round a sum with a huge mask as the unfused half-precision chain does.

    There the mask swallows the score, and a wholly hidden row gets equal weights. Ordinary scores
    keep their float32 precision.
    """
    if SPEC.absorbs:
        scores = tl.where(scores < -1000.0, narrow(scores, dtype).to(tl.float32), scores)
    return scores


@triton.jit
def score(
    dots: tl.tensor, start: tl.tensor, operands: tl.tuple, EDGE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The scores of one tile. Only an `EDGE` tile may cross the diagonal or the last key."""
    q, _, _, keys, positions, masks, terms = operands
    bias, keep, factor, _ = masks
    columns = tl.arange(0, SPEC.block_n)[None, :]
    future = columns > (positions - start)[:, None]
    scores = terms.cap * tanh(dots * terms.cap_scale) if SPEC.capped else dots * terms.scale
    if SPEC.clamped:
        scores = at_most(at_least(scores, terms.low), terms.high)
    if SPEC.score_factor != "none":
        by = load_mask(factor, (start, keys), tl.constexpr(SPEC.score_factor), EDGE, SPEC)
        scores *= by.to(tl.float32)
    if SPEC.keep != "none":
        kept = load_mask(keep, (start, keys), tl.constexpr(SPEC.keep), EDGE, SPEC)
        scores = tl.where(kept != 0, scores, scores + terms.fill if SPEC.keep_adds else terms.fill)
    if EDGE and SPEC.causal:
        scores = tl.where(future, terms.fill, scores)
    if EDGE and SPEC.causal_bias:
        scores = tl.where(future, scores + terms.causal_bias, scores)
    if SPEC.bias != "none":
        added = load_mask(bias, (start, keys), tl.constexpr(SPEC.bias), EDGE, SPEC)
        scores += added.to(tl.float32)
    if EDGE or SPEC.bias != "none":
        scores = _absorb(scores, q.dtype, SPEC)
    if SPEC.floored:
        scores = at_least(scores, terms.floor)
    if EDGE:
        scores = tl.where(columns < keys - start, scores, -INF)
    return scores
