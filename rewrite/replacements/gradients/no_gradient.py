"""``rewrite::no_gradient``: the mark on the outputs of a module that has no gradients.

``no_gradient(x)`` is `x` itself: the same values, strides and storage. With grad mode on, a
floating-point result also requires grad, whether or not `x` does, and any backward pass that
reaches it raises. Without that, a loss that mixes the frozen module with trainable layers would
run backwards happily and leave the frozen weights' gradients at None. To train on top of a frozen
module, call it under ``torch.no_grad()`` or detach its result.

Two private operators keep this true through tracing. Functionalisation cannot follow a custom
view, so there the mark becomes ``_no_gradient_copy``. And the error is raised by an operator,
``_refuse_gradient``, so that a compiler may trace a backward pass that nobody will run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rewrite.compat import dispatch
from rewrite.compat.dispatch import DispatchKeySet
from rewrite.compat.operators import OpOverload

LIBRARY = torch.library.Library("rewrite", "FRAGMENT")

MESSAGE = (
    "this module has no gradients: it was rewritten with freeze=True, or `optimize` warned that "
    "torch.export drops a part of its backward pass. To train it, use rewrite.accelerate without "
    "freeze; to train only what follows it, call it under torch.no_grad()"
)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], x: Tensor, anchor: Tensor) -> Tensor:
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, torch.ops.rewrite._refuse_gradient(grad), None


def _autograd(overload: OpOverload) -> Callable[[DispatchKeySet, Tensor], Tensor]:
    def kernel(keys: DispatchKeySet, x: Tensor) -> Tensor:
        run = partial(dispatch.redispatch_below_autograd, overload, keys, x)
        if dispatch.forward_ad_level() >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError(MESSAGE)
        if not (torch.is_grad_enabled() and (x.is_floating_point() or x.is_complex())):
            return run()
        if dispatch.is_transformed():
            if x.requires_grad:
                raise RuntimeError(MESSAGE)
            return run()
        return _NoGradient.apply(run, x, _ANCHOR)

    return kernel


def _batched(info: Any, axes: tuple[int | None], x: Tensor) -> tuple[Tensor, int | None]:
    return torch.ops.rewrite.no_gradient.default(x), axes[0]


def _refuse(grad: Tensor) -> Tensor:
    raise RuntimeError(MESSAGE)


# A leaf that requires grad, so that autograd records the mark even when nothing else does.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)

_TAGS = (torch.Tag.pt2_compliant_tag,)
LIBRARY.define("no_gradient(Tensor(a) x) -> Tensor(a)", tags=_TAGS)
LIBRARY.define("_no_gradient_copy(Tensor x) -> Tensor", tags=_TAGS)
LIBRARY.define("_refuse_gradient(Tensor grad) -> Tensor", tags=_TAGS)

for _name, _kernel in (("no_gradient", Tensor.detach), ("_no_gradient_copy", Tensor.clone)):
    _overload = getattr(torch.ops.rewrite, _name).default
    LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(_name, _autograd(_overload), "Autograd", with_keyset=True)
    torch.library.register_fake(_overload, _kernel, lib=LIBRARY)
LIBRARY.impl("no_gradient", torch.ops.rewrite._no_gradient_copy.default, "Functionalize")
torch.library.register_vmap("rewrite::no_gradient", _batched, lib=LIBRARY)
LIBRARY.impl("_refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("rewrite::_refuse_gradient", torch.empty_like, lib=LIBRARY)
