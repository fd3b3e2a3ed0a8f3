"""Launch the attention kernels."""

from __future__ import annotations

import math
from ctypes import c_float
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.gpu import layout
from rewrite.kernels.gpu.chip import Chip, Unsupported
from rewrite.kernels.gpu.configs import AttentionConfig, attention_configs
from rewrite.kernels.gpu.device.attention import attend, merge_splits
from rewrite.kernels.gpu.device.skipping import FACTS, SPANS, look_ahead
from rewrite.kernels.gpu.layout import ceil_div, power_of_two
from rewrite.kernels.gpu.planner import Planner, Specialization
from rewrite.kernels.options import Extras, Options, query_scale
from rewrite.kernels.strides import unexpanded

MAX_HEAD_WIDTH = 256
MAX_DECODED_QUERIES = 16
MAX_SPLITS = 32
SHORTEST_SPAN = 256
MAX_HEADS = 1024
"""In a class of calls, over the whole batch. More than these fill any chip too."""
MAX_TIMED_SCORES = 2**31
BOUNDS = ("cap", "low", "high", "floor")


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
    planner: Planner,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keep: Tensor | None,
    *rarer: Tensor | None,
    config: AttentionConfig | None = None,
    token_major: bool = False,
    standard: bool = False,
    live: Tensor | None = None,
    **named: Any,
) -> Tensor:
    """Attention of q `[B, H, L, E]` over k `[B, Hk, S, E]` and v `[B, Hk, S, F]`.

    `rarer` and `named` are the fields of `Extras` and `Options`. If `token_major`, the result lies
    as `[B, L, H, F]`. If `standard`, the masks act as in PyTorch's own function, which adds either
    kind in float32. `live` has a byte for each row of q.
    """
    chip, options = planner.chip, Options(**named)
    config = config or configs(chip, q, k, v, bias, keep, *rarer, **named)[0]
    (batch, heads, queries, width), (_, kv_heads, keys, v_width) = q.shape, v.shape
    group = heads // kv_heads
    unit = layout.row_unit(math.gcd(width, v_width), q.dtype)
    k, v = unexpanded(k, axes=2), unexpanded(v, axes=2)
    q_scale = 1.0 if q.dtype == torch.float16 else query_scale(options.scale)
    options = options._replace(scale=options.scale / q_scale)
    if q_scale != 1 and q.dtype.itemsize == 2 and max(width, v_width) > 128 and not config.decoding:
        # Scaled in the kernel, a tile of queries stays in registers, which so wide a head lacks.
        q, q_scale = planner.derived(partial(torch.mul, other=q_scale), q), 1.0
    q, k, v = (layout.as_rows(planner, tensor, unit) for tensor in (q, k, v))
    masks = bias, keep, *Extras(*rarer)
    spec, terms = _specialized(chip, config, (q, k, v, *masks), options, standard), _terms(options)
    spec.update(unit=unit, q_scale=q_scale)  # the queries take this share of the scale first
    kinds = spec.bias, spec.keep, spec.score_factor, spec.weight_factor, "strided"
    read = (_mask(planner, mask, keys, kind) for mask, kind in zip(masks, kinds, strict=True))
    masks, (bias_strides, keep_strides, *more_strides) = zip(*read, strict=True)
    strides = (*layout.strides(k, unit)[:3], *layout.strides(v, unit)[:3])
    strides += (*bias_strides, *keep_strides)
    order = (0, 2, 1, 3) if token_major else ()
    out = planner.empty((batch, heads, queries, v_width), q.dtype, order)
    out_strides = (1, heads) if token_major else (queries, 1)

    partials, peaks, survey, survey_strides, splits = None, None, None, [0, 0, 0], 1
    if spec.decoding:
        tiles = batch * kv_heads * ceil_div(group * queries, spec.block_m)
        wanted = min(MAX_SPLITS, chip.splits_to_fill(tiles))
        span = _span(keys, wanted, SHORTEST_SPAN)
        splits = ceil_div(keys, span)
        partials = planner.empty((batch * heads * queries, splits, v_width + 2), torch.float32)
    else:
        tiles = batch * heads * ceil_div(queries, spec.block_m)
        span = _span(keys, SPANS.value, spec.block_n if spec.surveyed else SHORTEST_SPAN)
    if spec.skips:
        # One buffer, as each allocation costs host time: the keys' peaks, and then the survey.
        size = _surveyed(masks[:2], queries, spec)
        rows, pairs = math.prod(size), batch * kv_heads
        peaks = planner.empty((pairs + rows * FACTS.value, SPANS.value), torch.float32)
        if spec.surveyed:
            survey = peaks[pairs:].view(*size, FACTS.value * SPANS.value)
            survey_strides = layout.strides(survey)[:3]
        planner.launch(
            look_ahead,
            (pairs + rows) * ceil_div(keys, span),
            *(k, v, *masks[:2], peaks, survey, *strides, *size[1:]),
            *(pairs, kv_heads, queries, keys, span, terms, spec),
            num_warps=8 if "padded" in (spec.bias, spec.keep) else 4,
        )
    planner.launch(
        attend,
        tiles * splits,
        q,
        layout.describe(planner, k, spec.block_n, spec.block_e) if spec.descriptors else k,
        layout.describe(planner, v, spec.block_n, spec.block_f) if spec.descriptors else v,
        *(*masks, None if spec.decoding else live, out, partials, peaks, survey),
        *(*layout.strides(q, unit)[:3], *strides),
        *(*more_strides[0], *more_strides[1], *more_strides[2][:3]),
        *(*survey_strides, *out_strides, kv_heads, group, queries, keys, span, splits),
        *(terms, spec),
        num_warps=config.warps,
        num_stages=config.stages,
        # Blackwell's tiles of eight warps take so much shared memory that two seldom fit.
        roomy=spec.decoding or (chip.family == "blackwell" and config.warps == 8),
    )
    if splits > 1:
        planner.launch(
            merge_splits,
            batch * heads * queries,
            *(partials, out, *out_strides, heads, queries, splits, terms.empty_mass),
            *(v_width, spec.block_f, MAX_SPLITS),
            num_warps=4,
        )
    return out


def _specialized(
    chip: Chip, config: AttentionConfig, operands: tuple[Any, ...], options: Options, standard: bool
) -> Specialization:
    q, k, v, bias, keep, score_factor, weight_factor, _ = operands
    factored = score_factor is not None or weight_factor is not None
    surveyed, keep_adds = config.surveys and not factored, standard and keep is not None
    triangular = options.causal or options.causal_bias != 0
    used_fill = options.fill if options.causal or keep is not None else 0.0
    is_bent = options.scale < 0 or any(getattr(options, name) is not None for name in BOUNDS)
    is_describable = chip.has_sound_descriptors and all(map(layout.describable, (k, v)))
    return Specialization(
        block_m=config.block_m,
        block_n=config.block_n,
        block_e=power_of_two(q.shape[3], 16),
        block_f=power_of_two(v.shape[3], 16),
        width=q.shape[3],
        v_width=v.shape[3],
        precision=chip.precision(q.dtype),
        descriptors=config.descriptors and is_describable,
        decoding=config.decoding,
        overlaps=config.overlaps,
        bias=_kind(bias, config.decoding),
        keep=_kind(keep, config.decoding),
        score_factor=_kind(score_factor, config.decoding),
        weight_factor=_kind(weight_factor, config.decoding),
        keep_adds=keep_adds,
        causal=options.causal,
        causal_bias=options.causal_bias != 0,
        triangular=triangular,
        capped=options.cap is not None,
        clamped=options.low is not None or options.high is not None,
        floored=options.floor is not None,
        absorbs=not standard and _adds_in_half(q.dtype, bias, used_fill, options.causal_bias),
        surveyed=surveyed,
        skips=surveyed or (triangular and not config.decoding and not factored),
        # A score may be hidden by an addition, so that its key still counts.
        adds=bias is not None or keep_adds or (triangular and not options.causal),
        # Some tiles are known to be only scaled, with the largest product the largest score.
        plain=(surveyed or bias is keep is None) and not (is_bent or factored),
    )


def _surveyed(masks: tuple[Tensor | None, ...], queries: int, spec: Specialization) -> list[int]:
    """For how many batches, heads and tiles of queries the masks differ, and are surveyed."""
    if not spec.surveyed:
        return [0, 1, 1]
    shapes = [mask.shape for mask in masks if mask is not None]
    by_query = spec.triangular or "padded" in (spec.bias, spec.keep)
    tiles = ceil_div(queries, spec.block_m) if by_query else 1
    return [max(shape[0] for shape in shapes), max(shape[1] for shape in shapes), tiles]


def configs(
    chip: Chip, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None, **options: Any
) -> tuple[AttentionConfig, ...]:
    """The configurations worth timing for this call, the default first."""
    width = max(q.shape[3], v.shape[3])
    if width > MAX_HEAD_WIDTH:
        raise Unsupported(f"heads may be up to {MAX_HEAD_WIDTH} wide, not {width}")
    kind = chip.family, q.dtype.itemsize
    if q.shape[2] <= MAX_DECODED_QUERIES:
        return attention_configs(*kind, "decoding", width)
    if Extras(*masks[2:]).has_factor:
        return attention_configs(*kind, "general", width)
    if all(mask is None for mask in masks[:2]):
        is_bounded = any(options[name] is not None for name in BOUNDS)
        return attention_configs(*kind, "general" if is_bounded else "plain", width)
    # A survey of the masks costs a launch, and finds nothing in a dense bias. But without one, it
    # is not known what a mask adds above the diagonal.
    general = attention_configs(*kind, "general", width)
    surveying = tuple(replace(config, surveys=True) for config in general)
    return surveying if options["causal"] or options["causal_bias"] else surveying + general


def shape_class(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *masks: Tensor | None, **options: Any
) -> tuple[object, ...]:
    """What calls must have in common to share one choice of kernel."""
    decoding = q.shape[2] <= MAX_DECODED_QUERIES
    return (
        min(4 ** ceil_div((q.shape[0] * q.shape[1] - 1).bit_length(), 2), MAX_HEADS),
        *(samples.length_class(q.shape[2]), samples.length_class(k.shape[2])),
        *(q.shape[3], v.shape[3], q.shape[1] // k.shape[1], k.stride(3) == 1, v.stride(3) == 1),
        *(_kind(bias, decoding), bias is not None and bias.dtype),
        *(_kind(mask, decoding) for mask in masks),
        *(options["causal"], options["causal_bias"] != 0),
        *(options[name] is not None for name in BOUNDS),
    )


def typical(
    q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None, **options: Any
) -> tuple[Tensor | None, ...]:
    """This call, with its own masks and with noise for q, k and v.

    A huge one loses batches and then heads, so that the library path too takes little time.
    """
    queries, keys = (min(x.shape[2], samples.MAX_ROWS) for x in (q, k))
    group, width = q.shape[1] // k.shape[1], max(q.shape[3], v.shape[3])
    elements, scores = max(group * queries, keys) * width, group * queries * keys
    pairs = max(min(samples.MAX_ELEMENTS // elements, MAX_TIMED_SCORES // scores), 1)
    kv_heads = min(k.shape[1], pairs)
    batch, heads = min(q.shape[0], pairs // kv_heads), kv_heads * group

    # With scores of about 1, every key counts, and TF32's rounding of them does not.
    spread = 1 / max(1.0, abs(options["scale"]) * q.shape[3] ** 0.5)
    noise = samples.Noise(q.device)
    return (
        noise.like(q, (batch, heads, queries, q.shape[3]), spread),
        *(noise.like(x, (batch, kv_heads, keys, x.shape[3])) for x in (k, v)),
        *(None if mask is None else mask[:batch, :heads, :queries, :keys] for mask in masks),
    )


def _adds_in_half(dtype: torch.dtype, bias: Tensor | None, fill: float, causal_bias: float) -> bool:
    """Whether the unfused chain adds a mask to scores of half precision."""
    if dtype.itemsize != 2 or not (causal_bias != 0 if bias is None else bias.dtype == dtype):
        return False
    # A constant beyond the dtype's range shows that the chain had widened its scores.
    return not any(torch.finfo(dtype).max < abs(term) < math.inf for term in (fill, causal_bias))


def _span(keys: int, parts: int, step: int) -> int:
    """A multiple of `step` that cuts the keys into at most `parts`."""
    return ceil_div(keys, parts * step) * step


def _kind(mask: Tensor | None, decoding: bool) -> str:
    """How a mask is read: one `row` for the whole tile, or a `padded` or `strided` tile."""
    if mask is None:
        return "none"
    if decoding:
        return "strided"
    return "row" if mask.shape[2] == 1 or mask.stride(2) == 0 else "padded"


def _mask(
    planner: Planner, mask: Tensor | None, keys: int, kind: str
) -> tuple[Tensor | None, list[int]]:
    if mask is None:
        return None, [0, 0, 0, 0]
    mask, unit = unexpanded(mask), 16 if kind == "padded" else 1
    if kind == "padded":
        mask = mask.expand(-1, -1, -1, keys)
        if keys % 16:
            mask = planner.derived(lambda given: F.pad(given, (0, -keys % 16)), mask)
    rows = layout.as_rows(planner, mask, unit)
    return rows.view(torch.uint8) if rows.dtype == torch.bool else rows, layout.strides(rows, unit)


def _terms(options: Options) -> Terms:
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
        reach=1.01 * abs(scale) if cap is None or 0 < abs(cap) < math.inf else math.nan,
        empty_mass=float(safe),
    )
    # The interpreter would compute in float64 with a number beyond the range of float32.
    return Terms._make(c_float(term).value for term in terms)
