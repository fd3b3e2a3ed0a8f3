"""Attention that records gradients, with a fused backward pass from the saved logsumexp.

PyTorch's CPU flash kernels do the work. As `backends/aten/flash.py` explains, they are exact only
for finite data, and for rows that are not hidden throughout. The chain does all other rows.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from rewrite.compat import kernels
from rewrite.compat.dispatch import (
    count_dispatch_modes,
    forward_ad_level,
    is_transformed,
    never_compiled,
    with_autograd,
    without_autocast,
)
from rewrite.kernels.options import Options
from rewrite.replacements.backends import heads
from rewrite.replacements.backends.aten import flash
from rewrite.replacements.backends.aten.blocked import blocked, only
from rewrite.replacements.operators import attention
from rewrite.replacements.operators.attention import Attention
from rewrite.replacements.operators.checks import surely
from rewrite.replacements.operators.scores import Heads
from rewrite.replacements.selection.recompute import gradients, kept

_OPTIONS = "float fill, float scale, bool safe, bool causal, float causal_bias"
_HEADS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? keep"
_THREE = "Tensor, Tensor, Tensor"  # not a list, which PyTorch could not run on batched gradients
_DENSE = torch.contiguous_format
_MAX_LOGSUMEXP = 500.0  # a larger one, of either sign, has too few digits left to give weights
_NAMES = [option.split()[1] for option in _OPTIONS.split(", ")]
_MASK_COPIES: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


def recorded(call: Attention) -> Tensor:
    if in_parts := attention.OPERATOR.split(call):
        return in_parts(call)
    # PyTorch's function keeps its operands too, unless their heads were repeated for it.
    if not (call.sdpa and surely(math.prod(call.k.shape[:-2]) == math.prod(call.q.shape[:-2]))):
        call = call._replace(q=kept(call.q), k=kept(call.k), v=kept(call.v))
    if not _suits(call):
        return attention.reference(call)
    if call.sdpa and call.keep is not None:  # PyTorch's function adds such a mask
        added = torch.where(call.keep, call.q.new_zeros(()), -math.inf)
        call = call._replace(bias=added, keep=None)
    elif call.bias is not None and not call.sdpa:  # an addition keeps nothing
        call = call._replace(bias=_kept_mask(call.bias))
    options = [getattr(call.options, name) for name in _NAMES]
    out, _ = _forward(*heads.rank_four(Heads(*call[:5]))[:5], *options)
    # A copy, since the backward pass needs the result, and the program is free to overwrite it.
    shape, order = (*call.q.shape[:-1], call.v.shape[-1]), attention.order(call, call.q.dim())
    return out.reshape(shape).permute(*order).clone(memory_format=_DENSE).permute(*order)


def _kept_mask(mask: Tensor) -> Tensor:
    """One copy serves all the layers that are given the same mask."""
    if type(mask) is not Tensor or count_dispatch_modes():
        return kept(mask)
    copy = _MASK_COPIES.get(key := (mask.shape, mask.dtype))
    if copy is None or not torch.equal(copy, mask):
        copy = _MASK_COPIES[key] = kept(mask)
    return copy


def _suits(call: Attention) -> bool:
    """With `sdpa` the reference is fused too, but does not see that a mask is causal."""
    is_empty = any(surely(x.numel() == 0) for x in call[:3])
    is_plain = call.sdpa and call.bias is None and call.keep is None
    others = call.cap, call.low, call.high, call.floor, *call.extras
    if is_empty or is_plain or not call.q.is_cpu or any(other is not None for other in others):
        return False
    is_learnt = call.bias is not None and call.bias.requires_grad
    return not is_learnt and surely(call.q.shape[-1] == call.v.shape[-1]) and call.scale > 1e-30


def _options(*values: Any) -> Options:
    named = dict(zip(_NAMES, values, strict=True))
    return Options(**named, cap=None, low=None, high=None, floor=None)


@torch.library.custom_op(
    "rewrite::_attention_forward",
    mutates_args=(),
    schema=f"({_HEADS}, {_OPTIONS}) -> (Tensor, Tensor)",
)
def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    """The result, and each row's logsumexp. That is infinite where the chain has done the row."""
    given, options = Heads(*args[:5]), _options(*args[5:])
    out, totals = _results(given.q)
    totals.fill_(math.inf)
    if masks := flash.as_one_mask(given, options):
        q, k, v = map(flash.row_major, given[:3])
        named = dict(attn_mask=masks.added, scale=options.scale)
        out, found = kernels.flash_attention()(q, k, v, 0.0, masks.causal, **named)
        is_sure = (found > masks.least) & (found.abs() < _MAX_LOGSUMEXP) & (found != 0)
        totals.copy_(found.where(is_sure.all((0, 1), keepdim=True), math.inf))
    if len(rows := _doubtful(totals)):
        chain = blocked if all(x.numel() for x in given[:3]) else attention.chain
        out[:, :, rows] = chain(only(given, rows), options)
    return out.contiguous(), totals


@torch.library.custom_op(
    "rewrite::_attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor out, Tensor totals, {_HEADS}, {_OPTIONS}) -> ({_THREE})",
)
def _backward(grad: Tensor, out: Tensor, totals: Tensor, *args: Any) -> tuple[Tensor, ...]:
    given, options = Heads(*args[:5]), _options(*args[5:])
    rows = _doubtful(totals)
    if len(rows) < totals.shape[2] and (masks := flash.as_one_mask(given, options)):
        # With an infinite logsumexp and these zeros, a row has no part in any sum.
        sure, result = (x.index_fill(2, rows, 0) if len(rows) else x for x in (grad, out))
        tensors = map(flash.row_major, (sure, *given[:3], result))
        named = dict(attn_mask=masks.added, scale=options.scale)
        found = kernels.flash_attention_backward()(*tensors, totals, 0.0, masks.causal, **named)
        grads = [x.contiguous() for x in found]
    else:
        grads = [x.new_zeros(x.shape) for x in given[:3]]
    if len(rows):
        few = only(given, rows)
        with with_autograd(), torch.no_grad():
            leaves = [x.detach().requires_grad_() for x in few[:3]]
            more = _through_the_chain((*leaves, *few[3:]), options, grad[:, :, rows])
        grads[0][:, :, rows] = more[0]
        grads[1:] = (x.add_(extra) for x, extra in zip(grads[1:], more[1:3], strict=True))
    return tuple(grads)


def _results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=wide)


def _doubtful(totals: Tensor) -> Tensor:
    return totals.isinf().flatten(0, 1).any(0).nonzero()[:, 0]


def _through_the_chain(given: tuple[Any, ...], options: Options, grad: Tensor) -> list[Any]:
    return gradients(lambda *args: attention.chain(Heads(*args), options), given, [grad])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:]


@never_compiled
def _gradients(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    saved, found = ctx.saved_tensors, [None] * 3
    # The kernel has no derivative of its own, and no batching rule.
    needs_chain = torch.is_grad_enabled() or is_transformed() or forward_ad_level() >= 0
    if grad is not None and needs_chain:
        found = _through_the_chain(saved[2:], _options(*ctx.options), grad)
    elif grad is not None:
        with without_autocast():
            found = _backward(grad, *saved, *ctx.options)
    return *found[:3], *[None] * (2 + len(_NAMES))


_forward.register_fake(_results)
_backward.register_fake(lambda *args: tuple(x.new_empty(x.shape) for x in args[3:6]))
_forward.register_autograd(_gradients, setup_context=_remember)
