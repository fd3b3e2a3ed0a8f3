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
from rewrite.kernels.cpu.jit.operands import require_supported
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.quantized import linear as quantized
from rewrite.kernels.cpu.quantized import weights
from rewrite.kernels.cpu.window import Geometry
from rewrite.kernels.launch import Launcher
from rewrite.kernels.samples import Noise
from rewrite.kernels.unsupported import Unwritten
from rewrite.replacements.backends.aten.quantized_linear import multiplies_integers
from rewrite.replacements.backends.native_plan import NativePlan
from rewrite.replacements.operators import OPERATORS, scores
from rewrite.replacements.operators import attention as attention_operator
from rewrite.replacements.operators import conv as conv_operator
from rewrite.replacements.operators.attention import Attention
from rewrite.replacements.operators.conv import Conv
from rewrite.replacements.operators.experts import GATE, LAYERS, Experts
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


def supports(call: Any) -> tuple[Target]:
    require_supported(*(arg for arg in call if isinstance(arg, Tensor)))
    threads.runtime()
    return (targets.host(),)


def prepare(call: Any, target: Target) -> Plan:
    launcher, packings = _launcher(call, target)
    operator = next(record for record in OPERATORS.values() if record.call is type(call))
    plan = NativePlan(launcher, target, operator.tensors(call), packings)
    if not isinstance(call, QuantizedLinear):  # whose kernel depends on the weight's codes
        plan.schedule(call[1].dtype if packings else None)  # it may refuse, or fail to build
    return plan


def _launcher(call: Any, target: Target) -> tuple[Launcher, dict[int, Packing]]:
    """A launcher of the call's tensors, and which of those it takes as packed copies."""

    def given(launcher: Launcher, names: str, **more: Any) -> Launcher:
        return partial(launcher, **{name: getattr(call, name) for name in names.split()}, **more)

    match call:
        case Linear():
            pack = partial(panels.pack_weight, gated=call.gated, target=target)
            unpack = partial(panels.unpack_weight, shape=call.weight.shape, **pack.keywords)
            packing = Packing(_use(call.weight, target, call.gated), pack, unpack)
            packings = {1: packing} if call.frozen else {}
            return given(linear.launch, "activation slope gated"), packings
        case QuantizedLinear():
            packings = _quantized(call, target)
            options: Any = dict(bits=call.code_bits, group=call.group_size, rounding=call.quantizer)
            options["packs_tables"] = 2 in packings
            return given(quantized.launch, "activation slope gated", **options), packings
        case Experts():
            up, down = map(partial(_layer, call, target), LAYERS, call.first_expert())
            gate = experts.Gate(*(getattr(call, name) for name in GATE))
            return partial(experts.launch, layers=(up[0], down[0]), gate=gate), up[1] | down[1]
        case Conv():
            geometry = Geometry(*map(call.per_axis, Geometry._fields))
            launcher, packings = _conv(call, geometry, target)
            sizes = dict(shape=conv_operator.shape(call), geometry=geometry)
            return given(launcher, "groups activation slope eps", **sizes), packings
        case Attention():
            order = attention_operator.order(call, call.q.dim())
            return partial(tiled.launch, steps=_steps(call), order=order), {}
        case GroupNorm():
            return given(group_norm.launch, "groups eps activation slope channels_last"), {}
        case Rotary():
            return given(rotary.launch, "interleaved"), {}
    n = Norm.of(call)
    return n.taking(partial(norms.launch, centred=n.centred, eps=n.eps, offset=n.offset)), {}


def _layer(
    call: Experts, target: Target, name: str, first: Any
) -> tuple[Launcher, dict[int, Packing]]:
    """One of the two grouped products, from that layer of the first expert."""
    launcher, own = _launcher(first, target)
    if is_coded := isinstance(first, QuantizedLinear):  # all experts must be packed alike
        pack: Any = own[1].pack
        own[1] = own[1]._replace(pack=partial(pack, narrows=False))
    names = OPERATORS["experts"].tensors(call._fields)
    places = [names.index(name + part) for part in ("", "_scales", "_zeros")]
    packings = {places[at - 1]: _stacked(p) for at, p in own.items() if p.use or p.is_required}
    launcher = partial(launcher, packed=first.weight.dtype if packings else None)

    def launch(planner: Any, x: Tensor, weight: Tensor, *rest: Any, chosen: Tensor) -> Tensor:
        rest = (*rest, *[None] * 5) if is_coded else (rest[-1], *[None] * 3)
        return launcher(planner, x, weight, *rest, chosen=chosen)

    return launch, packings


def _stacked(packing: Packing) -> Packing:
    pack, unpack = packing.pack, packing.unpack and partial(experts.for_each, packing.unpack)
    return Packing(packing.use, partial(experts.for_each, pack), unpack, is_required=True)


def _quantized(call: QuantizedLinear, target: Target) -> dict[int, Packing]:
    is_split = call.scales.shape[1] > 1
    is_odd = call.weight.dtype in codes.FLOAT8 or (is_split and call.group_size % 4)
    if call.quantize != "none" and is_odd:
        raise Unwritten("a quantised input needs integer weights, in groups of a multiple of 4")
    sizes: Any = dict(bits=call.code_bits, depth=call.x.shape[-1], gated=call.gated)
    use = _use(call.weight, target, sizes) if call.frozen else None
    pack = partial(weights.pack, **sizes, target=target)
    unpack = partial(weights.unpack, like=call.weight.new_empty(len(call.weight), 0), **sizes)
    packings = {1: Packing(use, pack, unpack, call.code_bits < 8)}
    if call.frozen and is_split:
        pack = partial(panels.pack, gated=call.gated, target=target)
        unpack = partial(panels.unpack, features=len(call.weight), gated=call.gated)
        table = Packing(f"native table {target.width, call.gated}", pack, unpack, True)
        packings |= {2: table} | ({} if call.zeros is None else {3: table})
    return packings


def _conv(call: Conv, geometry: Geometry, target: Target) -> tuple[Launcher, dict[int, Packing]]:
    if call.transposed:
        use = _use(call.weight, target, geometry.stride) if call.frozen else None
        pack = partial(transposed.pack, stride=geometry.stride, target=target)
        return transposed.launch, {1: Packing(use, pack, None, True)}
    if not call.frozen:
        return direct.launch, {}
    if winograd.suits(call.weight, geometry, call.groups):
        packing = Packing(
            _use(call.weight, target, "patches"), partial(winograd.pack, target=target)
        )
        return partial(direct.launch, by_patches=True), {1: packing}
    pack = partial(direct.pack, groups=call.groups, target=target)
    return direct.launch, {1: Packing(_use(call.weight, target, call.groups), pack)}


def _use(weight: Tensor, target: Target, variant: object) -> str:
    return (
        f"native {target.width, target.pairs, variant, weight.dtype, weight.shape, weight.stride()}"
    )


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


def _linear_class(call: Linear) -> _Class:
    features, depth = call.weight.shape
    rows = call.x.numel() // depth
    is_long = rows >= _MIN_ROWS and rows * features * depth >= _WORTH_TIMING
    # Ours may have to transpose a weight that is not packed, and a few rows do not pay for that.
    is_by_rows = call.weight.stride(1) == 1
    has_few = call.frozen or (is_by_rows and rows <= few_rows.max_rows(call.x.dtype, "by rows"))
    if not is_long and (has_few or call.weight.numel() < _WORTH_TIMING_UNPACKED):
        return None
    rows, some = min(rows, _SAMPLE_ROWS), min(features, _SAMPLE_FEATURES)
    result = rows, some // (1 + call.gated)
    shapes = dict(x=(rows, depth), weight=(some, depth), bias=(some,))
    kind = features, depth, "long" if is_long else rows.bit_length() // 3
    return kind, {**shapes, "factor": result, "residual": result}


def _quantized_class(call: QuantizedLinear) -> _Class:
    features, depth = call.weight.shape
    rows = call.x.numel() // depth
    is_long = rows >= _MIN_ROWS and rows * features * depth >= _WORTH_TIMING
    if not (is_long and multiplies_integers(call)):
        return None
    rows, some = min(rows, _SAMPLE_ROWS), min(features, _SAMPLE_FEATURES)
    result = rows, some // (1 + call.gated)
    shapes = dict(x=(rows, depth), weight=(some, depth), scales=(some, 1), bias=(some,))
    tables = dict.fromkeys(("x_scales", "x_zeros"), (1,))
    return (features, depth), {**shapes, **tables, "factor": result, "residual": result}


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
_CLASSIFIERS[QuantizedLinear] = _quantized_class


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

    tensors = {name: getattr(call, name) for name in shapes}
    return call._replace(**{name: like(name, t) for name, t in tensors.items() if t is not None})
