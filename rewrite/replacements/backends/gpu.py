"""The fused operators on the Triton kernels. This module imports triton."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import torch
import triton
from torch import Tensor

from rewrite.kernels.gpu import attention, experts, layout, linear, norm, planner, quantized, rotary
from rewrite.kernels.gpu.chip import INTERPRETED, chip_of, require_supported
from rewrite.kernels.gpu.planner import Planner
from rewrite.kernels.launch import Launcher, twins
from rewrite.kernels.unsupported import Unsupported
from rewrite.replacements.backends import heads
from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.operators.attention import Attention, lifted
from rewrite.replacements.operators.experts import GATE, Experts
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.linear import shape as linear_shape
from rewrite.replacements.operators.norms import Norm
from rewrite.replacements.operators.quantized_linear import QuantizedLinear
from rewrite.replacements.operators.record import Plan, Trial
from rewrite.replacements.operators.rotary import Rotary

Args = tuple[Any, ...]


@dataclass(frozen=True)
class _Binding:
    """How a call of an operator becomes a call of a launcher."""

    launcher: Launcher
    module: ModuleType
    """It has the launcher's `configs`, `shape_class` and `typical`."""
    given: Args
    """The operator's tensors, as a plan takes them, less the hint `live`."""
    operands: Callable[..., dict[str, Any]]
    """From a `Planner` and such tensors, the launcher's, under the names that the call has."""
    options: dict[str, Any]
    shape: tuple[int, ...]
    kind: Args = ()
    """What else sets a call's class apart."""
    more: dict[str, Any] = field(default_factory=dict)
    """Options for the launcher alone."""

    def outline(self) -> dict[str, Any]:
        """The launcher's operands, as meta tensors."""
        require_supported(*self.given)
        device, given = self.given[0].device, twins(self.given)
        return self.operands(Planner(chip_of(device), device, given), *given)


def supports(call: Any) -> tuple[Any, ...]:
    binding = _bind(call)
    operands = binding.outline().values()
    return binding.module.configs(chip_of(call[0].device), *operands, **binding.options)


def prepare(call: Any, config: Any) -> Plan:
    binding = _bind(call)
    launch = partial(binding.launcher, **binding.options, **binding.more, config=config)
    operator = next(record for record in OPERATORS.values() if record.call is type(call))
    operands, shape, names = binding.operands, binding.shape, operator.tensors(call._fields)

    def launcher(steps: Planner, *given: Tensor | None) -> Any:
        named, hints = dict(zip(names, given, strict=True)), {}
        if (live := named.pop("live", None)) is not None:
            hints["live"] = layout.dense(steps, live.expand(*shape[:-1], 1)).view(torch.uint8)
        result = launch(steps, *operands(steps, *named.values()).values(), **hints)
        if isinstance(result, tuple):
            return tuple(part.view(shape) for part in result)
        return result.view(shape)

    return planner.plan(launcher, *operator.tensors(call))


def trial(call: Any) -> Trial[Any]:
    binding, device = _bind(call), call[0].device
    if INTERPRETED and device.type == "cuda":
        raise Unsupported("TRITON_INTERPRET is set")
    module, options = binding.module, binding.options

    def sample() -> Any:
        operands = binding.operands(_Direct, *binding.given)
        typical = zip(operands, module.typical(*operands.values(), **options), strict=True)
        return call._replace(**{name: arg for name, arg in typical if name in call._fields})

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    kind = *module.shape_class(*binding.outline().values(), **options), *binding.kind
    return Trial(kind, f"{name}, triton {triton.__version__}", sample)


class _Direct:
    """Takes a `Planner`'s place where the tensors are real."""

    @staticmethod
    def derived(compute: Callable[[Tensor], Tensor], operand: Tensor) -> Tensor:
        return compute(operand)


def _bind(call: Any) -> _Binding:
    match call:
        case Attention():
            return _attention(call)
        case Rotary():
            return _rotary(call)
        case Experts():
            names = " ".join(OPERATORS["experts"].tensors(call._fields))
            options = {name: getattr(call, name) for name in (*GATE, "bits")}
            shape = *call.x.shape[:-1], call.down.shape[1]
            return _on_matrices(experts.experts, experts, call, names, options, shape)
        case Linear():
            names, shape = "x weight bias factor residual", linear_shape(call)
            options = dict(activation=call.activation, gated=call.gated, slope=call.slope)
            return _on_matrices(linear.linear, linear, call, names, options, shape)
        case QuantizedLinear():
            names = "x weight scales zeros bias factor residual x_scales x_zeros"
            options = dict(activation=call.activation, gated=call.gated, slope=call.slope)
            options |= dict(bits=call.code_bits, group=call.group_size)
            options["rounding"] = None if call.quantize == "none" else call.quantizer
            shape = *call.x.shape[:-1], len(call.weight) // (1 + call.gated)
            return _on_matrices(quantized.quantized_linear, quantized, call, names, options, shape)
    n = Norm.of(call)
    options = dict(centred=n.centred, eps=n.eps, offset=n.offset)
    return _on_matrices(norm.norm, norm, call, "x residual weight bias", options, tuple(n.x.shape))


def _attention(call: Attention) -> _Binding:
    def operands(
        steps: Planner, q: Tensor, k: Tensor, v: Tensor, bias: Any, keep: Any, *extras: Any
    ) -> Any:
        common = heads.rank_four(q, k, v, bias, keep, steps.derived)
        return common._asdict() | heads.extras_of_rank_four(*extras)._asdict()

    options, shape = call.options._asdict(), (*call.q.shape[:-1], call.v.shape[-1])
    # The rival that a kernel is timed against depends on these.
    kind = call.sdpa, call.half_scores, call.safe, options["fill"] == -math.inf
    more = dict(token_major=call.token_major, standard=call.sdpa)
    given = *call[:5], *call.extras
    return _Binding(attention.attention, attention, given, operands, options, shape, kind, more)


def _on_matrices(
    launcher: Launcher,
    module: ModuleType,
    call: Any,
    names: str,
    options: dict[str, Any],
    shape: tuple[int, ...],
) -> _Binding:
    """The launcher takes the tensors `names`, with x and all that has its rows as matrices."""
    own = [name for name in names.split() if name in call._fields]
    widths = dict(factor=shape[-1], residual=shape[-1], x_scales=1, x_zeros=1)

    def operands(steps: Planner, *tensors: Any) -> dict[str, Any]:
        named: dict[str, Any] = dict.fromkeys(names.split()) | dict(zip(own, tensors, strict=True))
        for name, width in widths.items():
            if named.get(name) is not None:
                named[name] = layout.as_matrix(steps, named[name].expand(*shape[:-1], width))
        rows = named.keys() & {"x", "chosen", "shares"}
        return named | {name: layout.as_matrix(steps, named[name]) for name in sorted(rows)}

    given = tuple(getattr(call, name) for name in own)
    return _Binding(launcher, module, given, operands, options, shape)


def _rotary(call: Rotary) -> _Binding:
    shape = tuple(call.x.shape)

    def operands(steps: Planner, *tensors: Tensor) -> dict[str, Any]:
        whole = (lifted(tensor.expand(shape), max(len(shape), 4)) for tensor in tensors)
        return dict(zip(("x", "cos", "sin"), whole, strict=True))

    options = dict(interleaved=call.interleaved)
    return _Binding(rotary.rotary, rotary, call[:3], operands, options, shape)
