"""Take a value from one function, and its gradient from another that runs in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite import values
from rewrite.compat import dispatch


def recomputed(fast: Callable[..., Any], reference: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`fast(*args)`, with the gradients of `reference(*args)`."""
    if dispatch.forward_ad_level() >= 0:
        return reference(*args)
    if not (torch.is_grad_enabled() and dispatch.any_requires_grad(*args)):
        return fast(*args)
    return _Recompute.apply(lambda: fast(*args), reference, *map(kept, args))


def kept(arg: Any) -> Any:
    """A copy for the backward pass. The unfused calls may not have kept this tensor, and then the
    program is free to overwrite it. A weight matrix is kept by any product with it."""
    if not isinstance(arg, Tensor) or (isinstance(arg, torch.nn.Parameter) and arg.dim() > 1):
        return arg
    repeats = [type(stride) is int and stride == 0 for stride in arg.stride()]
    if arg.requires_grad or not any(repeats):
        return arg.clone()
    return arg[tuple(slice(1 if is_one else None) for is_one in repeats)].clone().expand_as(arg)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], reference: Any, *args: Any) -> Any:
        ctx.reference = reference
        ctx.set_materialize_grads(False)  # an unused result gives no gradient, not zeros
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        # Autograd forbids writing to a view made inside a Function, and kernels reshape freely.
        return values.mapped(run(), lambda y: y.detach() if dispatch.is_view(y) else y)

    @staticmethod
    @dispatch.never_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        args = [other if saved is None else saved for saved, other in pairs]
        return None, None, *gradients(ctx.reference, args, grads)


def gradients(
    function: Callable[..., Any], args: Sequence[Any], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For a `backward`: each argument's gradient, from those of the results of `function`."""
    again = torch.is_grad_enabled()
    wanted = [at for at, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
    with torch.enable_grad(), dispatch.without_autocast():
        # A node for each argument keeps apart the gradients of a tensor passed twice.
        given = [arg.view_as(arg) if at in wanted else arg for at, arg in enumerate(args)]
        pairs = zip(values.tensors_in(function(*given)), grads, strict=True)
    live = [(y, grad) for y, grad in pairs if y.requires_grad and grad is not None]
    if not live:
        return [None] * len(args)
    results, seeds = zip(*live, strict=True)
    inputs = [given[at] for at in wanted]
    with dispatch.without_autocast():
        found = torch.autograd.grad(results, inputs, seeds, create_graph=again, allow_unused=True)
    return list(map(dict(zip(wanted, found, strict=True)).get, range(len(args))))
