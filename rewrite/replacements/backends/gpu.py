"""The fused operators on the Triton kernels. This module imports triton."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import triton
from torch import Tensor

from rewrite.kernels import samples
from rewrite.kernels.gpu import attention, experts, layout, linear, norm, planner, quantized, rotary
from rewrite.kernels.gpu.chip import INTERPRETED, chip_of, require_supported
from rewrite.kernels.launch import Launcher, twins
from rewrite.kernels.unsupported import Unsupported
from rewrite.replacements.backends import heads
from rewrite.replacements.operators import operator_of
from rewrite.replacements.operators.attention import Attention, lifted
from rewrite.replacements.operators.experts import GATE, Experts
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.norms import AnyNorm, Norm
from rewrite.replacements.operators.quantized_linear import QuantizedLinear
from rewrite.replacements.operators.record import Plan, Trial
from rewrite.replacements.operators.rotary import Rotary
from rewrite.replacements.operators.scores import Heads

Operands = dict[str, Any]
"""A launcher's tensors in its order, under the names that the call has for them."""

_EPILOGUE = "activation", "gated", "slope"
_BY_ROW = "x", "chosen", "shares", "factor", "residual", "x_scales", "x_zeros"
"""What has a part for each row of x. All launchers but attention's and rotary's take matrices."""


def supports(call: Any) -> tuple[Any, ...]:
    module, _, options = _launcher(call)
    operands = _operands(call, twins)
    return module.configs(chip_of(call[0].device), *operands.values(), **options)


def prepare(call: Any, config: Any) -> Plan:
    (_, launch, options), record, kind = _launcher(call), operator_of(call), type(call)
    names, shape = record.tensors(call._fields), tuple(record.shape(call))

    def launcher(steps: planner.Planner, *tensors: Tensor | None) -> Any:
        given, hints = dict(zip(names, tensors, strict=True)), {}
        if (live := given.get("live")) is not None:
            hints["live"] = layout.dense(steps, live.expand(*shape[:-1], 1)).view(torch.uint8)
        operands = _arranged(kind, shape, given, steps.derived).values()
        result = launch(steps, *operands, **options, **hints, config=config)
        if isinstance(result, tuple):
            return tuple(part.view(shape) for part in result)
        return result.view(shape)

    return planner.plan(launcher, *record.tensors(call))


def trial(call: Any) -> Trial[Any]:
    (module, _, options), device = _launcher(call), call[0].device
    if INTERPRETED and device.type == "cuda":
        raise Unsupported("TRITON_INTERPRET is set")
    on_matrices, outline = not isinstance(call, Attention | Rotary), _operands(call, twins)
    if on_matrices:
        kind = _class_of_matrices(outline, options)
    else:
        kind = module.shape_class(*outline.values(), **options)
    if isinstance(call, Attention):  # the rival that a kernel is timed against depends on these
        kind += call.sdpa, call.half_scores, call.safe, options["fill"] == -math.inf

    def sample() -> Any:
        own = _operands(call)
        if on_matrices:
            return call._replace(**_typical_rows(call, own))
        typical = module.typical(*own.values(), **options)
        return call._replace(**dict(zip(own, typical, strict=True)))

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return Trial(kind, f"{name}, triton {triton.__version__}", sample)


def _launcher(call: Any) -> tuple[ModuleType, Launcher, dict[str, Any]]:
    """The module that has its `configs`, the launcher, and the options that both take."""

    def named(*names: str, **more: Any) -> dict[str, Any]:
        return {name: getattr(call, name) for name in names} | more

    match call:
        case Attention():
            options = named("token_major", standard=call.sdpa, **call.options._asdict())
            return attention, attention.attention, options
        case Rotary():
            return rotary, rotary.rotary, named("interleaved")
        case Experts():
            return experts, experts.experts, named(*GATE, "bits")
        case Linear():
            return linear, linear.linear, named(*_EPILOGUE)
        case QuantizedLinear():
            rounding = None if call.quantize == "none" else call.quantizer
            coding = dict(bits=call.code_bits, group=call.group_size, rounding=rounding)
            return quantized, quantized.quantized_linear, named(*_EPILOGUE, **coding)
    n = Norm.of(call)
    return norm, norm.norm, dict(centred=n.centred, eps=n.eps, offset=n.offset)


def _operands(call: Any, stand_ins: Callable[[Any], Sequence[Any]] = list) -> Operands:
    record = operator_of(call)
    require_supported(*(tensors := record.tensors(call)))
    given = dict(zip(record.tensors(call._fields), stand_ins(tensors), strict=True))
    return _arranged(type(call), record.shape(call), given, operator.call)


def _arranged(kind: type, shape: Sequence[int], given: Operands, derived: Any) -> Operands:
    """From the tensors of a call with a result of this shape. `derived` is as in a `Planner`."""
    given = {name: tensor for name, tensor in given.items() if name != "live"}
    if kind is Attention:
        return dict(zip(given, heads.rank_four(Heads(**given), derived), strict=False))
    if kind is Rotary:
        return {name: lifted(x.expand(shape), max(len(shape), 4)) for name, x in given.items()}
    if issubclass(kind, AnyNorm):
        given = dict.fromkeys(("x", "residual", "weight", "bias")) | given
    widths = dict(factor=shape[-1], residual=shape[-1], x_scales=1, x_zeros=1)
    for name in _BY_ROW:
        if given.get(name) is not None:
            rows = given[name].expand(*shape[:-1], widths.get(name, -1))
            given[name] = derived(lambda x: x.reshape(-1, x.shape[-1]), rows)
    return given


def _class_of_matrices(operands: Operands, options: dict[str, Any]) -> tuple[object, ...]:
    """What calls must have in common to share one choice of kernel. No float changes a time."""
    given = [(name, x) for name, x in operands.items() if x is not None]
    rows = [(name, x.dtype, x.shape[1]) for name, x in given if name in _BY_ROW]
    rest = [(name, x.dtype, x.shape, x.stride(-1) == 1) for name, x in given if name not in _BY_ROW]
    flags = [value for value in options.values() if not isinstance(value, float)]
    return samples.length_class(len(operands["x"])), *rows, *rest, *flags


def _typical_rows(call: Any, operands: Operands) -> Operands:
    """Noise for all that goes by row, in bounded memory. A sample keeps the call's own weights."""
    given = {name: x for name, x in operands.items() if x is not None}
    x, noise = given["x"], samples.Noise(call.x.device)
    sizes = [size for name in given.keys() - _BY_ROW for size in given[name].shape]
    choices = given["chosen"].shape[1] if isinstance(call, Experts) else 1
    rows = samples.typical_rows(len(x), choices * max([x.shape[1], *sizes]))
    noisy = [name for name in given if name in _BY_ROW and name not in ("chosen", "x_zeros")]
    sample: Operands = {name: noise.rows_like(given[name], rows) for name in noisy}
    if isinstance(call, Experts):  # spread evenly over the experts
        spread = torch.arange(rows * choices, device=x.device, dtype=call.chosen.dtype)
        sample["chosen"] = spread.view(rows, choices) % len(call.up)
    if "x_scales" in given:  # so that the sample's codes span their range
        sample["x_scales"] = (sample["x_scales"].abs() + 4) / (call.high - call.low)
        if call.quantize == "codes":
            sample["x"].div_(sample["x_scales"]).round_()
    if "x_zeros" in given:
        sample["x_zeros"] = call.x_zeros.new_full((rows, 1), call.high // 2)
    return sample
