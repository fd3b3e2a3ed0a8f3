"""Each configuration for this GPU gives what the float64 oracle gives."""

from functools import partial
from importlib import import_module

import pytest
import torch

from rewrite.kernels.codes import Quantizer
from tests.kernels import fallback, oracle
from tests.kernels.hard_cases import CASES, PLAIN

HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32


def results(name, args, options):
    from rewrite.kernels.gpu import chip, planner

    module = import_module(f"rewrite.kernels.gpu.{name.removesuffix('_linear')}")
    configs = module.configs(chip.chip_of(args[0].device), *args, **options)
    for config in configs if args[0].is_cuda else configs[:1]:
        print("configuration", config)
        plan = planner.plan(partial(getattr(module, name), **options, config=config), *args)
        for _ in range(1 + args[0].is_cuda):  # the second launch takes the short way
            yield plan(*args)


@pytest.mark.parametrize(
    ("dtype", "width", "v_width", "queries", "form"),
    [
        (HALF, 64, 64, 333, "plain"),
        (BRAIN, 128, 128, 333, "causal"),
        (HALF, 256, 256, 333, "causal"),
        (BRAIN, 80, 80, 333, "masks"),
        (HALF, 96, 64, 333, "masks"),
        (HALF, 4, 4, 333, "masks"),
        (FLOAT, 32, 32, 333, "causal"),
        (BRAIN, 128, 128, 1, "plain"),
        (HALF, 64, 64, 3, "masks"),
    ],
    ids=str,
)
def test_attention(device, dtype, width, v_width, queries, form):
    batch, keys = (2, 777) if device.type == "cuda" else (1, 40)
    queries = min(queries, keys // 2)

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    q = randn(batch, queries, 4, width).transpose(1, 2)
    k, v = randn(batch, 2, keys, width), randn(1, 2, keys, v_width).expand(batch, -1, -1, -1)
    masks, options = (None, None), PLAIN | dict(scale=width**-0.5, causal=form == "causal")
    if form == "masks":
        masks = (randn(1, 4, queries, keys), randn(batch, 1, queries, keys) > -0.5)
        options |= dict(cap=20.0, causal_bias=torch.finfo(dtype).min)
    want = oracle.attention(q, k, v, *masks, **options)
    for got in results("attention", (q, k, v, *masks), options):
        oracle.assert_matches(got, want, dtype)


@pytest.mark.parametrize("queries", [3, 70], ids=["decoding", "prefill"])
@pytest.mark.parametrize("name", CASES)
def test_hard_attention_case(device, name, queries):
    if device.type == "cpu" and name != next(iter(CASES)):
        pytest.skip("tests/kernels interprets all of these")
    call = CASES[name](queries)
    want = oracle.attention(*call.args(), **call.options)
    for got in results("attention", call.args(device), call.options):
        oracle.assert_matches(got, want, call.q.dtype)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "activation", "gated", "transposed"),
    [
        (HALF, 3000, 1552, 384, "gelu", False, False),
        (BRAIN, 333, 272, 208, "silu", True, True),
        (HALF, 333, 101, 77, "relu", False, True),
        (BRAIN, 5, 272, 2064, "gelu_tanh", True, False),
        (FLOAT, 333, 272, 208, "none", False, False),
    ],
    ids=str,
)
def test_linear(device, dtype, m, n, k, activation, gated, transposed):
    m, n = (m, n) if device.type == "cuda" else (min(m, 70), min(n, 48))

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    rows = n * (1 + gated)
    weight = (randn(k, rows).T if transposed else randn(rows, k)) * k**-0.5
    args = (randn(m, k), weight, randn(rows), randn(m, n) if gated else None, randn(m, n))
    options = dict(activation=activation, gated=gated)
    want = oracle.linear(*args, **options)
    for got in results("linear", args, options):
        oracle.assert_matches(got, want, dtype)


@pytest.mark.parametrize(("dtype", "width"), [(HALF, 384), (BRAIN, 4096), (FLOAT, 9001)], ids=str)
def test_norms(device, dtype, width):
    rows = 301 if device.type == "cuda" else 2
    x, residual = torch.randn(2, rows, width, device=device).to(dtype)
    weight, bias = torch.randn(2, width, device=device).to(dtype)
    want, total = oracle.norm(x, residual, weight, bias, eps=1e-5, offset=0.0, centred=True)
    for got in results("norm", (x, residual, weight, bias), dict(centred=True, eps=1e-5)):
        oracle.assert_matches(got[0], want, dtype)
        oracle.assert_matches(got[1], total, dtype)
    want, _ = oracle.norm(x, None, weight, None, eps=1e-6, offset=1.0, centred=False)
    for got in results("norm", (x, None, weight, None), dict(centred=False, eps=1e-6, offset=1.0)):
        oracle.assert_matches(got, want, dtype)


@pytest.mark.parametrize(("dtype", "width", "interleaved"), [(BRAIN, 128, False), (HALF, 20, True)])
def test_rotary(device, dtype, width, interleaved):
    x = torch.randn(2, 33, 3, width, device=device).to(dtype).transpose(1, 2)
    args = (x, *torch.randn(2, 1, 1, 33, width, device=device).to(dtype).expand(2, *x.shape))
    for got in results("rotary", args, dict(interleaved=interleaved)):
        oracle.assert_matches(got, oracle.rotary(*args, interleaved=interleaved), dtype)


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
@pytest.mark.parametrize("name", fallback.CASES)
def test_the_library_path(gpu, monkeypatch, name, dtype):
    fallback.check(monkeypatch, name, dtype, gpu)


@pytest.mark.parametrize(("rows", "codes", "groups"), [(3, "uint4", 10), (70, "int8", 1)])
def test_quantized_linear(device, rows, codes, groups):
    x, stored = torch.randn(rows, 320).half(), oracle.quantized(40, 320, groups, codes, HALF, HALF)
    weight = oracle.dequantized(*stored).half()
    want = oracle.linear(x, weight, None, None, None, activation="silu", gated=False)
    args = (*(tensor.to(device) for tensor in (x, *stored)), None, None, None)
    for got in results("quantized_linear", args, dict(activation="silu", gated=False)):
        oracle.assert_matches(got, want, HALF)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize(
    ("dtype", "codes", "group", "gated", "how"),
    [
        (BRAIN, "uint1", 48, True, None),
        (HALF, "uint2", 128, False, None),
        (FLOAT, torch.float8_e5m2, 333, False, None),
        (FLOAT, torch.float8_e4m3fn, 128, False, ("symmetric", -127, 127, True, True, 0.0)),
        (FLOAT, "int8", 333, False, ("symmetric", -128, 127, True, False, 0.0)),
        (BRAIN, "uint8", 333, True, ("asymmetric", 0, 255, True, False, 1e-7)),
        (HALF, "int8", 333, False, ("asymmetric", -128, 127, False, True, 1e-7)),
        (HALF, "uint4", 333, False, ("given", 0, 255, True, False, 0.0)),
        (FLOAT, "int8", 333, True, ("codes", -128, 127, True, False, 0.0)),
    ],
    ids=str,
)
def test_each_kind_of_codes(device, rows, dtype, codes, group, gated, how):
    x, given = torch.randn(rows, 333, device=device).to(dtype), [None, None]
    zero, bits = torch.int8 if isinstance(codes, str) else None, oracle.bits_of(codes)
    stored = oracle.quantized(40, 333, -(-333 // group), codes, FLOAT, zero)
    weight, rounding = oracle.dequantized(*stored, bits, group, 333), how and Quantizer(*how)
    if how and how[0] in ("given", "codes"):
        given = [(torch.rand(rows, 1, device=device) + 1) / 99, torch.full_like(x[:, :1], 9)]
        x = (x * 50).round() if how[0] == "codes" else x
    # On the device, since the last bit of a scale depends on it.
    named = dict(rounding._asdict(), x_scales=given[0], x_zeros=given[1]) if how else {}
    rounded, epilogue = oracle.fake_quantized(x, **named), dict(activation="silu", gated=gated)
    want = oracle.linear(rounded, weight if how else weight.to(dtype), None, None, None, **epilogue)
    args = (x, *(t if t is None else t.to(device) for t in stored), None, None, None, *given)
    options = dict(epilogue, bits=bits, group=group, rounding=rounding)
    for got in results("quantized_linear", args, options):
        oracle.assert_matches(got, want, dtype)


@pytest.mark.parametrize(
    ("dtype", "codes", "tokens", "gate"),
    [
        (BRAIN, None, 3, dict(activation="silu", gated=True)),
        (HALF, None, 700, dict(activation="quick_gelu", gated=True, interleaved=True, limit=1.0)),
        (FLOAT, None, 70, dict(activation="relu", gated=False)),
        (BRAIN, "uint4", 3, dict(activation="silu", gated=True)),
        (HALF, "int8", 70, dict(activation="silu", gated=True)),
    ],
    ids=str,
)
def test_experts(device, dtype, codes, tokens, gate):
    tokens = tokens if device.type == "cuda" else min(tokens, 9)
    gate = dict(interleaved=False, limit=None, offset=0.0) | gate
    sizes = 5, 144, 80, 80 * (1 + gate["gated"]), 136, 2
    given = oracle.mixture(lambda s: torch.randn(s).to(dtype), dtype, codes, True, 2, tokens, sizes)
    for got in results("experts", [t if t is None else t.to(device) for t in given], gate):
        oracle.assert_matches(got, oracle.experts(*given, **gate), dtype)
