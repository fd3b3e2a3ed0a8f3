"""Register an operator with its kernel, fake kernel, gradient and autocast behaviour."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewrite import values
from rewrite.compat import dispatch
from rewrite.compat.dispatch import DispatchKeySet
from rewrite.compat.operators import OpOverload
from rewrite.replacements.operators.record import Operator, empty
from rewrite.replacements.runtime import selector

LIBRARY = torch.library.Library("rewrite", "FRAGMENT")


@dataclass(frozen=True)
class _Operator:
    """A registered operator, as its autograd kernel needs it."""

    overload: OpOverload
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    recorded: Callable[..., Any] | None

    def below_autograd(self, keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
        # A second trip through the dispatcher would double the cost of a call.
        if keys.raw_repr() in dispatch.ORDINARY:
            return self.kernel(*args)
        return dispatch.redispatch_below_autograd(self.overload, keys, *args)

    def autograd(self, keys: DispatchKeySet, *args: Any) -> Any:
        if dispatch.forward_ad_level() >= 0:
            return self.reference(*args)
        if not (torch.is_grad_enabled() and dispatch.any_requires_grad(*args)):
            return self.below_autograd(keys, args)
        if dispatch.is_transformed():
            return self.reference(*args)  # torch.func cannot enter a Function from a kernel
        if self.recorded:
            return self.recorded(*args)
        return _Recompute.apply(self, keys, *args)


class _Recompute(torch.autograd.Function):
    """Run the fast kernel forwards, and differentiate the reference on the way back."""

    @staticmethod
    def forward(ctx: Any, operator: _Operator, keys: DispatchKeySet, *args: Any) -> Any:
        ctx.reference = operator.reference
        ctx.set_materialize_grads(False)  # an unused result gives no gradient, not zeros
        ctx.places = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(args[i] for i in ctx.places))
        result = operator.below_autograd(keys, args)
        # Autograd forbids writing to a view made inside a Function, and kernels reshape freely.
        if isinstance(result, tuple):
            return tuple(map(_not_a_view, result))
        return _not_a_view(result)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        again = torch.is_grad_enabled()
        args = list(ctx.others)
        wanted = [i for i in ctx.places if ctx.needs_input_grad[i + 2]]
        with torch.enable_grad(), dispatch.without_autocast():
            for i, saved in zip(ctx.places, ctx.saved_tensors, strict=True):
                # A node for each argument keeps apart the gradients of a tensor passed twice.
                linked = again and saved.requires_grad
                args[i] = saved.view_as(saved) if linked else saved.detach()
                if i in wanted and not linked:
                    args[i].requires_grad_()
            pairs = zip(values.tensors_in(ctx.reference(*args)), grads, strict=True)
            live = [(y, grad) for y, grad in pairs if y.requires_grad and grad is not None]
            if not live:
                return (None,) * (len(args) + 2)
            found = torch.autograd.grad(
                [y for y, _ in live],
                [args[i] for i in wanted],
                [grad for _, grad in live],
                create_graph=again,
                allow_unused=True,
            )
        by_place = dict(zip(wanted, found, strict=True))
        return None, None, *(by_place.get(i) for i in range(len(args)))


def _not_a_view(tensor: Tensor) -> Tensor:
    return tensor.detach() if dispatch.is_view(tensor) else tensor


def register(record: Operator[Any], recorded: Callable[[Any], Any] | None = None) -> None:
    """Make ``torch.ops.rewrite.<name>``. `recorded` computes the calls that record gradients."""
    name = LIBRARY.define(record.schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload, kernel = getattr(torch.ops.rewrite, name).default, selector.kernel_of(record)

    def spread(function: Callable[[Any], Any]) -> Callable[..., Any]:
        return lambda *args: function(record.call(*args))

    operator = _Operator(overload, kernel, spread(record.reference), recorded and spread(recorded))

    def fake(*args: Any) -> Any:
        call = record.call(*args)
        shape = record.shape(call)
        order = record.order(call, len(shape))
        results = tuple(empty(call[0], shape, order) for _ in range(record.results))
        return results if record.results > 1 else results[0]

    def under_autocast(device: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with dispatch.without_autocast():
                if record.autocast:
                    return record.autocast(device, record.call(*args))
                return overload(*args)

        return call

    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, operator.autograd, "Autograd", with_keyset=True)
    for device, key in dispatch.AUTOCAST_KEYS.items():
        LIBRARY.impl(name, under_autocast(device), key)
    torch.library.register_fake(overload, fake, lib=LIBRARY)
