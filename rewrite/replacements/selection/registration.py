"""Register an operator with its kernel, fake kernel, gradient and autocast behaviour."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rewrite.compat import dispatch
from rewrite.compat.dispatch import DispatchKeySet
from rewrite.compat.operators import OpOverload
from rewrite.ops import axes
from rewrite.replacements.operators.record import Operator, empty
from rewrite.replacements.selection import selector
from rewrite.replacements.selection.recompute import recomputed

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
        return recomputed(lambda *given: self.below_autograd(keys, given), self.reference, args)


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

    axes.MAPS[f"rewrite.{name}"] = lambda args: record.axes(record.call(**args))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, operator.autograd, "Autograd", with_keyset=True)
    for device, key in dispatch.AUTOCAST_KEYS.items():
        LIBRARY.impl(name, under_autocast(device), key)
    torch.library.register_fake(overload, fake, lib=LIBRARY)
