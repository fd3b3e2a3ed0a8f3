"""The fused operators on the Triton kernels. This module imports triton."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from rewrite.kernels.gpu import attention, linear, norm
from rewrite.kernels.gpu.chip import INTERPRETED, chip_of, require_supported
from rewrite.kernels.unsupported import TooLarge, Unsupported
from rewrite.replacements.backends import heads
from rewrite.replacements.operators.attention import Attention
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.linear import shape as linear_shape
from rewrite.replacements.operators.norms import Norm
from rewrite.replacements.operators.record import Plan, Trial
from rewrite.replacements.runtime.tuning_cache import versions

Args = tuple[Any, ...]
Options = dict[str, Any]


@dataclass(frozen=True)
class Kernel:
    """A launcher, and the module that has its `configs`, `shape_class` and `typical`."""

    launch: Callable[..., Any]
    module: ModuleType

    def configs(self, args: Args, options: Options) -> tuple[Any, ...]:
        require_supported(*args)
        return self.module.configs(chip_of(args[0].device), *args, **options)


KERNELS = {
    "attention": Kernel(attention.attention, attention),
    "linear": Kernel(linear.linear, linear),
    "rms_norm": Kernel(norm.rms_norm, norm),
    "layer_norm": Kernel(norm.layer_norm, norm),
}


@dataclass(frozen=True)
class _Launch:
    """A call as its launcher takes it."""

    kernel: Kernel
    args: dict[str, Tensor | None]
    options: Options
    plan: Callable[[Callable[..., Any]], Plan]
    """Wraps the launcher."""


def supports(call: Any) -> tuple[Any, ...]:
    launch = _describe(call)
    return launch.kernel.configs(tuple(launch.args.values()), launch.options)


def prepare(call: Any, config: Any) -> Plan:
    launch = _describe(call)
    return launch.plan(
        partial(_run, partial(launch.kernel.launch, **launch.options, config=config))
    )


def trial(call: Any) -> Trial[Any]:
    launch, device = _describe(call), call[0].device
    if INTERPRETED and device.type == "cuda":
        raise Unsupported("TRITON_INTERPRET is set")
    module, args = launch.kernel.module, launch.args

    def sample() -> Any:
        typical = zip(args, module.typical(*args.values(), **launch.options), strict=True)
        return call._replace(**{name: arg for name, arg in typical if name in call._fields})

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    kind = *module.shape_class(*args.values(), **launch.options), getattr(call, "sdpa", False)
    return Trial(kind, f"{name}, {versions(triton)}", sample)


def _run(launch: Callable[..., Any], *args: Any) -> Any:
    try:
        return launch(*args)
    except OutOfResources as error:
        raise TooLarge(str(error)) from error


def _describe(call: Any) -> _Launch:
    if isinstance(call, Attention):
        return _attention(call)
    return _linear(call) if isinstance(call, Linear) else _norm(Norm.of(call))


def _attention(call: Attention) -> _Launch:
    def operands(q: Tensor, k: Tensor, v: Tensor, bias: Any, keep: Any) -> Args:
        if not is_standard:
            return q, k, v, bias, keep
        # PyTorch's function adds either kind of mask, and does so in fp32.
        if keep is not None:
            bias = torch.where(keep, q.new_zeros((), dtype=torch.float32), -math.inf)
        return q, k, v, None if bias is None else bias.float(), None

    def plan(launch: Callable[..., Tensor]) -> Plan:
        return heads.plan(call, lambda given: launch(*operands(*given)))

    is_standard = call.sdpa
    args = dict(zip(call._fields, operands(*heads.rank_four(*call[:5])), strict=False))
    return _Launch(KERNELS["attention"], args, call.options._asdict(), plan)


def _as_matrix(tensor: Tensor | None, shape: tuple[int, ...]) -> Any:
    return None if tensor is None else tensor.expand(shape).reshape(-1, shape[-1])


def _linear(call: Linear) -> _Launch:
    shape, names = linear_shape(call), ("x", "weight", "bias", "factor", "residual")

    def operands(x: Tensor, weight: Tensor, bias: Tensor | None, *extras: Tensor | None) -> Args:
        return x.reshape(-1, x.shape[-1]), weight, bias, *(_as_matrix(e, shape) for e in extras)

    def plan(launch: Callable[..., Tensor]) -> Plan:
        return lambda *tensors: launch(*operands(*tensors)).view(shape)

    args = dict(zip(names, operands(*(getattr(call, name) for name in names)), strict=True))
    return _Launch(
        KERNELS["linear"], args, dict(activation=call.activation, gated=call.gated), plan
    )


def _norm(call: Norm) -> _Launch:
    shape = tuple(call.x.shape)
    names = ("x", "residual", "weight", "bias")[: 3 + call.centred]

    def operands(x: Tensor, residual: Tensor | None, *terms: Tensor | None) -> Args:
        return (x.reshape(-1, shape[-1]), _as_matrix(residual, shape), *terms)[: len(names)]

    def plan(launch: Callable[..., Any]) -> Plan:
        def run(*tensors: Any) -> tuple[Tensor, Tensor | None]:
            y, total = launch(*operands(*tensors))
            return y.view(shape), None if total is None else total.view(shape)

        return call.plan(run)

    args = dict(zip(names, operands(*(getattr(call, name) for name in names)), strict=True))
    if call.centred:
        return _Launch(KERNELS["layer_norm"], args, dict(eps=call.eps), plan)
    return _Launch(KERNELS["rms_norm"], args, dict(eps=call.eps, offset=call.offset), plan)
