"""Attention that records gradients, with a fused backward pass from the saved logsumexp.

PyTorch's CPU flash kernels do the work. As `backends/aten/flash.py` explains, they are exact only
for finite data, and for rows that are not hidden throughout. The chain does all other rows.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rewrite.compat import kernels
from rewrite.compat.dispatch import with_autograd, without_autocast
from rewrite.kernels.options import Options
from rewrite.replacements.backends import heads
from rewrite.replacements.backends.aten import flash
from rewrite.replacements.backends.aten.blocked import blocked, part
from rewrite.replacements.backends.heads import Heads
from rewrite.replacements.operators import attention, scores
from rewrite.replacements.operators.attention import Attention
from rewrite.replacements.operators.checks import surely

_OPTIONS = "float fill, float scale, bool safe, bool causal, float causal_bias"
_HEADS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? keep"
_DENSE = torch.contiguous_format
_MOST = 500.0  # a larger logsumexp, of either sign, has too few digits left to give weights
_NAMES = [option.split()[1] for option in _OPTIONS.split(", ")]


def recorded(call: Attention) -> Tensor:
    shape = attention.shape(call)
    if in_parts := attention.OPERATOR.split(call):
        return in_parts(call)
    if not _suits(call):
        return attention.reference(call)
    if call.sdpa and call.keep is not None:  # PyTorch's function adds such a mask
        added = torch.where(call.keep, call.q.new_zeros(()), -math.inf)
        call = call._replace(bias=added, keep=None)
    options = [getattr(call.options, name) for name in _NAMES]
    out, _ = _forward(*heads.rank_four(*call[:5]), *options)
    # A copy, since the way back needs the result, and the program is free to overwrite it.
    order = attention.order(call, len(shape))
    return out.reshape(shape).permute(*order).clone(memory_format=_DENSE).permute(*order)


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
    return Options(
        **dict(zip(_NAMES, values, strict=True)), cap=None, low=None, high=None, floor=None
    )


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
        is_sure = ((found > masks.least) & (found.abs() < _MOST) & (found != 0)).all(
            1, keepdim=True
        )
        totals.copy_(found.where(is_sure.all(0, keepdim=True), math.inf))
    if len(rows := _doubtful(totals)):
        few, positions = _only(given, rows, options)
        is_empty = not all(x.numel() for x in given[:3])
        out[:, :, rows] = (_chain if is_empty else blocked)(few, positions, options)
    return out.contiguous(), totals


@torch.library.custom_op(
    "rewrite::_attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor out, Tensor totals, {_HEADS}, {_OPTIONS}) -> Tensor[]",
)
def _backward(grad: Tensor, out: Tensor, totals: Tensor, *args: Any) -> list[Tensor]:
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
        few, positions = _only(given, rows, options)
        with with_autograd():
            more = _through_the_chain(few, positions, options, grad[:, :, rows])
        grads[0][:, :, rows] = more[0]
        grads[1:] = (x.add_(extra) for x, extra in zip(grads[1:], more[1:], strict=True))
    return grads


def _results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=wide)


def _doubtful(totals: Tensor) -> Tensor:
    return totals.isinf().flatten(0, 1).any(0).nonzero()[:, 0]


def _only(given: Heads, rows: Tensor, options: Options) -> tuple[Heads, Tensor | None]:
    """These queries alone, with their positions if those matter."""
    q, k, v, bias, keep = given
    few = Heads(q[:, :, rows], k, v, part(bias, 2, rows), part(keep, 2, rows))
    return few, rows if options.causal or options.causal_bias else None


def _chain(given: Heads, positions: Tensor | None, options: Options) -> Tensor:
    return attention.chain(*given, positions, options)


def _through_the_chain(
    given: Heads, positions: Tensor | None, options: Options, grad: Tensor, again: bool = False
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [
            x.view_as(x) if again and x.requires_grad else x.detach().requires_grad_()
            for x in given[:3]
        ]
        y = _chain(Heads._make((*leaves, *given[3:])), positions, options)
        return torch.autograd.grad(y, leaves, grad, create_graph=again)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    with without_autocast():
        if torch.is_grad_enabled():  # the kernel has no gradient of its own
            given, options = Heads(*saved[2:]), _options(*ctx.options)
            found = _through_the_chain(
                given, scores.positions(given.q, options), options, grad, True
            )
        else:
            found = _backward(grad, *saved, *ctx.options)
    return *found, *[None] * (2 + len(_NAMES))


_forward.register_fake(_results)
_backward.register_fake(lambda *args: [x.new_empty(x.shape) for x in args[3:6]])
_forward.register_autograd(_gradients, setup_context=_remember)
