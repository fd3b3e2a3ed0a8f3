import math

import pytest
import torch

import rewrite
from rewrite.kernels.codes import FLOAT8, Quantizer
from rewrite.kernels.gpu import quantizer
from rewrite.kernels.gpu.chip import DTYPES
from rewrite.kernels.gpu.quantized import MAX_INTEGER_DEPTH, configs, quantized_linear
from rewrite.replacements.backends import gpu
from rewrite.replacements.operators.quantized_linear import (
    OPERATOR,
    QuantizedLinear,
    quantized_input,
)
from rewrite.replacements.selection.tuner import Tuner
from tests.kernels import oracle
from tests.kernels.interpreted.inputs import Inputs, for_random_inputs
from tests.kernels.interpreted.tuning_checks import call_as_on_a_gpu

HALF, BRAIN, FLOAT = DTYPES
INTEGERS = "int8", "uint8", "uint4", "uint2", "uint1"
SCHEMES = "given", "codes", "symmetric", "asymmetric"


@pytest.fixture
def operator(memory, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "triton")

    def run(*args, **options):
        memory.forget()
        with rewrite.record_kernels() as calls:
            result = torch.ops.rewrite.quantized_linear(*args, **options)
        assert [call.backend for call in calls] == ["triton"]
        return result

    return run


def took_integers(memory):
    return memory.launches[-1][2].integer


def check_a_random_call(memory, draw, codes, quantize, grouped, unpacks=False):
    m, n = draw.size(20) if draw.chance(0.6) else 64 + draw.size(10), draw.size(70)
    k, gated, bits = draw.size(330), draw.chance(0.4), oracle.bits_of(codes)
    m, k = (65 + m % 9, k + -k % 16) if unpacks else (m, k)
    group = draw.one_of(3, 10, 32, 64, 150) if grouped else k + draw.one_of(0, 5)
    x, bias = draw.randn(m, k), draw.randn(n * (1 + gated))
    extras = [draw.one_of(None, draw.randn(m, n)) for _ in range(2)]
    zero = draw.one_of(None, torch.int8, *DTYPES, *[torch.uint8] * (codes == "uint8"))
    stored = oracle.quantized(len(bias), k, -(-k // group), codes, draw.choice(DTYPES), zero)
    if zero in DTYPES:
        stored[2].add_(torch.rand(stored[2].shape))
    rounding, given, rounded = None, [None, None], x
    if quantize != "none":
        ends = draw.one_of((-128, 127), (-127, 127), (0, 255), (-8, 7))
        rounding = Quantizer(quantize, *ends, draw.chance(0.6), draw.chance(0.5), 1e-5)
        if quantize in ("given", "codes"):
            rows = draw.one_of(1, m)
            scales = ((torch.rand(rows, 1) + 1) / 99).to(draw.choice(DTYPES)).expand(m, 1)
            zeros = torch.randint(127, (rows, 1)).to(draw.one_of(torch.int8, torch.uint8, HALF))
            given = [scales, draw.one_of(None, zeros.expand(m, 1))]
        if quantize == "codes":
            x.mul_(50).round_()
        rounded = oracle.fake_quantized(
            x, x_scales=given[0], x_zeros=given[1], **rounding._asdict()
        )
    epilogue = dict(activation="silu", gated=gated)
    options = dict(epilogue, bits=bits, group=group, rounding=rounding)
    config = draw.choice(
        [c for c in configs(draw.chip, x, *stored, **options) if c.unpacks == unpacks]
    )
    held = [tensor if tensor is None else draw.scattered(tensor) for tensor in stored]
    args = x, *held, bias, *extras, *given
    got = memory.run(quantized_linear, *args, **options, config=config, chip=draw.chip)
    assert took_integers(memory) == (quantize != "none" and codes in INTEGERS and group >= k)
    operands = rounded, oracle.dequantized(*stored, bits, group, k)
    if not took_integers(memory):
        operands = [operand.float().to(x.dtype) for operand in operands]
    oracle.assert_matches(got, oracle.linear(*operands, bias, *extras, **epilogue), x.dtype)


@pytest.mark.parametrize("codes", [*INTEGERS, *FLOAT8], ids=str)
@for_random_inputs(3)
def test_any_weight_matches_the_oracle(memory, codes, seed):
    draw = Inputs(seed)
    check_a_random_call(memory, draw, codes, "none", draw.chance(0.7))


@pytest.mark.parametrize("codes", [*INTEGERS, *FLOAT8], ids=str)
@for_random_inputs(2)
def test_a_weight_that_is_unpacked_first_matches_the_oracle(memory, codes, seed):
    draw = Inputs(seed + oracle.bits_of(codes))
    quantize = "none" if codes in INTEGERS else draw.one_of("none", *SCHEMES)
    check_a_random_call(memory, draw, codes, quantize, draw.chance(0.7), unpacks=True)


@pytest.mark.parametrize("quantize", SCHEMES)
@for_random_inputs(5)
def test_any_integer_product_matches_the_oracle(memory, quantize, seed):
    draw = Inputs(seed)
    check_a_random_call(memory, draw, draw.choice(INTEGERS), quantize, False)


@for_random_inputs(5)
def test_an_input_of_codes_meets_groups_and_float8_as_floats(memory, seed):
    draw = Inputs(seed)
    codes = draw.one_of("uint4", "int8", *FLOAT8)
    check_a_random_call(memory, draw, codes, draw.choice(SCHEMES), True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize(
    ("quantize", "low", "high", "per_row"),
    [
        ("given", 0, 255, True),
        ("symmetric", -128, 127, True),
        ("symmetric", -127, 127, False),
        ("asymmetric", -128, 127, True),
        ("asymmetric", 0, 255, False),
    ],
)
def test_the_codes_are_the_reference_s(memory, dtype, divide, quantize, low, high, per_row):
    torch.manual_seed(0)
    x, given = torch.randn(7, quantizer.MAX_BLOCK + 5).to(dtype), [None, None]
    x[0], x[1], x[2] = 0, x[1].abs(), (torch.arange(x.shape[1]) % 511 - 255) / 2  # ties
    if per_row:
        x[3, -1], x[4, 0], x[5, 9] = math.nan, math.inf, -math.inf
    if quantize == "given":
        given = [torch.tensor([0.1, 0.03, 1, 1, 1, 1, 1e-9])[:, None], torch.full((7, 1), 126.5)]
    how = Quantizer(quantize, low, high, per_row, divide, 0.0 if divide else 1e-5)
    codes, notes = memory.run(quantizer.quantize, x, *given, None, rounding=how, integer=True)
    call = QuantizedLinear(x, x, x, x_scales=given[0], x_zeros=given[1], **how._asdict())
    want, scales, zeros = quantized_input(call)
    assert torch.equal(codes.float() + how.shift, want)
    noted = torch.cat(
        [scales, (torch.zeros_like(scales) if zeros is None else zeros) - how.shift], 1
    )
    torch.testing.assert_close(notes, noted.expand(7, 2), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_no_sum_overflows_or_cancels_at_the_extremes_of_the_codes(memory, operator, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    codes = torch.tensor([low, low, low + 1, high - 1, high, high])[:, None]
    zeros = torch.tensor([low, high, low, high, low, high])[:, None]
    tables = dict(zeros=zeros.to(dtype), x_scales=torch.ones(()), x_zeros=zeros.to(dtype))
    options = dict(tables, bits=8, quantize="codes", low=low, high=high)
    for rows, depth in ((6, 2), (6, 250), (66, MAX_INTEGER_DEPTH))[: 2 + (low == 0)]:
        x, weight = codes.repeat(rows // 6, depth).float(), codes.repeat(1, depth).to(dtype)
        options["x_zeros"] = zeros.repeat(rows // 6, 1).to(dtype)  # many rows are not split along k
        got = operator(x, weight, torch.ones(6, 1), **options)
        assert took_integers(memory)
        assert torch.equal(got[:6], ((codes - zeros) * (codes - zeros).T * depth).float())


def test_longer_rows_are_multiplied_as_floats():
    x, weight = torch.empty(70, MAX_INTEGER_DEPTH + 1), torch.empty(1, 1, dtype=torch.int8)
    chip, how = Inputs(0).chip, Quantizer("symmetric", -128, 127, True, False, 0.0)
    assert configs(chip, x, weight, weight, rounding=how) == configs(chip, x, weight, weight)
    assert configs(chip, x[:, 1:], weight, weight, rounding=how) != configs(chip, x, weight, weight)


def test_zeros_need_not_be_codes(operator):
    torch.manual_seed(0)
    x, (weight, scales, _) = torch.randn(3, 40) - 9, oracle.quantized(4, 40, 1, "int8", FLOAT, None)
    stored = weight, scales / 9, torch.tensor([[-300.5], [0.25], [128], [1000]])
    how = dict(quantize="given", x_scales=torch.tensor(0.03), x_zeros=torch.tensor(300.0))
    want = oracle.fake_quantized(x, **how) @ oracle.dequantized(*stored).T
    oracle.assert_matches(operator(x, *stored, **how), want.numpy(), FLOAT)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float8_has_its_value(operator, dtype):
    weight = torch.arange(256).to(torch.uint8).view(dtype)[:, None]
    got = operator(torch.ones(1, 1, dtype=HALF), weight, torch.ones(256, 1))
    torch.testing.assert_close(got[0], weight.half()[:, 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("quantize", ["symmetric", "asymmetric"])
def test_a_row_that_is_not_finite_spoils_only_what_shares_its_scale(operator, quantize, groups):
    x, stored = torch.randn(5, 40), oracle.quantized(9, 40, groups, "int8", FLOAT, None)
    x[1, 3], x[2, 39], x[3] = math.nan, -math.inf, 0
    got = operator(x, *stored, quantize=quantize, eps=1e-7)
    assert got.isnan().all(1).tolist() == [False, True, True, False, False]
    assert not got[3].any() and got[[0, 4]].isfinite().all()
    assert operator(x[:2], *stored, quantize=quantize, per_row=False).isnan().all()


@pytest.mark.parametrize("per_row", [True, False])
def test_dead_rows_stay_finite_and_count_in_the_range_of_the_whole(operator, per_row):
    x, stored = torch.randn(70, 40), oracle.quantized(9, 40, 1, "int8", FLOAT, torch.int8)
    x[5], x[69], live = 0, x[69] * 9, (torch.arange(70) < 5)[:, None]
    how = dict(quantize="asymmetric", per_row=per_row)
    got = operator(x, *stored, **how, live=live)
    assert torch.equal(got[:5], operator(x, *stored, **how)[:5]) and got.isfinite().all()


def variants():
    torch.manual_seed(0)
    x, stored = torch.randn(2, 3, 40), oracle.quantized(6, 40, 1, "uint4", FLOAT, None)
    plain = QuantizedLinear(x, *stored, factor=x[..., :1], frozen=True)
    given = plain._replace(quantize="given", x_scales=torch.rand(3, 1) / 9)
    halves = plain._replace(scales=plain.scales.repeat(1, 2))
    return [
        plain,
        plain._replace(gated=True),
        plain._replace(scales=plain.scales.half()),
        plain._replace(x=x[..., :20], bits=8),
        plain._replace(weight=x[0, :1].repeat(6, 1).to(FLOAT8[0])),
        halves,
        halves._replace(group=32),
        plain._replace(quantize="symmetric"),
        plain._replace(quantize="symmetric", per_row=False),
        plain._replace(quantize="asymmetric"),
        given,
        given._replace(x_zeros=torch.tensor(100, dtype=torch.uint8), low=0, high=255),
        given._replace(x=(x * 9).round(), quantize="codes"),
    ]


def test_each_variant_has_its_own_class(memory):
    assert len({gpu.trial(call).kind for call in variants()}) == len(variants())


@pytest.mark.parametrize("index", range(len(variants())))
def test_the_tuner_accepts_each_variant(memory, monkeypatch, tmp_path, index):
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    call, times = variants()[index], [3, 2, 1]
    got, detail = call_as_on_a_gpu(Tuner(lambda *_: times.pop(0)), "quantized_linear", *call)
    assert detail == str(gpu.supports(call)[1])
    torch.testing.assert_close(got, OPERATOR.reference(call))
