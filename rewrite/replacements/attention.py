"""``rewrite::attention``: softmax(scores) @ v, without the full score matrix."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rewrite.replacements import attention_chain, attention_flash, checks, dispatch, registry
from rewrite.replacements.attention_chain import Options
from rewrite.replacements.checks import fault, surely

SCHEMA = (
    "attention(Tensor q, Tensor k, Tensor v, Tensor? bias=None, Tensor? keep=None, "
    "float? fill=None, float scale=1.0, bool safe=False, bool causal=False, "
    "float causal_bias=0.0, float? cap=None, float? low=None, float? high=None, "
    "float? floor=None) -> Tensor"
)


def _options(
    fill: float | None = None,
    scale: float = 1.0,
    safe: bool = False,
    causal: bool = False,
    causal_bias: float = 0.0,
    cap: float | None = None,
    low: float | None = None,
    high: float | None = None,
    floor: float | None = None,
) -> Options:
    fill = -math.inf if fill is None else fill
    return Options(fill, scale, causal, causal_bias, cap, low, high, floor, safe)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    *scalars: Any,
    **named: Any,
) -> Tensor:
    """The unfused chain, with scores in at least fp32."""
    options = _options(*scalars, **named)
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = _per_query_head(k.to(wide), q), _per_query_head(v.to(wide), q)
    scores = q.to(wide) @ k.mT * options.scale
    rows = attention_chain.positions(q, options)
    share = attention_chain.weights(scores, bias, keep, rows, q.dtype, options)
    return (share.to(wide) @ v).to(q.dtype).contiguous()


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    if x.dim() < 3 or surely(x.shape[-3] == 1) or surely(x.shape[-3] == q.shape[-3]):
        return x
    *batch, groups, keys, width = x.shape
    repeated = x.unsqueeze(-3).expand(*batch, groups, q.shape[-3] // groups, keys, width)
    return repeated.reshape(*batch, q.shape[-3], keys, width)


def _check(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None) -> None:
    checks.floating("attention", "q", q, 2)
    shape = tuple(q.shape)
    for name, x in (("k", k), ("v", v)):
        checks.alike("attention", name, x, q)
        size = tuple(x.shape)
        if not 2 <= len(size) <= len(shape):
            raise fault("attention", f"{name} needs a rank from 2 to q's, not {len(size)}")
        checks.broadcasts("attention", f"{name}'s batch", size[:-3], shape[:-3])
        if len(size) > 2 and not _may_divide(size[-3], shape[-3]):
            raise fault("attention", f"{name}'s {size[-3]} heads do not divide q's {shape[-3]}")
    keys, width = k.shape[-2], k.shape[-1]
    if surely(width != shape[-1]):
        raise fault("attention", f"k has width {width}, but q has {shape[-1]}")
    if surely(v.shape[-2] != keys):
        raise fault("attention", f"there are {keys} keys, but {v.shape[-2]} values")
    if bias is not None:
        checks.floating("attention", "bias", bias)
    if keep is not None and keep.dtype != torch.bool:
        raise fault("attention", f"keep must be boolean, not {keep.dtype}")
    for name, mask in (("bias", bias), ("keep", keep)):
        if mask is not None:
            checks.beside("attention", name, mask, q)
            checks.broadcasts("attention", name, mask.shape, (*shape[:-1], keys))


def _may_divide(groups: Any, heads: Any) -> bool:
    if type(groups) is not int:
        return True  # a remainder by a symbol would guard on its sign
    return not surely(heads % groups != 0 if groups else heads != 0)


def _fake(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    *scalars: Any,
) -> Tensor:
    _check(q, k, v, bias, keep)
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    *scalars: Any,
) -> Tensor:
    _check(q, k, v, bias, keep)
    options = _options(*scalars)
    if not (q.numel() and k.numel() and v.numel()):
        return _empty(q, k, v, bias, keep, options)
    return _any_rank(q, k, v, bias, keep, options)


def _empty(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, options: Options
) -> Tensor:
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    if not (out.numel() and v.numel()):
        return out
    # Only the width is zero: every product is 0, and the masks still weigh the values.
    q, k = q.new_zeros((*q.shape[:-1], 1)), k.new_zeros((*k.shape[:-1], 1))
    return _any_rank(q, k, v, bias, keep, options)


def _any_rank(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, options: Options
) -> Tensor:
    rank = q.dim()
    if rank > 4:
        return _high_rank(q, k, v, bias, keep, options)
    q, k, v = _lifted(q, 4), _lifted(k, 4), _lifted(v, 4)
    batch, groups = q.shape[0], math.lcm(k.shape[1], v.shape[1])
    out = dispatch.run(
        "attention",
        _library,
        q,
        _spread(k, batch, groups),
        _spread(v, batch, groups),
        None if bias is None else _lifted(bias, 4),
        None if keep is None else _lifted(keep, 4),
        **options._asdict(),
    )
    return out if rank == 4 else out.view(out.shape[4 - rank :])


def _high_rank(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, options: Options
) -> Tensor:
    """Fold the leading axes into one, or loop over the first if folding would copy an argument."""
    rank, batch = q.dim(), q.shape[:-3]
    args: list[Any] = [None if x is None else _lifted(x, rank) for x in (q, k, v, bias, keep)]
    if all(x is None or x.shape[:-3] in (batch, (1,) * len(batch)) for x in args):
        some: list[Any] = [None if x is None else x.flatten(0, -4) for x in args]
        q, k, v, bias, keep = some
        return _any_rank(q, k, v, bias, keep, options).unflatten(0, batch)
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    for i in range(batch[0]):
        some = [None if x is None else x[i % x.shape[0]] for x in args]
        q, k, v, bias, keep = some
        out[i] = _any_rank(q, k, v, bias, keep, options)
    return out


def _lifted(x: Tensor, rank: int) -> Tensor:
    missing = rank - x.dim()
    return x[(None,) * missing] if missing else x


def _spread(x: Tensor, batch: int, groups: int) -> Tensor:
    """Give keys and values one batch and one number of heads."""
    have_batch, have_groups, _, _ = x.shape
    if have_groups not in (1, groups):
        x = x.repeat_interleave(groups // have_groups, 1)  # k and v are grouped differently
    return x if (have_batch, have_groups) == (batch, groups) else x.expand(batch, groups, -1, -1)


def _library(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, **named: Any
) -> Tensor:
    options = Options(**named)
    # The fast path looks at the data, which on an accelerator would stall the host.
    out = attention_flash.attempt(q, k, v, bias, keep, options) if q.is_cpu else None
    if out is not None:
        return out
    rows = attention_chain.positions(q, options)
    return attention_chain.blocked(q, k, v, bias, keep, rows, options)


def _autocast(device: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return torch.ops.rewrite.attention(*(registry.lowered(x, device) for x in (q, k, v)), *rest)


registry.define(SCHEMA, kernel=_kernel, reference=reference, fake=_fake, autocast=_autocast)
