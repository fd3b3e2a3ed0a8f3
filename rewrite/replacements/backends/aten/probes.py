"""Which of PyTorch's private CPU kernels work here.

They come and go with the release and the platform, so each is tried once, on a small problem with
a known answer. Every caller has a path on public operators for when the answer is no.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.closeness import magnitude, near
from rewrite.compat import dispatch, kernels
from rewrite.replacements.backends.aten.activations import ONEDNN
from rewrite.replacements.operators.activations import ACTIVATIONS


def works(kernel: str, dtype: torch.dtype) -> bool:
    """Whether `kernel`, a key of `_PROBES`, may be used on CPU tensors of `dtype`."""
    if kernel != "flash" and not dispatch.is_onednn_enabled():
        return False
    return _probe(kernel, dtype)


@cache
def _probe(kernel: str, dtype: torch.dtype) -> bool:
    try:
        with torch.no_grad():
            return (kernel == "flash" or kernels.onednn_takes(dtype)) and _PROBES[kernel](dtype)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _sample(dtype: torch.dtype, *shape: int) -> Tensor:
    """Varied numbers that leave the random generator alone."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return steps.square().sin().view(shape).to(dtype)


def _agree(got: Tensor, want: Tensor) -> bool:
    tolerance = 0.05 if got.dtype.itemsize == 2 else 1e-4
    allowed = tolerance * (1 + magnitude(want.double()))
    return got.shape == want.shape and bool(near(got.double(), want.double(), allowed).all())


def _flash(dtype: torch.dtype) -> bool:
    q, k = _sample(dtype, 1, 4, 3, 8), _sample(dtype, 1, 2, 5, 8)
    mask = _sample(torch.promote_types(dtype, torch.float32), 1, 1, 3, 5)
    mask[..., 2, :] = -math.inf
    out, total = kernels.flash_attention()(q, k, k, is_causal=True, attn_mask=mask, scale=0.5)
    keys = k.double().repeat_interleave(2, 1)
    scores = q.double() @ keys.mT * 0.5 + mask + torch.full_like(mask, -math.inf).triu(1)
    hidden = total[..., 2]
    return (
        _agree(out[:, :, :2], (scores.softmax(-1) @ keys)[:, :, :2])
        and _agree(total[..., :2], scores.logsumexp(-1)[..., :2])
        # The caller recognises a row that is hidden throughout by one of these marks.
        and bool(((hidden == 0) | (hidden == -math.inf) | hidden.isnan()).all())
    )


def _onednn_linear(dtype: torch.dtype) -> bool:
    x, weight, bias = _sample(dtype, 3, 8), _sample(dtype, 5, 8), _sample(dtype, 5)
    x[0, 0] = math.nan
    packed = kernels.pack_for_onednn(weight)
    product = F.linear(x.double(), weight.double(), bias.double())
    return all(
        _agree(kernels.onednn_linear()(x, packed, bias, *epilogue), ACTIVATIONS[name](product))
        for name, epilogue in ONEDNN.items()
    )


def _onednn_conv(dtype: torch.dtype) -> bool:
    x, weight, bias = _sample(dtype, 1, 3, 5, 5), _sample(dtype, 4, 3, 2, 2), _sample(dtype, 4)
    x[0, 0, 0, 0] = math.nan
    geometry = ([0, 0], [1, 1], [1, 1], 1)
    packed = kernels.pack_conv(weight, geometry, x.shape)
    product = F.conv2d(x.double(), weight.double(), bias.double())
    conv, other = kernels.onednn_conv(), _sample(dtype, 1, 4, 4, 4)
    added = conv.binary(x, other, packed, bias, *geometry, "add", None, None, [], None)
    return _agree(added, product + other) and all(
        _agree(conv(x, packed, bias, *geometry, *epilogue), ACTIVATIONS[name](product))
        for name, epilogue in ONEDNN.items()
    )


_PROBES: dict[str, Callable[[torch.dtype], bool]] = {
    "flash": _flash,
    "onednn_linear": _onednn_linear,
    "onednn_conv": _onednn_conv,
}
