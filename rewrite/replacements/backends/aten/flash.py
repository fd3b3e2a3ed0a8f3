"""Attention on PyTorch's CPU flash kernel, wherever that gives what the chain gives.

The kernel knows one kind of mask, an added one, and mishandles data that is not finite. So the
data is checked first, and every hidden score is handed over as -inf or skipped. That is exact
for a row whose visible scores tower over the highest value that a hidden one could have had,
its *ceiling*. The kernel's logsumexp tells which rows do not, and the chain redoes those.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.compat import kernels
from rewrite.kernels.options import Options
from rewrite.kernels.strides import unexpanded
from rewrite.replacements.backends.aten import probes
from rewrite.replacements.backends.aten.blocked import blocked, only, part, spans
from rewrite.replacements.operators.scores import SWALLOWS, Heads, rounds_masks

_HUGE = 1e30  # sums of numbers below this do not overflow in fp32
_MARGIN = 120.0  # exp(-120) is 0 in fp32
_HIDES = -500.0  # a higher ceiling would send ordinary rows to be redone

# The kernel skips hidden keys only 512 at a time. Up to `_COARSE` queries, it is faster to call
# it on a few rows at once with just the keys that they see.
_COARSE = 768
_FEW_ROWS = 128
_DECODING = 4  # queries
_MASK_BLOCK = 1 << 22  # elements of an added mask built at once
_WORTH_A_LOOK = 1 << 17  # scores, below which testing a mask costs more than applying it


@dataclass(frozen=True)
class _Products:
    """Bounds on the magnitude of the scaled scores."""

    q: Tensor
    k: Tensor
    scale: float
    rough: float

    @cached_property
    def tight(self) -> float:
        wide = torch.promote_types(self.q.dtype, torch.float32)
        q, k = (torch.linalg.vector_norm(x, dim=-1, dtype=wide).amax() for x in (self.q, self.k))
        return float(q) * float(k) * abs(self.scale) * 1.01

    def bound(self, wanted: float) -> float:
        """A bound; one below `wanted` if that can be had."""
        return self.rough if self.rough < wanted else min(self.rough, self.tight)


def attempt(given: Heads, options: Options) -> Tensor | None:
    """The result on a CPU, or None if the kernel does not suit these tensors."""
    q, k, v, bias, keep = given[:5]
    if not _suits(given, options):
        return None
    # The kernel needs a unit last stride and copies q's layout to its result. It also runs enough
    # faster on dense keys and values to pay for their copies.
    q = row_major(q)
    (k, k_peak), (v, v_peak) = _dense(k), _dense(v)
    bias, keep = (None if mask is None else unexpanded(mask) for mask in (bias, keep))
    if not (bounds := _bounds(Heads(q, k, v, bias, keep), options, k_peak, v_peak)):
        return None

    products, top, ceiling, future = bounds
    added, kept, skips = bias, keep, future == -math.inf
    if q.numel() // q.shape[3] * k.shape[2] >= _WORTH_A_LOOK:
        if bias is not None and top == 0 and float(bias.amin()) == 0:
            added = None
        if keep is not None and bool(keep.view(torch.uint8).amin()):
            kept = None
    masked = Heads(q, k, v, added, kept)
    step, lead = _rows_per_call(masked, future), 0
    if not skips and q.shape[2] >= 2 * _FEW_ROWS:
        few, lead = min(step, _causal_step(q)), max(k.shape[2] - q.shape[2], 0)
        skipped = _skippable(masked, spans(q.shape[2], few), lead, products)
        if skipped is not None:
            skips, step, ceiling = True, few, max(ceiling, skipped + max(future, 0))

    out, totals = _run(masked, future, options.scale, step, lead if skips else None)
    if added is not None or kept is not None or -products.rough < _clear_of(ceiling):
        _redo_rows(out, totals, _clear_of(ceiling), Heads(q, k, v, bias, keep), options)
    return out


class OneMask(NamedTuple):
    """What one call of the kernel is to be given."""

    added: Tensor | None
    causal: bool
    least: float
    """A row is exact if its logsumexp is above this."""


def as_one_mask(given: Heads, options: Options) -> OneMask | None:
    """For options with no cap or bounds. None if the kernel does not suit these tensors."""
    q, k, v, bias, keep = given[:5]
    if not (all(x.numel() for x in (q, k, v)) and _suits(given, options)):
        return None
    bias, keep = (None if mask is None else unexpanded(mask) for mask in (bias, keep))
    if not (bounds := _bounds(Heads(q, k, v, bias, keep), options, _peak(k), _peak(v))):
        return None
    products, _, ceiling, future = bounds
    causal, rows, keys = future == -math.inf, slice(0, q.shape[2]), k.shape[2]
    if not causal and bias is not None and bias.shape[2:] == (rows.stop, keys):
        later = torch.arange(keys) > torch.arange(rows.stop)[:, None]
        most = bias.amax((0, 1)) if bias.shape[0] * bias.shape[1] > 1 else bias[0, 0]
        highest = float(most.where(later, -math.inf).amax()) + max(future, 0)
        if highest < _HIDES and (highest := highest + products.bound(_HIDES - highest)) < _HIDES:
            causal, ceiling = True, max(ceiling, highest)
            adds = (bias.bool() & ~later).view(torch.uint8).amax()
            bias = bias if adds else None
    added = _added_mask(q, bias, keep, 0 if causal else future, rows, keys)
    return OneMask(added, causal, _clear_of(ceiling))


def _bounds(
    given: Heads, options: Options, k_peak: float, v_peak: float
) -> tuple[_Products, float, float, float] | None:
    """The products, the highest bias, the ceiling, and what to add to the scores of later keys.

    None if a sum may overflow, or if a score may reach `low` or `high`.
    """
    q, k, _, bias, keep = given[:5]
    unscaled = _peak(q) * k_peak * q.shape[3]
    products = _Products(q, k, options.scale, unscaled * abs(options.scale))
    top = 0.0 if bias is None else float(bias.amax())
    if not all(size < _HUGE for size in (unscaled, products.rough, v_peak, top)):
        return None
    if options.low is not None or options.high is not None:
        low = -math.inf if options.low is None else options.low
        high = math.inf if options.high is None else options.high
        room = min(-low, high)
        if math.isnan(low) or math.isnan(high) or not products.bound(room) < room:
            return None
    ceiling = -math.inf if options.floor is None else options.floor
    if rounds_masks(q.dtype, bias, options):
        ceiling = max(ceiling, SWALLOWS)
    if keep is not None or options.causal:
        ceiling = max(ceiling, options.fill + max(options.causal_bias, 0) + top)
    future = -math.inf if options.causal else options.causal_bias
    if not options.causal and future < _HIDES:
        highest = future + products.bound(_HIDES - future)
        if highest < _HIDES:
            future, ceiling = -math.inf, max(ceiling, highest + top)
    return products, top, ceiling, future


def _suits(given: Heads, options: Options) -> bool:
    """What can be told without reading the data. Each comparison is false for NaN."""
    q, k, _, bias, keep = given[:5]
    fills = keep is not None or options.causal
    # For a decoding step, checking the keys and values would cost as much as using them.
    decoding = q.shape[2] <= _DECODING and k.numel() >= _WORTH_A_LOOK
    return (
        options.cap is None
        and not decoding
        and (not fills or options.fill < _HIDES)
        and (options.floor is None or options.floor < _HIDES)
        and options.causal_bias < _HUGE
        and (bias is None or bias.dtype != torch.float64 or q.dtype == torch.float64)
        and probes.works("flash", q.dtype)
    )


def _clear_of(ceiling: float) -> float:
    """The logsumexp above which scores up to `ceiling`, however rounded, have no weight."""
    return ceiling if ceiling == -math.inf else ceiling + abs(ceiling) / 64 + _MARGIN


def _peak(x: Tensor) -> float:
    """The largest magnitude in `x`, or NaN."""
    low, high = torch.aminmax(x)
    return max(-float(low), float(high))


def row_major(x: Tensor) -> Tensor:
    """Contiguous, and with the usual strides even on axes of size 1, which BLAS is handed too."""
    x = x.contiguous()
    return x if x.stride()[2:] == (x.shape[3], 1) else x.view(-1).view(x.shape)


def _dense(x: Tensor) -> tuple[Tensor, float]:
    """Keys or values with each head contiguous, and their peak. Shared heads stay shared."""
    own = row_major(unexpanded(x, axes=2))
    return own if own.shape == x.shape else own.expand(x.shape), _peak(own)


def _causal_step(q: Tensor) -> int:
    return _FEW_ROWS if q.shape[2] <= _COARSE else 2 * _FEW_ROWS


def _rows_per_call(given: Heads, future: float) -> int:
    q, k, _, bias, keep = given[:5]
    length = q.shape[2]
    if length <= 32:
        return length
    step = _FEW_ROWS if future == -math.inf and 2 * _FEW_ROWS <= length <= _COARSE else length
    shapes = [mask.shape for mask in (bias, keep) if mask is not None]
    batch, heads, rows = (max([1] + [shape[axis] for shape in shapes]) for axis in range(3))
    ready = keep is None and (bias is None or _is_ready(bias, q, k.shape[2]))
    if future not in (0, -math.inf) or (rows > 1 and not ready):
        step = min(step, max(_MASK_BLOCK // (batch * heads * k.shape[2]), 32))
    return step


def _is_ready(bias: Tensor, q: Tensor, keys: int) -> bool:
    """Whether the kernel can read `bias` as it is."""
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    return bias.dtype == wide and bias.shape[3] == keys and bias.stride(3) == 1


def _skippable(given: Heads, blocks: list[slice], lead: int, products: _Products) -> float | None:
    """If a mask hides all keys over `lead` past each block of queries, the ceiling that it adds."""
    bias, keep, keys = given.bias, given.keep, given.k.shape[2]
    corners = [(..., rows, slice(rows.stop + lead, None)) for rows in blocks]
    corners = [corner for corner in corners if corner[2].start < keys]
    shape = (blocks[-1].stop, keys)
    if not corners:
        return None
    # One element rules out most masks that are not causal.
    if keep is not None and keep.shape[2:] == shape and not keep[0, 0, 0, -1]:
        flags = keep.view(torch.uint8)
        if not any(flags[corner].amax() for corner in corners):
            return -math.inf
    if bias is not None and bias.shape[2:] == shape and float(bias[0, 0, 0, -1]) < _HIDES:
        top = max(float(bias[corner].amax()) for corner in corners)
        highest = top + products.bound(_HIDES - top)
        if highest < _HIDES:
            return highest
    return None


def _run(
    given: Heads, future: float, scale: float, step: int, lead: int | None
) -> tuple[Tensor, Tensor]:
    """The kernel's result and logsumexp, `step` queries at a time.

    `future` is added to the scores of later keys. Keys over `lead` past a block are left out.
    """
    q, k, v, bias, keep = given[:5]
    flash = kernels.flash_attention()
    length, keys, width, value_width = q.shape[2], k.shape[2], q.shape[3], v.shape[3]
    if scale < 1e-30:
        # The kernel scales its own -inf too. A change of sign is exact in any precision.
        q, scale = (-q, -scale) if scale <= -1e-30 else (q * scale, 1.0)
    if value_width < width:
        v = _padded(v, width)
    elif value_width > width:
        q, k = _padded(q, value_width), _padded(k, value_width)

    if step >= length:
        causal = future == -math.inf
        mask = _added_mask(q, bias, keep, 0 if causal else future, slice(0, length), keys)
        out, totals = flash(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
        return (out[..., :value_width] if value_width < width else out).contiguous(), totals

    out, totals = q.new_empty(*q.shape[:3], value_width), []
    for rows in spans(length, step):
        seen = slice(keys if lead is None else min(rows.stop + lead, keys))
        added, kept = (part(part(mask, 2, rows), 3, seen) for mask in (bias, keep))
        mask = _added_mask(q, added, kept, future, rows, seen.stop)
        block, total = flash(
            q[:, :, rows], k[:, :, seen], v[:, :, seen], attn_mask=mask, scale=scale
        )
        out[:, :, rows] = block[..., :value_width]
        totals.append(total)
    return out, torch.cat(totals, 2)


def _padded(x: Tensor, width: int) -> Tensor:
    # F.pad may answer in channels-last, which the kernel would misread.
    wider = x.new_zeros(*x.shape[:3], width)
    wider[..., : x.shape[3]] = x
    return wider


def _added_mask(
    q: Tensor, bias: Tensor | None, keep: Tensor | None, future: float, rows: slice, keys: int
) -> Tensor | None:
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    mask = bias if bias is None or bias.dtype == wide else bias.to(wide)
    if future:
        later = q.new_full((1, 1, rows.stop - rows.start, keys), future, dtype=wide)
        later.triu_(rows.start + 1)
        mask = later if mask is None else mask + later
    if keep is not None:
        mask = torch.where(keep, q.new_zeros((), dtype=wide) if mask is None else mask, -math.inf)
    if mask is None or _is_ready(mask, q, keys):
        return mask
    return mask.expand(-1, -1, -1, keys).contiguous()


def _redo_rows(out: Tensor, totals: Tensor, least: float, given: Heads, options: Options) -> None:
    """Overwrite with the chain's result each row whose logsumexp is not above `least`."""
    # The kernel reports 0 for a row that is all -inf.
    if float(totals.amin()) > least and bool(totals.all()):
        return
    doubtful = (~(totals > least) | (totals == 0)).any(1)
    q, k, v, bias, keep = given[:5]
    batch, heads = q.shape[:2]
    # Sequences are padded differently, so each is redone alone unless the work is trifling.
    trifling = batch * heads * int(doubtful.any(0).sum()) * k.shape[2] < _WORTH_A_LOOK
    for b in spans(batch, batch if trifling else 1):
        rows = doubtful[b].any(0).nonzero()[:, 0]
        if len(rows):
            sequences = Heads(q[b], k[b], v[b], part(bias, 0, b), part(keep, 0, b))
            out[b, :, rows] = blocked(only(sequences, rows), options)
