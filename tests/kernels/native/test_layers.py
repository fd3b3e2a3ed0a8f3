"""The norms, rotary and conv."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rewrite.kernels.cpu import elementwise
from rewrite.kernels.cpu.conv import direct, repacking, winograd
from rewrite.kernels.cpu.jit import machine, targets
from rewrite.kernels.cpu.window import Geometry
from rewrite.replacements.backends.native_plan import NativePlan
from tests.kernels import oracle
from tests.kernels.native.conftest import DOTS, TWINS, examples, on_targets
from tests.kernels.native.guards import guarded, tensors, thinned

ops = torch.ops.rewrite
FLOAT, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16


def check_norm(centred, x, residual, weight, bias):
    terms = (weight, bias, 1e-3) if centred else (weight, 1e-3, 1.0)
    name = "layer_norm" if centred else "rms_norm"
    if residual is None:
        got, total = getattr(ops, name)(x, *terms), None
    else:
        got, total = getattr(ops, f"add_{name}")(x, residual, *terms)
        residual = residual.expand(x.shape).flatten(0, -2)
    options = dict(eps=1e-3, offset=float(not centred), centred=centred)
    want, added = oracle.norm(x.flatten(0, -2), residual, weight, bias, **options)
    oracle.assert_matches(got, want.reshape(x.shape), x.dtype)
    assert total is None or np.array_equal(oracle.wide(total), added.reshape(x.shape))


@on_targets(
    "centred,dtype,adds,term_dtype",
    (True, FLOAT, True, FLOAT),
    (True, BRAIN, True, FLOAT),
    (False, HALF, True, HALF),
    (False, FLOAT, False, BRAIN),
    (True, HALF, False, None),
    (False, FLOAT, True, None),
)
@examples
@given(st.data())
def test_norms(target, centred, dtype, adds, term_dtype, data):
    draw = data.draw
    shape = tuple(draw(st.integers(1, most)) for most in (3, 40, draw(st.sampled_from([70, 900]))))
    x = draw(tensors(shape, dtype, dense=draw(st.booleans()))).add_(3)
    residual = draw(tensors(draw(thinned(shape)), dtype)) if adds else None
    weight, bias = (term_dtype and draw(tensors(shape[-1:], term_dtype, 0.5, False)) for _ in "wb")
    check_norm(centred, x, residual, weight, bias if centred else None)


def check_rotary(x, cos, sin, interleaved):
    got, (x64, cos, sin) = ops.rotary(x, cos, sin, interleaved), map(oracle.wide, (x, cos, sin))
    first, second = np.s_[..., ::2], np.s_[..., 1::2]
    if not interleaved:
        first, second = np.s_[..., : x.shape[-1] // 2], np.s_[..., x.shape[-1] // 2 :]
    turned = np.empty_like(x64)
    turned[first], turned[second] = -x64[second], x64[first]
    oracle.assert_matches(got, x64 * cos + turned * sin, x.dtype)


@on_targets("dtype,dense", (FLOAT, True), (BRAIN, True), (HALF, False), (FLOAT, False))
@examples
@given(st.data(), st.booleans())
def test_rotary(target, dtype, dense, data, interleaved):
    draw = data.draw
    sizes = draw(st.lists(st.integers(1, 3), max_size=2))
    shape = (*sizes, draw(st.integers(1, 140)), 2 * draw(st.integers(1, 40)))
    cos, sin = (draw(tensors(draw(thinned(shape)), dtype, dense=dense)) for _ in "cs")
    check_rotary(draw(tensors(shape, dtype, dense=dense)), cos, sin, interleaved)


def check_conv(x, weight, bias, geometry, residual, activation, **options):
    got = ops.conv(x, weight, bias, *geometry, residual, activation, **options)
    convolve = F.conv1d if x.dim() == 3 else F.conv2d
    y = convolve(x.double(), weight.double(), None if bias is None else bias.double(), *geometry)
    want = oracle.ACTIVATIONS[activation](oracle.wide(y if residual is None else y + residual))
    oracle.assert_matches(got.movedim(1, -1), np.moveaxis(want, 1, -1), x.dtype)


@on_targets(
    "dtype,depthwise,extras,activation",
    (FLOAT, False, True, "relu"),
    (FLOAT, False, True, "gelu"),
    (BRAIN, False, False, "none"),
    (FLOAT, True, False, "none"),
    (HALF, True, True, "silu"),
    (FLOAT, True, True, "relu"),
    (BRAIN, False, True, "relu"),
    (BRAIN, False, False, "none"),
    among=(*targets.TARGETS, *targets.TARGETS, DOTS, TWINS),
)
@examples
@given(st.data())
def test_conv(target, dtype, depthwise, extras, activation, data):
    draw, axes = data.draw, data.draw(st.integers(1, 2))

    def each(*values):
        return [draw(st.sampled_from(values)) for _ in range(axes)]

    taps, stride, padding, dilation = each(1, 2, 3, 3, 7), each(1, 2, 3), each(0, 1, 4), each(1, 2)
    sizes = [
        max(gap * (n - 1) + 1 - 2 * pad, 1) + draw(st.integers(0, 24))
        for n, pad, gap in zip(taps, padding, dilation, strict=True)
    ]
    batch, channels = draw(st.integers(1, 3)), draw(st.integers(2, 20) | st.integers(2, 130))
    features, groups = (channels, channels) if depthwise else (draw(st.integers(1, 70)), 1)
    x = draw(tensors((batch, *sizes, channels), dtype, dense=False))
    x = (guarded(x.contiguous()) if draw(st.booleans()) else x).movedim(-1, 1)
    shape = features, channels // groups, *taps
    weight = draw(tensors(shape, dtype, np.prod(shape[1:]) ** -0.5, dense=False))
    geometry, bias, residual = (stride, padding, dilation, groups), None, None
    if extras:
        bias = draw(tensors((features,), dtype, dense=False))
        result = ops.conv(x.to("meta"), weight.to("meta"), None, *geometry).movedim(1, -1).shape
        residual = draw(tensors(draw(thinned(result)), dtype)).movedim(-1, 1)
    check_conv(x, weight, bias, geometry, residual, activation, frozen=draw(st.booleans()))


@on_targets("extras,activation", (True, "relu"), (False, "none"), (True, "gelu"))
@examples
@given(st.data())
def test_winograd(target, extras, activation, data):
    draw = data.draw
    padding = [draw(st.integers(0, 3)) for _ in "yx"]
    sizes = [max(3 - 2 * pad, 1) + draw(st.integers(0, 17)) for pad in padding]
    counts = st.integers(winograd.MIN_CHANNELS, 140) | st.just(winograd.MAX_CHANNELS)
    batch, channels, features = draw(st.integers(1, 3)), draw(counts), draw(counts)
    x = guarded(draw(tensors((batch, *sizes, channels), FLOAT)).contiguous()).movedim(-1, 1)
    weight = draw(tensors((features, channels, 3, 3), FLOAT, (9 * channels) ** -0.5, dense=False))
    geometry, bias, residual = ([1, 1], padding, [1, 1], 1), None, None
    assert winograd.suits(weight, Geometry(*geometry[:3]), 1)
    if extras:
        bias = draw(tensors((features,), FLOAT, dense=False))
        result = ops.conv(x.to("meta"), weight.to("meta"), None, *geometry).movedim(1, -1).shape
        residual = draw(tensors(draw(thinned(result)), FLOAT)).movedim(-1, 1)
    check_conv(x, weight, bias, geometry, residual, activation, frozen=True)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3e38, 1e20])
def test_winograd_keeps_an_extreme_value_to_its_windows(target, value, frozen):
    x, weight = torch.randn(3, 32, 9, 10), torch.randn(40, 32, 3, 3) / 30
    x[0, 5, 4, 4:6] = x[1, 0, 8, 9] = value
    got = ops.conv(x, weight, None, [1, 1], [1, 1], [1, 1], 1, frozen=frozen)
    want = F.conv2d(x.double(), weight.double(), padding=1).float()
    reached = F.max_pool2d((~(x.abs() < 100)).any(1, True).float(), 3, 1, 1).bool().expand_as(got)
    torch.testing.assert_close(got[~reached], want[~reached])
    atol = 1e-6 * value if math.isfinite(value) else 0
    torch.testing.assert_close(got[reached], want[reached], rtol=0, atol=atol, equal_nan=True)


@pytest.fixture
def launched(monkeypatch):
    """Each kernel, with its target, its dtypes and its options."""
    found, compiled = [], machine.compiled
    monkeypatch.setattr(machine, "compiled", lambda *args: found.append(args) or compiled(*args))
    return found


@pytest.mark.parametrize("side, product", [(15, winograd.write), (7, direct.write)])
def test_a_weight_that_is_not_frozen_is_packed_at_each_call(target, side, product, launched):
    x = guarded(torch.randn(1, side, side, 37)).movedim(-1, 1)
    weight = guarded(torch.randn(123, 37, 3, 3) / 18)
    for _ in range(2):
        check_conv(x, weight, None, ([1], [1], [1], 1), None, "none", frozen=False)
        weight.numpy()[:] *= -2  # which no fingerprint has to notice
    assert [write for write, *_ in launched] == [repacking.write, product]


@pytest.mark.parametrize("target", ["AVX-512"], indirect=True)
@pytest.mark.parametrize("features, width", [(24, 32), (48, 64), (96, 32), (992, 64)])
def test_a_tile_is_narrower_if_much_of_it_would_be_idle(target, features, width, launched):
    x, weight = guarded(torch.randn(50, 40)), guarded(torch.randn(features, 40) / 6)
    for frozen in (False, True):
        torch.testing.assert_close(ops.linear(x, weight, frozen=frozen), F.linear(x, weight))
    assert {kind.width for _, kind, *_ in launched} == {width}


@examples
@given(st.data())
def test_a_transposing_copy_keeps_every_bit(target, data):
    sides = [data.draw(st.integers(9, 40) | st.integers(120, 300)) for _ in "yx"]
    shape = [data.draw(st.integers(1, 3)), sides[0], data.draw(st.integers(1, 3)), sides[1]]
    bits = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
    x = guarded(bits.view(FLOAT)).permute(0, 3, 2, 1)
    with mock.patch.object(machine, "compiled", wraps=machine.compiled) as compiled:
        got = NativePlan(elementwise.dense, targets.host(), {"tensor": x}, {})(x)
    assert compiled.call_args.args[3] == "transpose"
    assert got.is_contiguous() and torch.equal(got.view(torch.int32), x.view(torch.int32))


def test_a_depthwise_window_that_is_too_wide_to_unroll():
    x, weight = guarded(torch.randn(2, 70, 19)).mT, guarded(torch.randn(19, 1, 31) / 6)
    check_conv(x, weight, None, ([2], [15], [2], 19), None, "none")


def test_every_tail(target):
    def noise(*shape):
        return guarded(torch.randn(shape) / 2)

    for n in range(1, target.width + 2):
        check_norm(True, noise(2, n), noise(2, n), noise(n), noise(n))
        for interleaved in (False, True):
            check_rotary(noise(2, 2 * n), noise(2, 2 * n), noise(2, 2 * n), interleaved)
        x, residual = (noise(1, 3, n % 9 + 1, n).movedim(-1, 1) for _ in range(2))
        for taps, groups in ((1, 1), (3, 1), (3, n)):
            weight, geometry = noise(n, n // groups, taps, taps), ([1], [taps // 2], [1], groups)
            check_conv(x, weight / taps, noise(n), geometry, residual, "relu")


@on_targets("dtype,channels_last", (FLOAT, True), (FLOAT, False), (BRAIN, True), (HALF, False))
@examples
@given(st.data())
def test_group_norm(target, dtype, channels_last, data):
    draw = data.draw
    batch, groups, members = (draw(st.integers(1, most)) for most in (3, 6, 21))
    sizes = draw(st.lists(st.integers(1, 5) | st.integers(1, 70), max_size=2))
    x = draw(tensors((batch, groups * members, *sizes), dtype, dense=False))
    weight, bias = (draw(tensors((groups * members,), dtype)) for _ in range(2))
    got = ops.group_norm(x, groups, weight, bias, 1e-2, "silu", 0.01, channels_last)
    want = F.silu(torch.group_norm(x.double(), groups, weight.double(), bias.double(), 1e-2))
    axis = -1 if channels_last else 1
    oracle.assert_matches(got.movedim(1, axis), oracle.wide(want.movedim(1, axis)), dtype)


@on_targets("dtype", (FLOAT,), (BRAIN,))
@examples
@given(st.data())
def test_transposed_conv(target, dtype, data):
    draw, axes = data.draw, data.draw(st.integers(1, 2))
    stride, taps, sizes = (
        [draw(st.integers(a, b)) for _ in range(axes)] for a, b in ((1, 3), (1, 3), (3, 9))
    )
    padding = [draw(st.integers(0, step)) for step in stride]
    extra = [
        draw(st.integers(0, min(pad, step - 1))) for pad, step in zip(padding, stride, strict=True)
    ]
    channels, features = draw(st.integers(1, 20)), draw(st.integers(1, 20))
    x, bias = draw(tensors((2, channels, *sizes), dtype)), draw(tensors((features,), dtype))
    weight = draw(tensors((channels, features, *np.multiply(stride, taps).tolist()), dtype, 0.1))
    got = ops.conv(
        x, weight, bias, stride, padding, [1], 1, None, "leaky_relu", False, 0.2, True, extra
    )
    wide = x.double(), weight.double(), bias.double()
    want = F.leaky_relu(torch.convolution(*wide, stride, padding, [1], True, extra, 1), 0.2)
    oracle.assert_matches(got.movedim(1, -1), oracle.wide(want.movedim(1, -1)), dtype)
