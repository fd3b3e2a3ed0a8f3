"""Attention on public operators, exactly and a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rewrite.kernels.options import Options, query_scale
from rewrite.replacements.operators.scores import Heads, positions, products, weights

# Scores held at once: a CPU wants them in cache, an accelerator wants few launches.
_CPU_BLOCK = 1 << 19
_DEVICE_BLOCK = 1 << 28
# Fewer query rows than this make the two products memory-bound.
_MIN_ROWS = 128


def part(mask: Tensor | None, axis: int, index: slice | Tensor) -> Tensor | None:
    """Index one axis of a rank-4 mask, unless it is broadcast along that axis."""
    if mask is None or mask.shape[axis] == 1:
        return mask
    return mask[(slice(None),) * axis + (index,)]


def only(given: Heads, rows: Tensor) -> Heads:
    """These queries alone."""
    masks = (part(mask, 2, rows) for mask in given[3:-1])
    few = Heads(given.q[:, :, rows], given.k, given.v, *masks)
    return few._replace(positions=rows.view(1, 1, -1, 1))


def blocked(given: Heads, options: Options) -> Tensor:
    """The chain for any data, in bounded memory and with no host sync."""
    return prepare(given, options)(given)


def prepare(given: Heads, options: Options, half: bool = False) -> Callable[[Heads], Tensor]:
    """`blocked`, for tensors like these.

    A CPU computes in fp32. An accelerator does as the original did: it mixes the values in their
    own precision, and keeps the scores in it too if `half` allows that.
    """
    q = given.q
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k_type = wide if q.is_cpu or not (half and _fits(dtype, options)) else dtype
    v_type = wide if q.is_cpu else dtype
    budget = _CPU_BLOCK if q.is_cpu else _DEVICE_BLOCK
    if math.prod(q.shape[:3]) * given.k.shape[2] > budget:
        return partial(_in_blocks, options, (k_type, v_type), budget)
    if k_type == dtype:
        return partial(_block, options)

    def widened(given: Heads) -> Tensor:
        return _block(options, given._replace(k=given.k.to(k_type), v=given.v.to(v_type))).to(dtype)

    return widened


def _in_blocks(
    options: Options, dtypes: Sequence[torch.dtype], budget: int, given: Heads
) -> Tensor:
    if options.causal or options.causal_bias:
        given = given._replace(positions=positions(given).view(1, 1, -1, 1))
    (q, k, v), (k_type, v_type) = given[:3], dtypes
    batch, heads, length, _ = q.shape
    groups, keys = k.shape[1:3]
    ratio = heads // groups
    row_step = min(length, max(budget // (ratio * keys), _MIN_ROWS // ratio, 1))
    group_step = min(groups, max(budget // (ratio * keys * row_step), 1))
    batch_step = max(budget // (heads * keys * length), 1)
    out = q.new_empty(batch, heads, length, v.shape[3])
    for b in spans(batch, batch_step):
        for g in spans(groups, group_step):
            h = slice(g.start * ratio, g.stop * ratio)
            key, value = k[b, g].to(k_type), v[b, g].to(v_type)
            masks = [part(part(mask, 0, b), 1, h) for mask in given[3:]]
            for r in spans(length, row_step):
                block = Heads(q[b, h, r], key, value, *(part(mask, 2, r) for mask in masks))
                out[b, h, r] = _block(options, block)
    return out


def scaled_first(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """Queries and a scale for the same scores, whose products overflow only if those do."""
    first = query_scale(scale)
    return (q, scale) if first == 1 else (q * first, scale / first)


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _fits(dtype: torch.dtype, options: Options) -> bool:
    """Whether scores of this dtype hold each step. If not, the original had widened them."""
    fill, _, _, causal_bias, cap, low, high, floor, _ = options
    terms = fill, causal_bias, cap, low, high, floor
    largest = torch.finfo(dtype).max
    is_beyond = any(term is not None and largest < abs(term) < math.inf for term in terms)
    return not is_beyond and abs(options.scale) <= 1


def _block(options: Options, given: Heads) -> Tensor:
    q, k, v = given[:3]
    (batch, heads, length, width), (_, groups, keys, v_width) = q.shape, v.shape
    dtype, wide, scale, count = q.dtype, k.dtype, options.scale, batch * groups
    # The queries of a group are stacked, so that its keys and values need no copies.
    q, k = (q if dtype == wide else q.to(wide)).reshape(count, -1, width), k.flatten(0, 1)
    if scale == 1:
        scores = torch.bmm(q, k.mT)
    elif scale and not q.is_cpu:  # told to multiply by 0, a library would read no NaN
        # The product scales its fp32 sums, so the scale costs no rounding and no pass over them.
        q, scale = (q, scale) if dtype == torch.float16 else scaled_first(q, scale)
        scores = torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=scale)
    else:
        scores = products(q, k, scale)
    share = weights(scores.view(batch, heads, length, keys), given, options)
    share = share if share.dtype == v.dtype else share.to(v.dtype)
    mixed = torch.bmm(share.reshape(count, -1, keys), v.flatten(0, 1))
    return mixed.view(batch, heads, length, v_width)
