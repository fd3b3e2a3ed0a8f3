"""Attention on public operators, exactly and a block at a time."""

from __future__ import annotations

from torch import Tensor

from rewrite.kernels.options import Options
from rewrite.replacements.backends.heads import Heads
from rewrite.replacements.operators.scores import HALVES, products, weights

# Scores held at once: a CPU wants them in cache, an accelerator wants few launches.
_CPU_BLOCK = 1 << 19
_DEVICE_BLOCK = 1 << 25
# Fewer query rows than this make the two products memory-bound.
_MIN_ROWS = 128


def part(mask: Tensor | None, axis: int, index: slice | Tensor) -> Tensor | None:
    """Index one axis of a rank-4 mask, unless it is broadcast along that axis."""
    if mask is None or mask.shape[axis] == 1:
        return mask
    return mask[(slice(None),) * axis + (index,)]


def blocked(given: Heads, rows: Tensor | None, options: Options) -> Tensor:
    """The chain for any data, in bounded memory and with no host sync."""
    q, k, v, bias, keep = given
    batch, heads, length, _ = q.shape
    groups, keys = k.shape[1:3]
    ratio = heads // groups
    budget = _CPU_BLOCK if q.is_cpu else _DEVICE_BLOCK
    if batch * heads * length * keys <= budget:
        return _block(Heads(q, *_widened(k, v), bias, keep), rows, options).to(q.dtype)

    row_step = min(length, max(budget // (ratio * keys), _MIN_ROWS // ratio, 1))
    group_step = min(groups, max(budget // (ratio * keys * row_step), 1))
    batch_step = max(budget // (heads * keys * length), 1)
    out = q.new_empty(batch, heads, length, v.shape[3])
    for b in spans(batch, batch_step):
        for g in spans(groups, group_step):
            h = slice(g.start * ratio, g.stop * ratio)
            key, value = _widened(k[b, g], v[b, g])
            added, kept = (part(part(mask, 0, b), 1, h) for mask in (bias, keep))
            for r in spans(length, row_step):
                block = Heads(q[b, h, r], key, value, part(added, 2, r), part(kept, 2, r))
                out[b, h, r] = _block(block, None if rows is None else rows[r], options)
    return out


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _widened(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return (k.float(), v.float()) if k.dtype in HALVES else (k, v)


def _block(given: Heads, rows: Tensor | None, options: Options) -> Tensor:
    q, k, v, bias, keep = given
    batch, heads, length, width = q.shape
    groups, keys = k.shape[1:3]
    # The queries of a group are stacked, so that its keys and values need no copies.
    stacked = (batch, groups, heads // groups * length)
    scores = products(q.to(k.dtype).reshape(*stacked, width), k, options.scale)
    share = weights(scores.view(batch, heads, length, keys), bias, keep, rows, q.dtype, options)
    return (share.to(v.dtype).reshape(*stacked, keys) @ v).view(batch, heads, length, v.shape[3])
