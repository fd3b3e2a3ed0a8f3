"""Register an operator with its kernel, fake kernel, gradient and autocast behaviour."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewrite.compat import dispatch
from rewrite.compat.dispatch import DispatchKeySet
from rewrite.ops import axes
from rewrite.replacements.operators.record import Operator, empty
from rewrite.replacements.selection import selector
from rewrite.replacements.selection.recompute import recomputed

LIBRARY = torch.library.Library("rewrite", "FRAGMENT")


def register(record: Operator[Any], recorded: Callable[[Any], Any] | None = None) -> None:
    """Make ``torch.ops.rewrite.<name>``. `recorded` computes the calls that record gradients."""
    name = LIBRARY.define(record.schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload, kernel = getattr(torch.ops.rewrite, name).default, selector.kernel_of(record)

    def reference(*args: Any) -> Any:
        return record.reference(record.call(*args))

    def below_autograd(keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
        # A second trip through the dispatcher would double the cost of a call.
        if keys.raw_repr() in dispatch.ORDINARY:
            return kernel(*args)
        return dispatch.redispatch_below_autograd(overload, keys, *args)

    def autograd(keys: DispatchKeySet, *args: Any) -> Any:
        if dispatch.forward_ad_level() >= 0:
            return reference(*args)
        if not (torch.is_grad_enabled() and dispatch.any_requires_grad(*args)):
            return below_autograd(keys, args)
        if dispatch.is_transformed():
            return reference(*args)  # torch.func cannot enter a Function from a kernel
        if recorded:
            record.check(call := record.call(*args))
            return recorded(call)
        return recomputed(lambda *given: below_autograd(keys, given), reference, args)

    def fake(*args: Any) -> Any:
        call = record.call(*args)
        shape = record.check(call)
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
    LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    for device, key in dispatch.AUTOCAST_KEYS.items():
        LIBRARY.impl(name, under_autocast(device), key)
    torch.library.register_fake(overload, fake, lib=LIBRARY)
