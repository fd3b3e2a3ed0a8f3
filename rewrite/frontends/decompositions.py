"""`nn.TransformerEncoder` and its layers, as steps that give eager mode's values.

In inference PyTorch runs such a layer as one operator, in which no rule could find anything, and
drops padded tokens. Under a tracer it takes other paths, which give other values.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rewrite.compat import process
from rewrite.compat.dispatch import has_subclass_code
from rewrite.frontends import packed_layers
from rewrite.ops import schemas

aten = torch.ops.aten

_PADDING = 1  # the type of a mask with one row for each sequence
_LAYER = aten._transformer_encoder_layer_fwd.default  # noqa: SLF001
_ATTENTION = aten._native_multi_head_attention.default  # noqa: SLF001
_unnoted_grad_mode = functools.partial(torch.is_grad_enabled)
_ENCODE, _ATTEND = nn.TransformerEncoder.forward, nn.MultiheadAttention.forward


def _attended(
    x: Tensor, heads: int, weights: tuple[Tensor, ...], mask: Tensor | None, kind: int | None
) -> tuple[Tensor, Tensor]:
    qkv = F.linear(x, *weights[:2]).unflatten(-1, (3, heads, -1))
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    scores = q @ k.mT / math.sqrt(weights[0].shape[1] // heads)
    if mask is not None:  # any number but zero hides a key
        mask = mask[:, None, None] if kind == _PADDING and mask.dim() == 2 else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    shares = scores.softmax(-1)
    return F.linear((shares @ v).transpose(1, 2).flatten(2), *weights[2:]), shares


def _encoder_layer(*args: Any, **kwargs: Any) -> Any:
    given = schemas.by_name(_LAYER, args, kwargs)
    x = given["src"]
    if x.is_nested:
        return NotImplemented

    def layer(name: str, number: str = "") -> tuple[Tensor, Tensor]:
        return given[f"{name}_weight{number}"], given[f"{name}_bias{number}"]

    def attend(x: Tensor) -> Tensor:
        weights = *layer("qkv"), *layer("proj")
        return _attended(x, given["num_heads"], weights, given["mask"], given["mask_type"])[0]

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
    given = schemas.by_name(_ATTENTION, args, kwargs)
    x = given["query"]
    if x.is_nested or not x is given["key"] is given["value"]:
        return NotImplemented
    weights = tuple(given[name] for name in ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias"))
    y, shares = _attended(x, given["num_head"], weights, given["mask"], given["mask_type"])
    if not given["need_weights"]:
        return y, None
    return y, shares.mean(1) if given["average_attn_weights"] else shares


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _LAYER: _encoder_layer,
    _ATTENTION: _self_attention,
}

# Dynamo needs a fake kernel for dynamic sizes.
if not _LAYER.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
    torch.library.register_fake(_LAYER, lambda src, *_, **__: src.new_empty(src.shape))


def _encoder(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Where eager mode drops the padded tokens, it gives zeros for them before the last norm."""
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _drops_padding(self, src):
        return _ENCODE(self, src, mask, padding, is_causal)
    hidden = padding.bool()
    dropped = torch.arange(src.shape[1], device=src.device) >= (~hidden).sum(1, keepdim=True)
    if not getattr(self, "mask_check", True):
        padding = dropped
    else:  # nothing is dropped unless all the padding is at the ends of the sequences
        dropped = dropped & (dropped == hidden).all()
        if padding.is_floating_point():
            padding = padding.masked_fill(dropped, -math.inf)
    if padding.dtype == torch.bool:
        padding = torch.zeros_like(padding, dtype=src.dtype).masked_fill(padding, -math.inf)
    x = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        x = layer(x, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=padding)
    x = x.masked_fill(dropped[..., None], 0)
    return x if self.norm is None else self.norm(x)


def _drops_padding(encoder: Any, src: Tensor) -> bool:
    first = encoder.layers[0]
    is_wanted = getattr(encoder, "use_nested_tensor", False)
    if not (is_wanted and torch.backends.mha.get_fastpath_enabled()):
        return False
    if first.training or src.dim() != 3 or src.is_nested or torch.is_autocast_enabled():
        return False
    parts = first.self_attn.out_proj, first.norm1, first.norm2, first.linear1, first.linear2
    tensors = [src, first.self_attn.in_proj_weight, first.self_attn.in_proj_bias]
    tensors += [tensor for part in parts for tensor in (part.weight, part.bias)]
    if nn.modules.transformer.torch.overrides.has_torch_function(tuple(tensors)):  # see below
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _attention(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """On fake tensors, the operator gives an empty tensor in place of None."""
    y, shares = _ATTEND(self, query, key, value, key_padding_mask, need_weights, *args, **kwargs)
    return y, shares if need_weights else None


SUBSTITUTES = {
    old.__code__: new
    for old, new in (
        (_ENCODE, _encoder),
        (_ATTEND, _attention),
        (packed_layers.FORWARD, packed_layers.forward),
    )
    if old.__code__.co_filename.startswith(tuple(torch.__path__))  # and not a user's patch
}
"""What to trace in place of some code of PyTorch's."""


def _is_grad_enabled() -> bool:
    """A layer's two paths differ only under a mask, so only then does the trace note the answer."""
    asker = {} if torch.compiler.is_dynamo_compiling() else sys._getframe(1).f_locals
    if any(name.endswith("mask") and value is not None for name, value in asker.items()):
        return torch.is_grad_enabled()
    return _unnoted_grad_mode()


@contextlib.contextmanager
def exported_as_in_eager() -> Iterator[None]:
    """Have the layers choose their paths as in eager mode. Other threads get the same values."""

    def in_steps(op: Any, *args: Any) -> Any:
        result = DECOMPOSITIONS[op](*args)
        return op(*args) if result is NotImplemented else result

    # These two files get a `torch` of their own. Export's modes would count as a tensor subclass.
    own = {op.overloadpacket.__name__: functools.partial(in_steps, op) for op in DECOMPOSITIONS}
    overrides = SimpleNamespace(has_torch_function=has_subclass_code)
    questions = {"overrides": overrides, "is_grad_enabled": _is_grad_enabled}
    their_torch = SimpleNamespace(**vars(torch) | own | questions)
    files = nn.modules.activation, nn.modules.transformer
    changes: list[tuple[Any, str, Any]] = [(file, "torch", their_torch) for file in files]
    changes += [(nn.modules.activation, "_is_make_fx_tracing", lambda: False)]
    if nn.TransformerEncoder.forward is _ENCODE and _ENCODE.__code__ in SUBSTITUTES:
        changes += [(nn.TransformerEncoder, "forward", _encoder)]
    with process.exclusively(), contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(process.replaced(*change))
        yield
