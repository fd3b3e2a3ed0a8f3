"""Launch the attention kernels."""

from __future__ import annotations

import math
from ctypes import c_float
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.attention_kernel import attend, merge_splits
from rewrite.kernels.gpu.attention_scores import SUMMARIES, summarize_keys
from rewrite.kernels.gpu.chip import Chip, Unsupported, chip_of, require_supported
from rewrite.kernels.gpu.configs import AttentionConfig, attention_configs
from rewrite.kernels.gpu.form import BaseForm
from rewrite.kernels.gpu.layout import ceil_div, power_of_two
from rewrite.kernels.options import Options
from rewrite.kernels.strides import unexpanded

WIDEST_HEAD = 256
MOST_DECODED_QUERIES = 16
MOST_SPLITS = 32
SHORTEST_SPAN = 256
BOUNDS = ("cap", "low", "high", "floor")


@dataclass(frozen=True)
class Form(BaseForm):
    """All that one build of the kernel is specialised on. No length is part of it."""

    block_m: int
    block_n: int
    block_e: int
    block_f: int
    width: int
    v_width: int
    unit: int
    precision: str
    descriptors: bool
    decoding: bool
    bias: str
    keep: str
    causal: bool
    causal_bias: bool
    capped: bool
    clamped: bool
    floored: bool
    absorbs: bool

    @property
    def triangular(self) -> bool:
        return self.causal or self.causal_bias

    @property
    def skips(self) -> bool:
        return self.triangular and not self.decoding

    @property
    def plain(self) -> bool:
        """Whether the scores below the diagonal are only scaled."""
        return self.bias == self.keep == "none" and not (
            self.capped or self.clamped or self.floored
        )


class Terms(NamedTuple):
    """The numbers that the kernel takes at run time."""

    scale: float
    fill: float
    causal_bias: float
    cap: float
    cap_scale: float
    low: float
    high: float
    floor: float
    reach: float
    """No score exceeds this times `sum(abs(q)) * max(abs(k))`."""
    empty_mass: float
    """What a row with no weight at all is divided by: 1 gives zeros, and 0 gives NaN."""


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keep: Tensor | None,
    *,
    config: AttentionConfig | None = None,
    chip: Chip | None = None,
    **named: Any,
) -> Tensor:
    """Attention of q `[B, H, L, E]` over k `[B, Hk, S, E]` and v `[B, Hk, S, F]`.

    `named` are the fields of `Options`.
    """
    require_supported(q, k, v, bias, keep)
    chip = chip or chip_of(q.device)
    config, options = config or configs(chip, q, k, v, bias, keep, **named)[0], Options(**named)
    (batch, heads, queries, width), (_, kv_heads, keys, v_width) = q.shape, v.shape
    group = heads // kv_heads
    if options.scale < 0:  # the plain sweep takes the largest product for the largest score
        q, options = -q, options._replace(scale=-options.scale)
    unit = layout.row_unit(math.gcd(width, v_width), q.dtype)
    k, v = unexpanded(k, axes=2), unexpanded(v, axes=2)
    q, k, v = (layout.as_rows(tensor, unit) for tensor in (q, k, v))
    bias_kind, bias, bias_strides = _mask(bias, keys, config.decoding)
    keep_kind, keep, keep_strides = _mask(keep, keys, config.decoding)
    terms = _terms(options)
    used_fill = options.fill if options.causal or keep is not None else 0.0
    form = Form(
        block_m=config.block_m,
        block_n=config.block_n,
        block_e=power_of_two(width, 16),
        block_f=power_of_two(v_width, 16),
        width=width,
        v_width=v_width,
        unit=unit,
        precision=chip.precision(q.dtype),
        descriptors=config.descriptors and layout.describable(k) and layout.describable(v),
        decoding=config.decoding,
        bias=bias_kind,
        keep=keep_kind,
        causal=options.causal,
        causal_bias=options.causal_bias != 0,
        capped=options.cap is not None,
        clamped=options.low is not None or options.high is not None,
        floored=options.floor is not None,
        absorbs=_adds_in_half(q.dtype, bias, used_fill, options.causal_bias),
    )
    kv_strides = (*layout.strides(k, unit)[:3], *layout.strides(v, unit)[:3])
    out = target = summaries = q.new_empty(batch, heads, queries, v_width)

    if form.decoding:
        tiles = batch * kv_heads * ceil_div(group * queries, form.block_m)
        span = _span(keys, min(MOST_SPLITS, ceil_div(2 * chip.processors, tiles)))
        splits = ceil_div(keys, span)
        target = q.new_empty(batch * heads * queries, splits, v_width + 2, dtype=torch.float32)
    else:
        tiles = batch * heads * ceil_div(queries, form.block_m)
        span, splits = _span(keys, SUMMARIES.value), 1
    if form.skips:
        summaries = q.new_empty(batch * kv_heads, SUMMARIES.value, dtype=torch.float32)
        chip.launch(
            summarize_keys,
            batch * kv_heads * ceil_div(keys, span),
            q.device,
            *(k, v, summaries, *kv_strides, kv_heads, keys, span, form),
            num_warps=4,
        )
    chip.launch(
        attend,
        tiles * splits,
        q.device,
        q,
        layout.describe(k, form.block_n, form.block_e) if form.descriptors else k,
        layout.describe(v, form.block_n, form.block_f) if form.descriptors else v,
        q if bias is None else bias,
        q if keep is None else keep.view(torch.uint8),
        *(target, summaries, *layout.strides(q, unit)[:3], *kv_strides),
        *(*bias_strides, *keep_strides, kv_heads, group, queries, keys, span, splits),
        *(terms, form),
        num_warps=config.warps,
        num_stages=config.stages,
        # Blackwell's tiles of eight warps take so much shared memory that two seldom fit.
        roomy=form.decoding or (chip.family == "blackwell" and config.warps == 8),
    )
    if form.decoding:
        chip.launch(
            merge_splits,
            batch * heads * queries,
            q.device,
            *(target, out, splits, terms[-1], v_width, form.block_f, MOST_SPLITS),
            num_warps=4,
        )
    return out


def configs(
    chip: Chip, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None, **options: Any
) -> tuple[AttentionConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    width = max(q.shape[3], v.shape[3])
    if width > WIDEST_HEAD:
        raise Unsupported(f"heads may be up to {WIDEST_HEAD} wide, not {width}")
    if not q.dtype == k.dtype == v.dtype:
        raise Unsupported(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}")
    if q.shape[2] <= MOST_DECODED_QUERIES:
        work = "decoding"
    elif all(given is None for given in (*masks, *(options[name] for name in BOUNDS))):
        work = "plain"
    else:
        work = "masked"
    return attention_configs(chip.family, q.dtype.itemsize, work, width)


def shape_class(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, **options: Any
) -> tuple[object, ...]:
    """What calls must have in common to share one choice of kernel."""
    decoding = q.shape[2] <= MOST_DECODED_QUERIES
    return (
        "decoding" if decoding else "prefill",
        *(q.shape[3], v.shape[3], q.shape[1] // k.shape[1], k.stride(3) == 1, v.stride(3) == 1),
        *(_kind(bias, decoding), bias is not None and bias.dtype, _kind(keep, decoding)),
        *(options["causal"], options["causal_bias"] != 0),
        *(options[name] is not None for name in BOUNDS),
    )


def typical(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, **options: Any
) -> tuple[Tensor | None, ...]:
    """This call at a middling size, with its own masks and with noise for q, k and v.

    The library path, which may store every score, must fit in memory.
    """
    queries, keys = q.shape[2], min(max(k.shape[2], samples.FEWEST_ROWS), 4096)
    if queries > MOST_DECODED_QUERIES:
        queries = min(max(queries, samples.FEWEST_ROWS), 2048)
    batch = min(q.shape[0], max(1, 2**27 // (q.shape[1] * max(queries, 64) * keys)))

    def fit(mask: Tensor) -> Tensor:
        mask = unexpanded(mask)
        for axis, size in ((0, batch), (2, queries), (3, keys)):
            mask = samples.resized(mask, axis, size) if mask.shape[axis] > 1 else mask
        return mask

    # With scores of about 1, every key counts, and TF32's rounding of them does not.
    spread = 1 / max(1.0, abs(options["scale"]) * q.shape[3] ** 0.5)
    noise = samples.Noise(q.device)
    return (
        noise.like(q, (batch, q.shape[1], queries, q.shape[3]), spread),
        *(noise.like(x, (batch, x.shape[1], keys, x.shape[3])) for x in (k, v)),
        *(None if mask is None else fit(mask) for mask in (bias, keep)),
    )


def _adds_in_half(dtype: torch.dtype, bias: Tensor | None, fill: float, causal_bias: float) -> bool:
    """Whether the unfused chain adds a mask to scores of half precision."""
    if dtype.itemsize != 2 or not (causal_bias != 0 if bias is None else bias.dtype == dtype):
        return False
    # A constant beyond the dtype's range shows that the chain had widened its scores.
    return not any(torch.finfo(dtype).max < abs(term) < math.inf for term in (fill, causal_bias))


def _span(keys: int, parts: int) -> int:
    """A length, in whole tiles of any configuration, that cuts the keys into at most `parts`."""
    return ceil_div(keys, parts * SHORTEST_SPAN) * SHORTEST_SPAN


def _kind(mask: Tensor | None, decoding: bool) -> str:
    """How a mask is read: one `row` for the whole tile, or a `padded` or `strided` tile."""
    if mask is None:
        return "none"
    if decoding:
        return "strided"
    return "row" if mask.shape[2] == 1 or mask.stride(2) == 0 else "padded"


def _mask(mask: Tensor | None, keys: int, decoding: bool) -> tuple[str, Tensor | None, list[int]]:
    kind = _kind(mask, decoding)
    if mask is None:
        return kind, None, [0, 0, 0, 0]
    mask = unexpanded(mask)
    if kind != "padded":
        mask = layout.as_rows(mask, 1)
        return kind, mask, layout.strides(mask)
    if keys % 16 or mask.shape[3] != keys or not layout.has_rows(mask, 16):
        padded = mask.new_empty(*mask.shape[:3], ceil_div(keys, 16) * 16)
        padded[..., :keys] = mask
        mask = padded
    return kind, mask, layout.strides(mask, 16)


def _terms(options: Options) -> tuple[float, ...]:
    fill, scale, _, causal_bias, cap, low, high, floor, safe = options
    terms = Terms(
        scale=scale,
        fill=fill,
        causal_bias=causal_bias,
        cap=cap or 0.0,
        cap_scale=scale / cap if cap else scale * math.inf,
        low=-math.inf if low is None else low,
        high=math.inf if high is None else high,
        floor=-math.inf if floor is None else floor,
        # A cap only shrinks scores, unless it is 0 or infinite and can make NaNs of them.
        reach=1.01 * scale if cap is None or 0 < abs(cap) < math.inf else math.nan,
        empty_mass=float(safe),
    )
    # The interpreter would compute in float64 with a number beyond the range of float32.
    return tuple(c_float(term).value for term in terms)
