"""Launch the attention kernels."""

from __future__ import annotations

import math
from ctypes import c_float
from dataclasses import dataclass, replace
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
from rewrite.kernels.gpu.planner import Planner
from rewrite.kernels.gpu.specialization import BaseSpecialization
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


@dataclass(frozen=True)
class Specialization(BaseSpecialization):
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
    overlaps: bool
    surveyed: bool
    negative: bool
    bias: str
    keep: str
    causal: bool
    causal_bias: bool
    capped: bool
    clamped: bool
    floored: bool
    absorbs: bool
    keep_adds: bool = False
    score_factor: str = "none"
    weight_factor: str = "none"
    sink: bool = False
    live: bool = False
    q_scale: float = 1.0
    """The share of the scale that the queries take before their products."""

    @property
    def factored(self) -> bool:
        return self.score_factor != "none" or self.weight_factor != "none"

    @property
    def triangular(self) -> bool:
        return self.causal or self.causal_bias

    @property
    def skips(self) -> bool:
        return self.surveyed or (self.triangular and not self.decoding and not self.factored)

    @property
    def adds(self) -> bool:
        """Whether a score may be hidden by an addition, so that its key still counts."""
        return self.bias != "none" or self.keep_adds or (self.causal_bias and not self.causal)

    @property
    def plain(self) -> bool:
        """Whether some tiles are known to be only scaled, with the largest product the largest."""
        knows = self.surveyed or self.bias == self.keep == "none"
        is_bent = self.capped or self.clamped or self.floored or self.negative
        return knows and not (is_bent or self.factored)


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
    spec, terms = _form(chip, config, unit, (q, k, v, bias, keep), options), _terms(options)
    if standard:
        spec = replace(spec, absorbs=False, keep_adds=keep is not None)
    extras = Extras(*rarer)
    kinds = [_kind(factor, spec.decoding) for factor in extras[:2]]
    spec = replace(
        spec, score_factor=kinds[0], weight_factor=kinds[1], sink=extras.sink is not None
    )
    spec = replace(spec, surveyed=spec.surveyed and not spec.factored, q_scale=q_scale)
    spec = replace(spec, live=live is not None and not spec.decoding)
    read = zip(extras, (*kinds, "strided"), strict=True)
    given, steps = zip(*(_mask(planner, x, keys, kind) for x, kind in read), strict=True)
    more = [q if x is None else _loadable(x) for x in given]
    bias, bias_strides = _mask(planner, bias, keys, spec.bias)
    keep, keep_strides = _mask(planner, keep, keys, spec.keep)
    masks = (q if bias is None else bias, q if keep is None else _loadable(keep))
    strides = (*layout.strides(k, unit)[:3], *layout.strides(v, unit)[:3])
    strides += (*bias_strides, *keep_strides)
    order = (0, 2, 1, 3) if token_major else ()
    out = peaks = survey = planner.empty((batch, heads, queries, v_width), q.dtype, order)
    out_strides = (1, heads) if token_major else (queries, 1)

    partials, survey_strides, splits = out, [0, 0, 0], 1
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
        size = _surveyed(bias, keep, queries, spec)
        rows, pairs = math.prod(size), batch * kv_heads
        peaks = planner.empty((pairs + rows * FACTS.value, SPANS.value), torch.float32)
        if spec.surveyed:
            survey = peaks[pairs:].view(*size, FACTS.value * SPANS.value)
            survey_strides = layout.strides(survey)[:3]
        planner.launch(
            look_ahead,
            (pairs + rows) * ceil_div(keys, span),
            *(k, v, *masks, peaks, survey, *strides, *size[1:]),
            *(pairs, kv_heads, queries, keys, span, terms, spec),
            num_warps=8 if "padded" in (spec.bias, spec.keep) else 4,
        )
    planner.launch(
        attend,
        tiles * splits,
        q,
        layout.describe(planner, k, spec.block_n, spec.block_e) if spec.descriptors else k,
        layout.describe(planner, v, spec.block_n, spec.block_f) if spec.descriptors else v,
        *(*masks, *more, live if spec.live else out, out, partials, peaks, survey),
        *(*layout.strides(q, unit)[:3], *strides),
        *(*steps[0], *steps[1], *steps[2][:3]),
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
            *(partials, out, *out_strides, heads, queries, splits, terms[-1]),
            *(v_width, spec.block_f, MAX_SPLITS),
            num_warps=4,
        )
    return out


def _loadable(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8) if mask.dtype == torch.bool else mask


def _form(
    chip: Chip, config: AttentionConfig, unit: int, operands: tuple[Any, ...], options: Options
) -> Specialization:
    q, k, v, bias, keep = operands
    used_fill = options.fill if options.causal or keep is not None else 0.0
    return Specialization(
        block_m=config.block_m,
        block_n=config.block_n,
        block_e=power_of_two(q.shape[3], 16),
        block_f=power_of_two(v.shape[3], 16),
        width=q.shape[3],
        v_width=v.shape[3],
        unit=unit,
        precision=chip.precision(q.dtype),
        descriptors=config.descriptors
        and chip.has_sound_descriptors
        and all(map(layout.describable, (k, v))),
        decoding=config.decoding,
        overlaps=config.overlaps,
        surveyed=config.surveys,
        negative=options.scale < 0,
        bias=_kind(bias, config.decoding),
        keep=_kind(keep, config.decoding),
        causal=options.causal,
        causal_bias=options.causal_bias != 0,
        capped=options.cap is not None,
        clamped=options.low is not None or options.high is not None,
        floored=options.floor is not None,
        absorbs=_adds_in_half(q.dtype, bias, used_fill, options.causal_bias),
    )


def _surveyed(
    bias: Tensor | None, keep: Tensor | None, queries: int, spec: Specialization
) -> list[int]:
    """For how many batches, heads and tiles of queries the masks differ, and are surveyed."""
    if not spec.surveyed:
        return [0, 1, 1]
    shapes = [mask.shape for mask in (bias, keep) if mask is not None]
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
    if not q.dtype == k.dtype == v.dtype:
        raise Unsupported(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}")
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
    mask = unexpanded(mask)
    if kind != "padded":
        mask = layout.as_rows(planner, mask, 1)
        return mask, layout.strides(mask)
    mask = mask.expand(-1, -1, -1, keys)
    if keys % 16:
        mask = planner.derived(lambda given: F.pad(given, (0, -keys % 16)), mask)
    mask = layout.as_rows(planner, mask, 16)
    return mask, layout.strides(mask, 16)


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
        reach=1.01 * abs(scale) if cap is None or 0 < abs(cap) < math.inf else math.nan,
        empty_mass=float(safe),
    )
    # The interpreter would compute in float64 with a number beyond the range of float32.
    return tuple(c_float(term).value for term in terms)
