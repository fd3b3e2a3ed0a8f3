"""Three small operators that are plain PyTorch inside, and depend on how they are called.

They need no kernel, gradient or fake of their own, and a compiler sees only what they call.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.compat import dispatch, fakes
from rewrite.replacements.operators.checks import surely

LIBRARY = torch.library.Library("rewrite", "FRAGMENT")

_GELU_IS_X = 16.0  # from here on, in every dtype
_MIN_PEAK = torch.finfo(torch.float16).tiny


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def autocast(x: Tensor, dtype: torch.dtype | None = None, lowered: bool = False) -> Tensor:
    """Under autocast, `x` in `dtype`, in autocast's own dtype, or in the promotion of the two."""
    low = _autocast_dtype(x)
    if low is None or x.dtype == torch.float64:
        return x
    if lowered:
        return x.to(low if dtype is None else torch.promote_types(low, dtype))
    return x if dtype is None else x.to(dtype)


@cache
def gelu_overflows(dtype: torch.dtype) -> bool:
    """Whether oneDNN's GELU fails at the top of the range on this processor, as with AVX-512."""
    with fakes.without_modes():
        x = torch.tensor([torch.inf, torch.finfo(dtype).max] * 32, dtype=dtype, device="cpu")
        return not torch.equal(F.gelu(x), x)


def may_overflow_gelu(x: Tensor) -> bool:
    # While oneDNN is off, as during an export, the probe would try another kernel.
    return x.is_cpu and dispatch.is_onednn_enabled() and gelu_overflows(x.dtype)


def gelu(x: Tensor) -> Tensor:
    return torch.where(x > _GELU_IS_X, x, F.gelu(x)) if may_overflow_gelu(x) else F.gelu(x)


def stand_in(op: Any, kwargs: Mapping[str, Any], result: Tensor) -> Any:
    """The operator for a rule's call of `op`: another, if PyTorch's own may lose range."""
    is_exact_gelu = op is torch.ops.aten.gelu.default and not kwargs
    uses_onednn = result.device.type == "cpu" and result.dtype != torch.float64
    return torch.ops.rewrite.gelu.default if is_exact_gelu and uses_onednn else op


def scale_rows(q: Tensor, k: Tensor, by: Tensor, divide: bool = False) -> tuple[Tensor, Tensor]:
    """Queries and keys whose product is `q @ k.mT * by`, for one factor in each row."""
    apply = torch.div if divide else torch.mul
    is_narrow = torch.float16 in (q.dtype, k.dtype, _autocast_dtype(q))
    if q.dtype == torch.float64 or surely(q.numel() == 0) or surely(k.numel() == 0):
        return apply(q, by).to(q.dtype), k
    if not is_narrow and not _is_seen_to_overflow(scaled := apply(q, by).to(q.dtype)):
        return scaled, k
    wide = torch.float32 if is_narrow else torch.float64
    scaled = apply(q.to(wide), by.to(wide))
    # A power of two moves from each column of the queries to that of the keys, so that both are
    # equally far from the end of the range. That rounds nothing.
    step = ((_peaks(scaled).log2() - _peaks(k).to(wide).log2()) / 2).round().exp2()
    return (scaled / step).to(q.dtype), (k * step).to(k.dtype)


def _is_seen_to_overflow(x: Tensor) -> bool:
    """False too where looking would stall an accelerator, or break a trace or a transform."""
    is_intercepted = dispatch.count_dispatch_modes() or dispatch.is_transformed()
    return type(x) is Tensor and x.is_cpu and not is_intercepted and not x.detach().sum().isfinite()


def _peaks(x: Tensor) -> Tensor:
    """The largest finite magnitude in each column."""
    sizes = x.detach().abs().nan_to_num(0.0, 0.0)
    return sizes.amax(tuple(range(x.dim() - 1))).clamp(min=_MIN_PEAK)


for _schema, _kernel in (
    ("autocast(Tensor(a) x, ScalarType? dtype=None, bool lowered=False) -> Tensor(a)", autocast),
    ("gelu(Tensor x) -> Tensor", gelu),
    (
        "scale_rows(Tensor q, Tensor k, Tensor by, bool divide=False) -> (Tensor, Tensor)",
        scale_rows,
    ),
):
    _name = LIBRARY.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(_name, _kernel, "CompositeImplicitAutograd")
    LIBRARY.impl(_name, _kernel, "FuncTorchBatchedDecomposition")
