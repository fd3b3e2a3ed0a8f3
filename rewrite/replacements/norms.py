"""``rewrite::rms_norm`` and ``rewrite::layer_norm``, each also with an addition before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rewrite.replacements import checks, dispatch, registry


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0
) -> Tensor:
    """The reference. Without a weight nothing scales the result, and `offset` is unused."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * (weight.to(wide.dtype) + offset)
    return y.to(x.dtype).contiguous()


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    total = (x + residual).contiguous()
    return rms_norm(total, weight, eps, offset), total


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """The reference. PyTorch's own kernel is already fused, so it is the library path too."""
    dtype = x.dtype
    if (weight is not None and weight.dtype != dtype) or (bias is not None and bias.dtype != dtype):
        wide = torch.promote_types(dtype, torch.float32)
        weight, bias = (None if term is None else term.to(wide) for term in (weight, bias))
        return layer_norm(x.to(wide), weight, bias, eps).to(dtype)
    return torch.layer_norm(x, (x.shape[-1],), weight, bias, eps).contiguous()


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    total = (x + residual).contiguous()
    return layer_norm(total, weight, bias, eps), total


def _rms_library(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, *, eps: float, offset: float
) -> tuple[Tensor, Tensor | None]:
    total = None if residual is None else (x + residual).contiguous()
    x = x.contiguous() if total is None else total
    if not x.is_cpu and not offset and (weight is None or weight.dtype == x.dtype):
        return torch.rms_norm(x, x.shape[-1:], weight, eps), total  # fused on CUDA, not on a CPU
    half = x.dtype.itemsize == 2
    wide = x.float() if half else x
    # One reduction and two products: the squares are never stored.
    length = torch.linalg.vector_norm(wide, 2, -1, True)
    scale = torch.addcmul(length.new_full((), eps), length, length, value=1 / x.shape[-1]).rsqrt_()
    y = wide.mul_(scale) if half else wide * scale
    if weight is not None:
        y.mul_(weight.to(y.dtype) + offset if offset else weight)
    return y.to(x.dtype) if half else y, total


def _layer_library(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, *, eps: float
) -> tuple[Tensor, Tensor | None]:
    if residual is None:
        return layer_norm(x, weight, bias, eps), None
    return add_layer_norm(x, residual, weight, bias, eps)


def _check(
    name: str, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None = None
) -> None:
    checks.floating(name, "x", x, 1)
    if residual is not None:
        checks.alike(name, "residual", residual, x)
        checks.broadcasts(name, "residual", residual.shape, x.shape)
    for label, term in (("weight", weight), ("bias", bias)):
        if term is not None:
            checks.floating(name, label, term)
            checks.beside(name, label, term, x)
            checks.sized(name, label, term.shape, (x.shape[-1],))


def _by_rows(
    name: str,
    library: Callable[..., Any],
    x: Tensor,
    residual: Tensor | None,
    *terms: Tensor | None,
    **options: float,
) -> Any:
    """Run a norm over the rows of `x`; the result is a pair if there is a residual."""
    shape = x.shape
    if not x.numel():
        return x.new_empty(shape) if residual is None else (x.new_empty(shape), x.new_empty(shape))
    if registry.library_only(x):
        y, total = dispatch.run(name, library, x, residual, *terms, **options)
        return y if total is None else (y, total)
    if residual is not None:
        residual = residual if residual.shape == shape else residual.expand(shape)
        residual = residual.reshape(-1, shape[-1])
    y, total = dispatch.run(name, library, x.reshape(-1, shape[-1]), residual, *terms, **options)
    return y.view_as(x) if total is None else (y.view_as(x), total.view_as(x))


def _rms_kernel(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0
) -> Tensor:
    _check("rms_norm", x, None, weight)
    return _by_rows("rms_norm", _rms_library, x, None, weight, eps=eps, offset=offset)


def _add_rms_kernel(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    _check("add_rms_norm", x, residual, weight)
    return _by_rows("rms_norm", _rms_library, x, residual, weight, eps=eps, offset=offset)


def _layer_kernel(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    _check("layer_norm", x, None, weight, bias)
    return _by_rows("layer_norm", _layer_library, x, None, weight, bias, eps=eps)


def _add_layer_kernel(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    _check("add_layer_norm", x, residual, weight, bias)
    return _by_rows("layer_norm", _layer_library, x, residual, weight, bias, eps=eps)


def _rms_fake(x: Tensor, weight: Tensor | None = None, *scalars: float) -> Tensor:
    _check("rms_norm", x, None, weight)
    return x.new_empty(x.shape)


def _add_rms_fake(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, *scalars: float
) -> tuple[Tensor, Tensor]:
    _check("add_rms_norm", x, residual, weight)
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _layer_fake(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    _check("layer_norm", x, None, weight, bias)
    return x.new_empty(x.shape)


def _add_layer_fake(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    _check("add_layer_norm", x, residual, weight, bias)
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _layer_autocast(device: str, x: Tensor, *rest: Any) -> Tensor:
    # Autocast runs layer_norm in fp32 on accelerators, and leaves it alone on a CPU.
    if device != "cpu" and x.device.type == device:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.ops.rewrite.layer_norm(x, *rest)


def _add_layer_autocast(
    device: str, x: Tensor, residual: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    if x.dtype == residual.dtype and (device == "cpu" or x.dtype.itemsize > 2):
        return torch.ops.rewrite.add_layer_norm(x, residual, *rest)
    total = (x + residual).contiguous()
    return _layer_autocast(device, total, *rest), total


def _add_rms_autocast(
    device: str, x: Tensor, residual: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    # One addend often comes from a product that autocast has lowered.
    dtype = torch.result_type(x, residual)
    return torch.ops.rewrite.add_rms_norm(x.to(dtype), residual.to(dtype), *rest)


registry.define(
    "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-6, float offset=0.0) -> Tensor",
    kernel=_rms_kernel,
    reference=rms_norm,
    fake=_rms_fake,
)
registry.define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-6, "
    "float offset=0.0) -> (Tensor, Tensor)",
    kernel=_add_rms_kernel,
    reference=add_rms_norm,
    fake=_add_rms_fake,
    autocast=_add_rms_autocast,
)
registry.define(
    "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor",
    kernel=_layer_kernel,
    reference=layer_norm,
    fake=_layer_fake,
    autocast=_layer_autocast,
)
registry.define(
    "add_layer_norm(Tensor x, Tensor residual, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-5) -> (Tensor, Tensor)",
    kernel=_add_layer_kernel,
    reference=add_layer_norm,
    fake=_add_layer_fake,
    autocast=_add_layer_autocast,
)
