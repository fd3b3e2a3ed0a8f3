import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rewrite.kernels.cpu.jit import targets
from rewrite.kernels.cpu.quantized import weights
from tests.kernels import oracle
from tests.kernels.native.conftest import DOTS, TWINS, VNNI, examples, on_targets
from tests.kernels.native.guards import guarded, tensors

quantized_linear = torch.ops.rewrite.quantized_linear
FLOAT, BRAIN, HALF, BYTE = torch.float32, torch.bfloat16, torch.float16, torch.int8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
INTEGER_TARGETS = DOTS, targets.AVX2, VNNI, targets.NEON, targets.AVX512
each_dot = pytest.mark.parametrize("target", [*map(str, INTEGER_TARGETS[:3])], indirect=True)


def check(x, stored, bias=None, activation="none", frozen=True, gated=False, **options):
    sizes = {name: options.pop(name) for name in ("bits", "group") if name in options}
    held = [t if t is None else guarded(t) for t in stored]
    given = dict(frozen=frozen, gated=gated, **sizes, **options)
    got = quantized_linear(x, *held, bias, activation, **given)
    floats = oracle.dequantized(*stored, **sizes, depth=x.shape[-1])
    rounded = oracle.fake_quantized(x, **options)
    want = oracle.linear(rounded, floats, bias, None, None, activation=activation, gated=gated)
    oracle.assert_matches(got, want, x.dtype)


def drawn(draw, dtype, codes, zero, gated, multiple):
    rows, features = (draw(st.integers(1, 13) | st.integers(1, n)) for n in (110, 200))
    depth = draw(st.integers(1, 70) | st.integers(1, 3500))
    group = multiple * draw(st.integers(1, 20) | st.integers(1, 1000))
    features *= 1 + gated
    stored = oracle.quantized(features, depth, -(-depth // group), codes, dtype, zero)
    x, bias = draw(tensors((rows, depth), dtype)), draw(tensors((features,), dtype))
    return dict(x=x, stored=stored, bias=bias, gated=gated, group=group, bits=oracle.bits_of(codes))


@on_targets(
    "dtype,codes,zero,frozen,gated",
    (BRAIN, "int4", None, True, True),
    (BRAIN, "int8", BYTE, False, False),
    (FLOAT, "uint4", FLOAT, True, False),
    (HALF, "int8", None, False, True),
    (FLOAT, "int4", BYTE, True, False),
    (FLOAT, "uint2", None, False, False),
    (FLOAT, "uint8", torch.uint8, False, False),
    (FLOAT, "uint1", HALF, True, True),
    (FLOAT, E4M3, None, True, False),
    (HALF, E5M2, None, False, False),
    among=(DOTS, TWINS, *targets.TARGETS),
)
@examples
@given(st.data())
def test_any_sizes_and_groups(target, dtype, codes, zero, frozen, gated, data):
    check(**drawn(data.draw, dtype, codes, zero, gated, 1), activation="relu", frozen=frozen)


@on_targets(
    "dtype,codes,zero,frozen,gated,how",
    (FLOAT, "int8", None, True, True, dict(quantize="symmetric")),
    (FLOAT, "int4", BYTE, True, False, dict(quantize="asymmetric", eps=1e-7)),
    (BRAIN, "int8", BYTE, False, False, dict(quantize="asymmetric", eps=1e-7)),
    (FLOAT, "uint2", None, False, False, dict(quantize="symmetric", low=-127, divide=True)),
    (HALF, "uint8", HALF, True, False, dict(quantize="given", low=0, high=255)),
    (FLOAT, "uint4", FLOAT, True, False, dict(quantize="asymmetric", low=0, per_row=False)),
    (BRAIN, "int8", None, True, False, dict(quantize="codes")),
    among=INTEGER_TARGETS,
)
@examples
@given(st.data())
def test_any_sizes_with_an_input_of_codes(target, dtype, codes, zero, frozen, gated, how, data):
    call = drawn(data.draw, dtype, codes, zero, gated, 4)
    if how["quantize"] in ("given", "codes"):
        shape = data.draw(st.sampled_from([(), (1, 1), (len(call["x"]), 1)]))
        zeros = torch.randint(127, shape).to(BYTE)
        how = dict(how, x_scales=guarded((torch.rand(shape) + 1) / 99), x_zeros=guarded(zeros))
    if how["quantize"] == "codes":
        call["x"].mul_(50).round_()
    check(**call, **how, activation="relu", frozen=frozen)


@each_dot
@pytest.mark.parametrize("quantize", ["none", "asymmetric"])
def test_every_tail(target, quantize):
    for size in range(1, 4 * target.lanes + 6):
        x = guarded(torch.randn(size % 13 + 1, size))
        for codes, frozen in (("int8", False), ("int4", True)):
            stored = oracle.quantized(size, size, 1, codes, FLOAT, BYTE)
            check(x, stored, frozen=frozen, quantize=quantize)


@each_dot
@pytest.mark.parametrize("frozen", [False, True])
def test_no_sum_saturates_at_the_extremes_of_the_codes(target, frozen):
    ends = torch.tensor([-128, -127, -1, 0, 1, 127])
    for depth in (2, 4, 1024, 70_000):
        x, weight = ends[:, None].repeat(1, depth), ends[:, None].repeat(1, depth).to(BYTE)
        given = dict(frozen=frozen, quantize="codes", x_scales=torch.ones(()))
        got = quantized_linear(x.float(), guarded(weight), torch.ones(6, 1), **given)
        want = (ends[:, None] * ends * depth).float()
        torch.testing.assert_close(got, want, rtol=0 if depth <= 1024 else 1e-6, atol=0)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_float8_has_its_value(dtype):
    weight = torch.arange(256).to(torch.uint8).view(dtype)[:, None]
    for rows in (1, 2):
        got = quantized_linear(torch.ones(rows, 1), weight, torch.ones(256, 1))
        torch.testing.assert_close(got[0], weight.float()[:, 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("quantize", ["symmetric", "asymmetric"])
def test_a_row_that_is_not_finite_spoils_only_itself(quantize):
    x, stored = torch.randn(5, 40), oracle.quantized(9, 40, 1, "int8", FLOAT, None)
    x[1, 3], x[2, 39], x[3] = math.nan, -math.inf, 0
    got = quantized_linear(x, *stored, quantize=quantize, eps=1e-7)
    assert got.isnan().all(1).tolist() == [False, True, True, False, False]
    assert not got[3].any() and got[[0, 4]].isfinite().all()


@pytest.mark.parametrize("rows", [1, 7])
def test_a_code_that_equals_its_zero_adds_nothing(rows):
    weight, zeros = torch.full((5, 64), 3, dtype=BYTE), torch.full((5, 2), 3, dtype=BYTE)
    assert not quantized_linear(torch.rand(rows, 64), weight, torch.rand(5, 2), zeros).any()


@pytest.mark.parametrize(
    "how", [{}, dict(quantize="asymmetric", low=0, high=255), dict(quantize="symmetric")]
)
def test_the_library_agrees_too(how, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    for rows, features, depth in itertools.product((1, 5), (1, 2, 34), (1, 3, 70)):
        stored = oracle.quantized(features, depth, 1, "int8", FLOAT, None)
        x, bias = torch.randn(depth, rows).T, torch.randn(features)
        check(x, stored, bias, "gelu", gated=features > 1, **how)


def test_codes_that_outgrow_four_bits_are_packed_again():
    x, weight, scales = torch.ones(1, 2), torch.ones(3, 2, dtype=torch.int8), torch.ones(3, 1)
    for code in (-8, 7, 8, -9, 1):
        assert quantized_linear(x, weight.fill_(code), scales, frozen=True)[0, 2] == 2 * code


@pytest.mark.parametrize("codes", ["int8", "int4", "uint8", "uint4", "uint1", E4M3], ids=str)
def test_a_packed_weight_unpacks_to_itself_and_is_no_larger(codes):
    weight, bits = oracle.quantized(128, 96, 1, codes, FLOAT, None)[0], oracle.bits_of(codes)
    sizes = bits if weight.dtype == torch.uint8 else 8, 96, True
    packed = weights.pack(weight, *sizes, targets.AVX512)
    assert packed.nbytes == weight.nbytes // (2 if codes == "int4" else 1)
    again = weights.unpack(packed, weight, *sizes)
    assert again.dtype == weight.dtype and again.is_contiguous()
    assert torch.equal(again.view(torch.uint8), weight.view(torch.uint8))
