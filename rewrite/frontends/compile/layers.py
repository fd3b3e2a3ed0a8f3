"""The steps inside the two operators that `nn.TransformerEncoder` and its attention call.

In inference PyTorch runs such a layer as one operator, in which no rule could find anything.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.ops import schemas

aten = torch.ops.aten

_PADDING = 1  # the type of a mask with one row for each sequence


def _attended(
    x: Tensor, heads: int, weights: tuple[Tensor, ...], mask: Tensor | None, kind: int | None
) -> Tensor:
    qkv = F.linear(x, *weights[:2]).unflatten(-1, (3, heads, -1))
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    scores = q @ k.mT / math.sqrt(weights[0].shape[1] // heads)
    if mask is not None:  # any number but zero hides a key
        mask = mask[:, None, None] if kind == _PADDING and mask.dim() == 2 else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    return F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), *weights[2:])


def _encoder_layer(*args: Any, **kwargs: Any) -> Any:
    op = aten._transformer_encoder_layer_fwd.default  # noqa: SLF001
    given = schemas.by_name(op, args, kwargs)
    x = given["src"]
    if x.is_nested:
        return NotImplemented

    def layer(name: str, number: str = "") -> tuple[Tensor, Tensor]:
        return given[f"{name}_weight{number}"], given[f"{name}_bias{number}"]

    def attend(x: Tensor) -> Tensor:
        weights = *layer("qkv"), *layer("proj")
        return _attended(x, given["num_heads"], weights, given["mask"], given["mask_type"])

    def feed_forward(x: Tensor) -> Tensor:
        activate: Callable[[Tensor], Tensor] = F.gelu if given["use_gelu"] else F.relu
        return F.linear(activate(F.linear(x, *layer("ffn", "_1"))), *layer("ffn", "_2"))

    for block, number in ((attend, "_1"), (feed_forward, "_2")):
        norm = x.shape[-1:], *layer("norm", number), given["eps"]
        if given["norm_first"]:
            x = block(F.layer_norm(x, *norm)) + x
        else:
            x = F.layer_norm(block(x) + x, *norm)
    return x.contiguous()


def _self_attention(*args: Any, **kwargs: Any) -> Any:
    given = schemas.by_name(aten._native_multi_head_attention.default, args, kwargs)  # noqa: SLF001
    x = given["query"]
    if x.is_nested or given["need_weights"] or not x is given["key"] is given["value"]:
        return NotImplemented
    weights = tuple(given[name] for name in ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias"))
    return _attended(x, given["num_head"], weights, given["mask"], given["mask_type"]), None


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,  # noqa: SLF001
    aten._native_multi_head_attention.default: _self_attention,  # noqa: SLF001
}
