"""``rewrite::attention``: softmax(scores) @ v, without the full score matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.kernels.options import Extras, Options
from rewrite.ops import axes
from rewrite.replacements.operators import checks, scores
from rewrite.replacements.operators.checks import BadArgument, surely
from rewrite.replacements.operators.record import Operator, lowered, zeros_from
from rewrite.replacements.operators.scores import Heads, Ties

_NOT_IN_SDPA = ("fill", "causal_bias", "cap", "low", "high", "floor", *Extras._fields)


class Attention(NamedTuple):
    """`softmax(scores) @ v`. `scores.weights` says what each option does to `q @ k.mT * scale`."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    keep: Tensor | None = None
    fill: float | None = None
    scale: float = 1.0
    safe: bool = False
    causal: bool = False
    causal_bias: float = 0.0
    cap: float | None = None
    low: float | None = None
    high: float | None = None
    floor: float | None = None
    sdpa: bool = False
    token_major: bool = False
    half_scores: bool = False
    score_factor: Tensor | None = None
    weight_factor: Tensor | None = None
    sink: Tensor | None = None
    split_ties: bool = False
    clamped_floor: bool = False
    live: Tensor | None = None

    @property
    def extras(self) -> Extras:
        return Extras(self.score_factor, self.weight_factor, self.sink)

    @property
    def options(self) -> Options:
        named = {name: getattr(self, name) for name in Options._fields}
        fill = -math.inf if self.fill is None else self.fill
        return Options(**named)._replace(fill=fill, safe=self.safe or self.sdpa)


def reference(call: Attention) -> Tensor:
    """The unfused chain, with scores in at least fp32; or PyTorch's function, for `sdpa`."""
    if _is_zeros(call):
        return laid_out(zeros_from(OPERATOR.check(call), *call[:3]), call.token_major)
    if call.sdpa:
        return laid_out(_standard(call), call.token_major)
    given, ties = Heads(*call[:5], *call.extras), (call.split_ties, call.clamped_floor)
    return laid_out(chain(given, call.options, ties), call.token_major)


def chain(given: Heads, options: Options, ties: Ties = (False, False)) -> Tensor:
    q, wide = given.q, torch.promote_types(given.q.dtype, torch.float32)
    k, v = (_per_query_head(x.to(wide), q) for x in (given.k, given.v))
    share = scores.weights(scores.products(q.to(wide), k, options.scale), given, options, ties)
    return (share.to(wide) @ v).to(q.dtype)


def _is_zeros(call: Attention) -> bool:
    """Given an empty operand, PyTorch's function answers with zeros, and checks few sizes."""
    return call.sdpa and any(surely(x.numel() == 0) for x in call[:3])


def _standard(call: Attention) -> Tensor:
    """What a call with `sdpa` means."""
    q, k, v, bias, keep = call[:5]
    mask = keep if bias is None else bias
    if mask is not None:
        mask = torch.atleast_2d(mask)
    groups = [x.shape[-3] for x in (k, v) if x.dim() > 2]
    grouped = len(groups) == 2 and not all(surely(n == q.shape[-3]) for n in groups)
    if len(groups) < 2:
        k, v = _per_query_head(k, q), _per_query_head(v, q)
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=call.causal, scale=call.scale, enable_gqa=grouped
    )


def laid_out(y: Tensor, token_major: bool) -> Tensor:
    if token_major and y.dim() > 2:
        return y.transpose(-3, -2).contiguous().transpose(-3, -2)
    return y.contiguous()


def order(call: Attention, rank: int) -> Sequence[int]:
    if call.token_major and rank > 2:
        return (*range(rank - 3), rank - 2, rank - 3, rank - 1)
    return range(rank)


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    if x.dim() < 3 or surely(x.shape[-3] == 1) or surely(x.shape[-3] == q.shape[-3]):
        return x
    *batch, groups, keys, width = x.shape
    repeated = x.unsqueeze(-3).expand(*batch, groups, q.shape[-3] // groups, keys, width)
    return repeated.reshape(*batch, q.shape[-3], keys, width)


def shape(call: Attention) -> tuple[int, ...]:
    q, k, v, bias, keep = call[:5]
    checks.floating("q", q, 2)
    sizes = tuple(q.shape)
    if _is_zeros(call):
        return (*sizes[:-1], v.shape[-1])
    checks.alike(q, k=k, v=v)
    for name, x in (("k", k), ("v", v)):
        size = tuple(x.shape)
        if not 2 <= len(size) <= len(sizes):
            raise BadArgument(f"{name} needs a rank from 2 to q's, not {len(size)}")
        checks.broadcasts(f"{name}'s batch", size[:-3], sizes[:-3])
        if len(size) > 2 and not _may_divide(size[-3], sizes[-3]):
            raise BadArgument(f"{name}'s {size[-3]} heads do not divide q's {sizes[-3]}")
    keys, width = k.shape[-2], k.shape[-1]
    if surely(width != sizes[-1]):
        raise BadArgument(f"k has width {width}, but q has {sizes[-1]}")
    if surely(v.shape[-2] != keys):
        raise BadArgument(f"there are {keys} keys, but {v.shape[-2]} values")
    checks.boolean("keep", keep)
    for name, x in {"bias": bias, "keep": keep, **call.extras._asdict()}.items():
        if x is not None:
            if name in ("bias", "sink") or x.dtype != torch.bool:
                checks.floating(name, x)
            checks.broadcasts(name, x.shape, (*sizes[:-1], 1 if name == "sink" else keys))
    if call.sdpa:
        _check_standard(call)
    return (*sizes[:-1], v.shape[-1])


def _check_standard(call: Attention) -> None:
    for name in _NOT_IN_SDPA:
        value = getattr(call, name)
        if isinstance(value, Tensor) or value != Attention._field_defaults[name]:
            raise BadArgument(f"with sdpa=True there is no {name}")
    if (call.bias is not None) + (call.keep is not None) + call.causal > 1:
        raise BadArgument("with sdpa=True there is only one of bias, keep and causal")
    if call.bias is not None and call.bias.dtype not in (call.q.dtype, torch.float32):
        raise BadArgument(f"with sdpa=True, bias is float32 or like q, not {call.bias.dtype}")


def _may_divide(groups: Any, heads: Any) -> bool:
    if type(groups) is not int:
        return True  # a remainder by a symbol would guard on its sign
    return not surely(heads % groups != 0 if groups else heads != 0)


def lifted(x: Tensor, rank: int) -> Tensor:
    missing = rank - x.dim()
    return x[(None,) * missing] if missing else x


def _high_rank(call: Attention) -> Tensor:
    """Fold the leading axes into one, or loop over the first if folding would copy an argument."""
    q, batch = call.q, call.q.shape[:-3]
    given = {n: lifted(x, q.dim()) for n, x in call._asdict().items() if isinstance(x, Tensor)}

    def attention(part: Callable[..., Tensor], *args: int) -> Tensor:
        parts: dict[str, Any] = {name: part(x, *args) for name, x in given.items()}
        return torch.ops.rewrite.attention.default(*call._replace(**parts))

    if all(x.shape[:-3] in (batch, (1,) * len(batch)) for x in given.values()):
        return attention(Tensor.flatten, 0, -4).unflatten(0, batch)
    parts = [attention(lambda x, i: x[i % x.shape[0]], i) for i in range(batch[0])]
    return laid_out(torch.stack(parts), call.token_major)


def _autocast(device: str, call: Attention) -> Tensor:
    q, k, v = lowered(device, *call[:3])
    # Autocast lowers every argument of PyTorch's function, but only the products of a chain.
    bias = lowered(device, call.bias)[0] if call.sdpa else call.bias
    call = call._replace(half_scores=call.half_scores or q.dtype != call.q.dtype)
    return torch.ops.rewrite.attention(q, k, v, bias, *call[4:])


OPERATOR: Operator[Attention] = Operator(
    name="attention",
    call=Attention,
    reference=reference,
    shape=shape,
    axes=lambda call: axes.attention(call.q.dim(), bool(call.causal or call.causal_bias)),
    sample=lambda t, b, n: Attention(
        t(b, 4, n, 4), t(b, 2, n, 4), t(1, 2, n, 3), t(n, n), None, -math.inf, 0.3, True, True
    ),
    order=order,
    autocast=_autocast,
    split=lambda call: _high_rank if call.q.dim() > 4 else None,
    kernels=("native", "triton"),
    hints=("half_scores", "split_ties", "clamped_floor", "live"),
)
