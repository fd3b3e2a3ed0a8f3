"""Each kernel's machine code for Arm, emulated. `make test-long` runs this folder's searches so."""

import pkgutil
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from rewrite.kernels import cpu
from rewrite.kernels.cpu.jit import machine, threads
from rewrite.replacements.backends.native_plan import NativePlan
from rewrite.runtime import declarations
from rewrite.runtime.program import Step
from tests.kernels import oracle
from tests.kernels.hard_cases import CASES
from tests.kernels.native import (
    emulator,
    test_attention,
    test_experts,
    test_layers,
    test_linear,
    test_live,
    test_quantized,
)
from tests.kernels.native.guards import guarded

ops = torch.ops.rewrite
FLOAT, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16
LINUX, MAC = map(str, emulator.TARGETS)
SLOW = [pytest.param(name, marks=pytest.mark.long) for name in (LINUX, MAC)]


def noise(*shape, dtype=FLOAT):
    return guarded((torch.randn(shape) / 2).to(dtype))


def products():
    x, weight, bias, residual = noise(13, 37), noise(19, 37), noise(19), noise(13, 19)
    test_linear.check(x, weight, bias, "gelu", None, residual, False, True)
    x, weight = noise(7, 21, dtype=BRAIN), noise(38, 21, dtype=BRAIN)
    test_linear.check(x, weight, None, "silu", None, None, True, False)
    test_linear.check(x[:1], weight, None, "silu", None, None, True, True)
    test_live.check(ops.linear, guarded(torch.rand(40, 1) < 0.5), noise(40, 9), noise(5, 9))
    for codes, dtype in (("int8", HALF), ("uint4", FLOAT)):
        stored, x = oracle.quantized(19, 40, 2, codes, dtype, None), noise(7, 40, dtype=dtype)
        test_quantized.check(x, stored)
    test_quantized.check(x, stored, quantize="asymmetric", per_row=False)
    given = oracle.mixture(torch.randn, FLOAT, None, True, 2, 5, (3, 9, 5, 10, 7, 1))
    got = test_experts.run(given, **test_experts.CLAMPED)
    oracle.assert_matches(got, oracle.experts(*given, **test_experts.CLAMPED), FLOAT)


def convolutions():
    x = noise(2, 5, 6, 7).movedim(-1, 1)
    for groups in (1, 7):
        weight, geometry = noise(7, 7 // groups, 3, 3), ([1], [1], [1], groups)
        test_layers.check_conv(x, weight, noise(7), geometry, x, "relu")
    wide, weight = noise(1, 3, 5, 24).movedim(-1, 1), noise(25, 24, 3, 3).div_(9)
    test_layers.check_conv(wide, weight, None, ([1], [1], [1], 1), None, "none", frozen=True)
    weight, terms = noise(7, 7, 3, 3), [noise(7), guarded(noise(7).exp())]
    got = ops.conv(
        x, weight, None, [1], [1], [1], 1, frozen=False, norm_mean=terms[0], norm_var=terms[1]
    )
    want = F.batch_norm(
        F.conv2d(x.double(), weight.double(), None, 1, 1), *(t.double() for t in terms)
    )
    oracle.assert_matches(got.movedim(1, -1), oracle.wide(want.movedim(1, -1)), FLOAT)
    pool = partial(declarations.declare, Step(torch.ops.aten.max_pool2d.default, (x, [3], [2]), {}))
    plan = NativePlan(None, None, {}, {})
    plan.schedule = lambda _: (*pool(None)[2:4], [3])
    assert torch.equal(plan(x, None, None), F.max_pool2d(x, 3, 2))
    weight = noise(7, 5, 4, 4)
    got = ops.conv(x, weight, None, [2, 2], [1, 1], [1], 1, transposed=True)
    want = F.conv_transpose2d(x.double(), weight.double(), None, 2, 1)
    oracle.assert_matches(got.movedim(1, -1), oracle.wide(want.movedim(1, -1)), FLOAT)


def attention():
    for queries in (1, 21):  # decoding, in two spans, and then blocks
        q, k, v = (noise(1, 2, length, 9) for length in (queries, 300, 300))
        bias, keep = noise(queries, 300), guarded(torch.rand(queries, 300) > 0.2)
        test_attention.check(q, k, v, bias, keep, scale=0.3, causal=queries > 1)


def rows():
    for centred, dtype in ((True, HALF), (False, BRAIN)):
        x, residual, weight = (noise(*shape, dtype=dtype) for shape in ((3, 37), (3, 37), (37,)))
        test_layers.check_norm(centred, x, residual, weight, weight if centred else None)
    for interleaved in (False, True):
        test_layers.check_rotary(noise(3, 22), noise(3, 22), noise(3, 22), interleaved)
    x = noise(2, 10, 7)
    want = F.silu(F.group_norm(x.double(), 2))
    for axis in (1, -1):
        got = ops.group_norm(x, 2, activation="silu", channels_last=axis == -1)
        oracle.assert_matches(got.movedim(1, axis), oracle.wide(want.movedim(1, axis)), FLOAT)


@pytest.mark.parametrize("target", [MAC, SLOW[0]], indirect=True)
def test_every_kernel_agrees_with_the_oracle(target, monkeypatch):
    built, compiled = set(), machine.compiled
    monkeypatch.setattr(machine, "compiled", lambda w, *rest: built.add(w) or compiled(w, *rest))
    monkeypatch.setattr(threads, "team", lambda work: 3)
    for check in (products, convolutions, attention, rows):
        check()
    found = pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}.")
    modules = [vars(import_module(module.name)) for module in found if ".jit" not in module.name]
    assert built >= {names[n] for names in modules for n in names if n.startswith("write")}


@pytest.mark.parametrize("target", SLOW, indirect=True)
def test_the_hard_cases_of_attention(target):
    for name in CASES:
        for queries in (2, 70):
            test_attention.test_hard_cases(name, queries)


@pytest.mark.parametrize("target", SLOW, indirect=True)
def test_activations_and_rounding(target):
    for name in oracle.ACTIVATIONS:
        test_linear.test_activations_are_as_accurate_as_pytorch_s_from_tiny_to_infinite(name)
    for dtype in (BRAIN, HALF):
        test_linear.test_results_are_rounded_as_pytorch_rounds(dtype)
