"""``rewrite::rms_norm`` and ``rewrite::layer_norm``, each also with an addition before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.replacements.operators import checks
from rewrite.replacements.operators.record import Operator, promoted


class RmsNorm(NamedTuple):
    """`x` over its root mean square along the last axis, times `weight + offset`."""

    x: Tensor
    weight: Tensor | None = None
    eps: float = 1e-6
    offset: float = 0.0
    promote: bool = False
    live: Tensor | None = None


class AddRmsNorm(NamedTuple):
    """`RmsNorm` of `x + residual`, and that sum."""

    x: Tensor
    residual: Tensor
    weight: Tensor | None = None
    eps: float = 1e-6
    offset: float = 0.0
    promote: bool = False
    live: Tensor | None = None


class LayerNorm(NamedTuple):
    """`x` standardised along the last axis, times `weight`, plus `bias`."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    promote: bool = False
    live: Tensor | None = None


class AddLayerNorm(NamedTuple):
    """`LayerNorm` of `x + residual`, and that sum."""

    x: Tensor
    residual: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    promote: bool = False
    live: Tensor | None = None


AnyNorm = RmsNorm | AddRmsNorm | LayerNorm | AddLayerNorm


class Norm(NamedTuple):
    """A call of any of the four. Without a weight nothing scales the result, nor does `offset`."""

    centred: bool
    x: Tensor
    eps: float
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    offset: float = 0.0
    promote: bool = False
    live: Tensor | None = None

    @staticmethod
    def of(call: AnyNorm) -> Norm:
        return Norm(isinstance(call, LayerNorm | AddLayerNorm), **call._asdict())

    def taking(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run` ends with x, residual, weight, bias and live. This ends with the call's tensors."""
        has_residual, has_bias = self.residual is not None, self.centred

        def spread(*args: Any) -> Any:
            args = args if has_bias else (*args[:-1], None, args[-1])
            return run(*args) if has_residual else run(*args[:-3], None, *args[-3:])

        return spread


def in_one_dtype(x: Tensor, *terms: Tensor | None) -> list[Any]:
    """PyTorch's kernels need that. If a weight or a bias has another, all get at least fp32."""
    if all(term is None or term.dtype == x.dtype for term in terms):
        return [x, *terms]
    wide = torch.promote_types(x.dtype, torch.float32)
    return [None if tensor is None else tensor.to(wide) for tensor in (x, *terms)]


def reference(call: AnyNorm) -> Any:
    norm = Norm.of(call)
    x = norm.x if norm.residual is None else (norm.x + norm.residual).contiguous()
    if norm.centred:
        wide, weight, bias = in_one_dtype(x, norm.weight, norm.bias)
        y = torch.layer_norm(wide, (x.shape[-1],), weight, bias, norm.eps)
    else:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
        if norm.weight is not None:
            y = y * (norm.weight.to(wide.dtype) + norm.offset)
    y = (y if wide is x else y.to(x.dtype)).contiguous()
    return y if norm.residual is None else (y, x)


def shape(call: AnyNorm) -> torch.Size:
    norm, x = Norm.of(call), call.x
    checks.floating("x", x, 1)
    checks.elementwise(x, x.shape, residual=norm.residual)
    checks.per_feature(x.shape[-1], weight=norm.weight, bias=norm.bias)
    return x.shape


def for_autocast(device: str, x: Tensor) -> Tensor:
    """Autocast runs a centred norm in fp32 on accelerators, and leaves it alone on a CPU."""
    is_widened = device != "cpu" and x.device.type == device
    return x.to(torch.promote_types(x.dtype, torch.float32)) if is_widened else x


def _autocast(name: str, device: str, call: AnyNorm) -> Any:
    norm, x = Norm.of(call), call.x
    if norm.residual is not None:  # one addend often comes from a product that has been lowered
        x = promoted(x, norm.residual)
    wide = promoted(x, norm.weight, norm.bias) if norm.promote else x
    wide = for_autocast(device, wide) if norm.centred else wide
    plain = getattr(torch.ops.rewrite, name.removeprefix("add_"))
    if norm.residual is None:
        return plain(wide, *call[1:])
    if wide.dtype == x.dtype:
        return getattr(torch.ops.rewrite, name)(x, norm.residual.to(x.dtype), *call[2:])
    total = (x + norm.residual).contiguous()
    return plain(total.to(wide.dtype), *call[2:]), total


def _operator(name: str, call: type, sample: Callable[..., Any]) -> Operator[Any]:
    plain = name.removeprefix("add_")
    return Operator(
        name=name,
        call=call,
        reference=reference,
        shape=shape,
        axes=lambda call: (
            f"{'...D, ' * (1 + (name != plain))}{'D, ' * (1 + ('layer' in name))}...D -> ...D"
        ),
        results=1 if name == plain else 2,
        autocast=partial(_autocast, name),
        sample=sample,
        kernels=("native", "triton"),
        hints=("live",),
        left_to_inductor=True,
    )


RMS = _operator("rms_norm", RmsNorm, lambda t, b, n: RmsNorm(t(b, n), t(n), 1e-3, 1.0))
ADD_RMS = _operator("add_rms_norm", AddRmsNorm, lambda t, b, n: AddRmsNorm(t(b, n), t(b, n), t(n)))
LAYER = _operator("layer_norm", LayerNorm, lambda t, b, n: LayerNorm(t(b, n), t(n), t(n)))
ADD_LAYER = _operator(
    "add_layer_norm", AddLayerNorm, lambda t, b, n: AddLayerNorm(t(b, n), t(b, n), t(n), t(n), 1e-3)
)
