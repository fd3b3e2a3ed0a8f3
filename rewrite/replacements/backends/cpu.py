"""The fused operators on the native kernels. This module imports llvmlite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import llvmlite
import torch
from torch import Tensor

from rewrite.kernels import codes
from rewrite.kernels.cpu import experts, few_rows, group_norm, linear, norms, panels, rotary
from rewrite.kernels.cpu.attention import tiled
from rewrite.kernels.cpu.attention.scores import Steps
from rewrite.kernels.cpu.conv import direct, transposed, winograd
from rewrite.kernels.cpu.jit import targets, threads
from rewrite.kernels.cpu.jit.functions import Activation
from rewrite.kernels.cpu.jit.operands import require_supported
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.product import Options
from rewrite.kernels.cpu.quantized import linear as quantized
from rewrite.kernels.cpu.quantized import weights
from rewrite.kernels.cpu.window import Geometry
from rewrite.kernels.launch import Launcher, Layout
from rewrite.kernels.samples import Noise
from rewrite.kernels.unsupported import Unwritten
from rewrite.replacements.backends.aten.quantized_linear import multiplies_integers
from rewrite.replacements.backends.native_plan import NativePlan
from rewrite.replacements.operators import attention as attention_operator
from rewrite.replacements.operators import conv as conv_operator
from rewrite.replacements.operators import operator_of, scores
from rewrite.replacements.operators.attention import Attention
from rewrite.replacements.operators.conv import Conv
from rewrite.replacements.operators.experts import LAYERS, Experts
from rewrite.replacements.operators.group_norm import GroupNorm
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.norms import Norm
from rewrite.replacements.operators.quantized_linear import QuantizedLinear
from rewrite.replacements.operators.record import Plan, Trial
from rewrite.replacements.operators.rotary import Rotary
from rewrite.weights.packing import Packing

# A call with fewer multiply-adds or rows is bound by its launch or by memory, where ours wins.
_WORTH_TIMING, _MIN_ROWS = 1 << 25, 64
_WORTH_TIMING_DEPTHWISE, _WORTH_TIMING_UNPACKED = 1 << 20, 1 << 18
# Timings on a shared machine are noisy, so the library must win clearly and more than once.
_MARGIN, _ROUNDS = 1.15, 3
_SAMPLE_ROWS, _SAMPLE_FEATURES = 512, 4096

# Instructions with which PyTorch's own kernels may be faster than ours.
_DOTS = {
    torch.bfloat16: ("amx-bf16", "avx512bf16", "bf16"),
    torch.float16: ("amx-fp16", "avx512fp16", "fullfp16"),
    torch.int8: ("amx-int8",),
}

_Launching = tuple[Launcher, dict[str, Packing]]
"""A launcher of a call's tensors, and which of those it takes as packed copies."""


def supports(call: Any) -> tuple[Target]:
    require_supported(*(arg for arg in call if isinstance(arg, Tensor)))
    threads.runtime()
    return (targets.host(),)


def prepare(call: Any, target: Target) -> Plan:
    if isinstance(call, Linear) or (isinstance(call, Conv) and not call.transposed):
        target = target.fitted(len(call.weight))
    launcher, packings = _launcher(call, target)
    tensors = dict(operator_of(call).tensors(list(call._asdict().items())))
    plan = NativePlan(launcher, target, tensors, packings)
    if not isinstance(call, QuantizedLinear):  # whose kernel depends on the weight's codes
        plan.schedule(call[1].dtype if packings else None)  # it may refuse, or fail to build
    return plan


def _launcher(call: Any, target: Target) -> _Launching:
    match call:
        case Linear():
            options: Any = dict(gated=call.gated, target=target)
            unpack = partial(panels.unpack_weight, shape=call.weight.shape, **options)
            packing = _packing(call, partial(panels.pack_weight, **options), unpack)
            spec = Options(_activation(call), call.gated)
            return partial(linear.launch, spec=spec), {"weight": packing} if call.frozen else {}
        case QuantizedLinear():
            return _quantized(call, target)
        case Experts():
            return _experts(call, target)
        case Conv():
            return _conv(call, target)
        case Attention():
            order = attention_operator.order(call, call.q.dim())
            return partial(tiled.launch, steps=_steps(call), order=order), {}
        case GroupNorm():
            options = dict(groups=call.groups, eps=call.eps, channels_last=call.channels_last)
            return partial(group_norm.launch, activation=_activation(call), **options), {}
        case Rotary():
            return partial(rotary.launch, interleaved=call.interleaved), {}
    norm = Norm.of(call)
    return partial(norms.launch, centred=norm.centred, eps=norm.eps, offset=norm.offset), {}


def _activation(call: Any) -> Activation:
    return Activation(call.activation, call.slope)


def _packing(
    call: Any, pack: partial[Tensor], unpack: Any = None, required: bool = False, of: str = "weight"
) -> Packing:
    """Its copy is kept only if the call is frozen, and serves only this `pack` and this layout."""
    use = (
        f"{pack.func.__module__}.{pack.func.__name__}{pack.keywords} {Layout.of(getattr(call, of))}"
    )
    return Packing(use if call.frozen else None, pack, unpack, required)


def _quantized(call: QuantizedLinear, target: Target, narrows: bool = True) -> _Launching:
    is_split = call.scales.shape[1] > 1
    is_odd = call.weight.dtype in codes.FLOAT8 or (is_split and call.group_size % 4)
    if call.quantize != "none" and is_odd:
        raise Unwritten("a quantised input needs integer weights, in groups of a multiple of 4")
    sizes: Any = dict(bits=call.code_bits, depth=call.x.shape[-1], gated=call.gated)
    pack = partial(weights.pack, **sizes, target=target, narrows=narrows)
    unpack = partial(weights.unpack, like=call.weight.new_empty(len(call.weight), 0), **sizes)
    packings = {"weight": _packing(call, pack, unpack, call.code_bits < 8)}
    if packs_tables := call.frozen and is_split:
        pack = partial(panels.pack, gated=call.gated, target=target)
        unpack = partial(panels.unpack, features=len(call.weight), gated=call.gated)
        tables = ["scales"] if call.zeros is None else ["scales", "zeros"]
        packings |= {name: _packing(call, pack, unpack, True, name) for name in tables}
    options: Any = dict(bits=call.code_bits, group=call.group_size, rounding=call.quantizer)
    spec = Options(_activation(call), call.gated)
    return partial(quantized.launch, spec=spec, packs_tables=packs_tables, **options), packings


def _experts(call: Experts, target: Target) -> _Launching:
    """Each grouped product is launched as that layer of the first expert is."""
    layers, packings = {}, {}
    for name, first in zip(LAYERS, call.first_expert(), strict=True):
        if isinstance(first, QuantizedLinear):  # all experts must be packed alike
            launcher, own = _quantized(first, target, narrows=False)
        else:
            launcher, own = _launcher(first, target)
        own = {part: packing for part, packing in own.items() if packing.use or packing.is_required}
        layers[name] = partial(launcher, packed=first.weight.dtype if own else None)
        for part, packing in own.items():
            stack = name if part == "weight" else f"{name}_{part}"
            packings[stack] = _stacked(packing, getattr(call, stack))
    gate = experts.Gate(_activation(call), call.gated, call.interleaved, call.limit, call.offset)
    return partial(experts.launch, layers=layers, gate=gate), packings


def _stacked(packing: Packing, stack: Tensor) -> Packing:
    use = packing.use and f"{packing.use} in {Layout.of(stack)}"
    unpack = packing.unpack and partial(experts.for_each, packing.unpack)
    return Packing(use, partial(experts.for_each, packing.pack), unpack, is_required=True)


def _conv(call: Conv, target: Target) -> _Launching:
    geometry = Geometry(*map(call.per_axis, Geometry._fields))
    options: Any = dict(shape=conv_operator.shape(call), geometry=geometry, groups=call.groups)
    options |= dict(activation=_activation(call), eps=call.eps)
    if call.transposed:
        pack = partial(transposed.pack, stride=geometry.stride, target=target)
        return partial(transposed.launch, **options), {"weight": _packing(call, pack, None, True)}
    if by_patches := winograd.suits(call.weight, geometry, call.groups):
        pack = partial(winograd.pack, target=target)
    else:
        pack = partial(direct.pack, groups=call.groups, target=target)
    packings = {"weight": _packing(call, pack)} if call.frozen else {}
    return partial(direct.launch, by_patches=by_patches, **options), packings


def _steps(call: Attention) -> Steps:
    options = call.options
    if options.cap == 0 or any(x != x for x in (options.low, options.high, options.floor)):
        raise Unwritten("the cap is zero, or a bound is NaN")
    named = {name: value for name, value in options._asdict().items() if value is not None}
    if not call.sdpa and scores.rounds_masks(call.q.dtype, call.bias, options):
        named["swallows"] = scores.SWALLOWS
    return Steps(**named, keep_adds=call.sdpa)


def trial(call: Any) -> Trial[Any] | None:
    """A trial for the calls on which MKL, oneDNN or a matrix unit may be faster."""
    target, dtype = targets.host(), call[0].dtype
    dtype = torch.int8 if isinstance(call, QuantizedLinear) else dtype
    has_dot = any(map(target.has, _DOTS.get(dtype, ())))
    has_blas = dtype == torch.float32 and not isinstance(call, Attention)
    classify = _CLASSIFIERS.get(type(call))
    if not (classify and (has_dot or has_blas) and (found := classify(call))):
        return None
    kind, shapes = found
    scalars = [arg is not None if name in shapes else arg for name, arg in call._asdict().items()]
    kind = *kind, str(scalars), torch.get_num_threads(), torch.backends.mkldnn.enabled
    environment = f"{target.processor} {target.features}, llvmlite {llvmlite.__version__}"
    return Trial(kind, environment, partial(_sample, call, shapes), _MARGIN, _ROUNDS)


# What the calls of a class share beyond their scalars, and the shapes of a sample's tensors.
_Class = tuple[tuple[object, ...], dict[str, Sequence[int]]] | None


def _linear_class(call: Linear | QuantizedLinear) -> _Class:
    features, depth = call.weight.shape
    rows = call.x.numel() // depth
    is_long = rows >= _MIN_ROWS and rows * features * depth >= _WORTH_TIMING
    if isinstance(call, QuantizedLinear):
        is_timed = is_long and multiplies_integers(call)
    else:  # ours may have to transpose a weight that is not packed, which few rows do not pay for
        is_by_rows = call.weight.stride(1) == 1
        has_few = call.frozen or (is_by_rows and rows <= few_rows.max_rows(call.x.dtype, "by rows"))
        is_timed = is_long or (not has_few and call.weight.numel() >= _WORTH_TIMING_UNPACKED)
    if not is_timed:
        return None
    rows, some = min(rows, _SAMPLE_ROWS), min(features, _SAMPLE_FEATURES)
    result = rows, some // (1 + call.gated)
    shapes = dict(x=(rows, depth), weight=(some, depth), bias=(some,), scales=(some, 1))
    shapes |= dict(factor=result, residual=result, x_scales=(1,), x_zeros=(1,))
    return (features, depth, "long" if is_long else rows.bit_length() // 3), {**shapes}


def _conv_class(call: Conv) -> _Class:
    _, *result = conv_operator.shape(call)
    pixels = math.prod(result[1:])
    least = _WORTH_TIMING if call.groups == 1 else _WORTH_TIMING_DEPTHWISE
    if len(call.x) * pixels * call.weight.numel() < least:
        return None
    batch = min(len(call.x), -(-_SAMPLE_ROWS // pixels))
    shapes = dict(x=(batch, *call.x.shape[1:]), weight=tuple(call.weight.shape))
    kind = shapes["weight"], (batch * pixels).bit_length() // 2
    terms = dict.fromkeys(("bias", *conv_operator.NORM), result[:1])
    return kind, {**shapes, **terms, "residual": (batch, *result)}


def _attention_class(call: Attention) -> _Class:
    (queries, width), (keys, v_width) = call.q.shape[-2:], call.v.shape[-2:]
    if queries < _MIN_ROWS or call.q.numel() * keys < _WORTH_TIMING:
        return None
    heads, length = 4 * torch.get_num_threads(), min(keys, _SAMPLE_ROWS)
    shapes = {name: (1, heads, length, getattr(call, name).shape[-1]) for name in "qkv"}
    masks = dict.fromkeys(("bias", "keep", "score_factor", "weight_factor"), (length, length))
    return (width, v_width, length.bit_length()), {**shapes, **masks, "sink": (length, 1)}


_CLASSIFIERS: Any = {Linear: _linear_class, Conv: _conv_class, Attention: _attention_class}
_CLASSIFIERS[QuantizedLinear] = _linear_class


def _sample(call: Any, shapes: dict[str, Sequence[int]]) -> Any:
    noise = Noise(call[0].device)

    def like(name: str, tensor: Tensor) -> Tensor:
        shape = shapes[name]
        if tensor.dtype == torch.bool:
            return tensor.new_ones(shape).tril()
        if name in ("scales", "x_scales", "x_zeros"):
            return tensor.new_full(shape, 0 if name == "x_zeros" else 1 / 128)
        if not tensor.is_floating_point():
            return noise.fill(torch.empty(shape), 30).clamp(-128, 127).to(tensor.dtype)
        # Sums of about 1, so that no activation or softmax saturates.
        terms: float = math.prod(shape[1:]) if name == "weight" else 1
        if name == "q":
            terms = max(1.0, call.scale**2 * shape[-1])
        sample = noise.fill(tensor.new_empty(shape), terms**-0.5)
        sample = sample.exp() if name == "norm_var" else sample
        is_image = isinstance(call, Conv) and name in ("x", "residual")
        return conv_operator.channels_last(sample) if is_image else sample

    tensors = {name: getattr(call, name, None) for name in shapes}
    return call._replace(**{name: like(name, t) for name, t in tensors.items() if t is not None})
