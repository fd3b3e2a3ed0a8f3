from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_parts.chips import CHIPS
from rewrite.kernels.gpu.chip import DTYPES
from rewrite.kernels.gpu.linear import configs, linear
from rewrite.replacements.operators import activations
from tests.kernels import oracle
from tests.kernels.interpreted.inputs import Inputs, far_apart, for_random_inputs
from tests.kernels.precision import fp32_precision

ACTIVATIONS = list(activations.ACTIVATIONS)


def check(memory, x, weight, *extras, activation="none", gated=False, **launch):
    args = (x, weight, *extras, *[None] * (3 - len(extras)))
    options = dict(activation=activation, gated=gated)
    got = memory.run(linear, *args, **options, **launch)
    oracle.assert_matches(got, oracle.linear(*args, **options), x.dtype)


@for_random_inputs(20)
def test_any_call_matches_the_oracle(memory, seed):
    draw = Inputs(seed)
    gated, skinny = draw.chance(0.3), draw.chance(0.4)
    m = draw.size(40) if skinny else 64 + draw.size(130)
    n, k = draw.size(100 if skinny else 270), draw.size(600 if skinny else 140)
    if draw.chance(0.6):  # aligned, as descriptors need
        n, k = -(-n // 8) * 8, -(-k // 8) * 8
    rows = n * (1 + gated)
    x = draw.randn(m, k)
    weight = draw.randn(rows, k, scale=k**-0.5)
    weight = weight.T.contiguous().T if draw.chance(0.4) else weight
    bias = draw.randn(rows) if draw.chance(0.6) else None
    factor, residual = (draw.randn(m, n) if draw.chance(0.4) else None for _ in range(2))
    if draw.chance(0.3):
        draw.spoil(x, weight, bias, factor, residual)
    if residual is not None and draw.chance(0.3):
        residual = residual[:1].expand(m, n)
    # With few processors, a persistent program takes several tiles.
    chip = replace(draw.chip, processors=draw.one_of(1, 3, 100))
    launch = dict(config=draw.choice(configs(chip, x, weight)), chip=chip)
    options = dict(activation=draw.choice(ACTIVATIONS), gated=gated)
    check(memory, x, weight, bias, factor, residual, **options, **launch)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(memory, activation):
    edges = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 100, -100, 0])
    bias = torch.cat([torch.linspace(-8, 8, 120), edges])
    args = (torch.zeros(1, 8), torch.zeros(128, 8), bias, None, None)
    options = dict(activation=activation, gated=False)
    got = memory.run(linear, *args, **options)
    oracle.assert_matches(got, oracle.linear(*args, **options), torch.float32, tolerance=1e-6)


def test_an_activation_that_the_kernel_lacks_is_refused(memory):
    with pytest.raises(Exception, match="lack this activation"):
        check(memory, torch.ones(1, 8), torch.ones(8, 8), activation="cos")


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_persistent_program_walks_bands_of_tiles_by_descriptor(memory, transposed, gated):
    x, weight = torch.randn(1200, 16).half(), torch.randn(16, 272).half().T / 4
    weight = weight if transposed else weight.contiguous()
    chip = replace(CHIPS["sm_90"], processors=3)
    config = next(config for config in configs(chip, x, weight) if config.persistent)
    check(memory, x, weight, gated=gated, config=config, chip=chip)
    ((_, programs, form),) = memory.launches
    assert (programs, form.descriptors, form.transposed) == (3, True, transposed)


def test_a_skinny_product_is_split_along_k(memory):
    x, weight = torch.randn(2, 1000), torch.randn(32, 1000) / 32
    check(memory, x, weight, torch.randn(32), activation="silu", gated=True)
    assert [launch[:2] for launch in memory.launches] == [("multiply", 4), ("sum_splits", 2)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_are_rounded_to_nearest(memory, dtype):
    x, bias = torch.randn(4, 8).to(dtype), torch.randn(8).to(dtype)
    args = (x, torch.eye(8, dtype=dtype), bias, None, None)
    assert torch.equal(memory.run(linear, *args, activation="none", gated=False), x + bias)


def product(memory, x, weight):
    return memory.run(linear, x, weight, None, None, None, activation="none", gated=False)


def test_float32_on_tensor_cores_is_as_accurate_as_float32(memory):
    x, weight = torch.rand(70, 256), torch.rand(32, 256)
    want = x.double() @ weight.double().T
    error = (product(memory, x, weight) / want - 1).abs().max()
    assert memory.launches[0][2].precision == "split"
    assert error < 4 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_float32_keeps_the_ends_of_its_range(memory, precision):
    top = torch.finfo(torch.float32).max
    x = torch.tensor([[top], [-top], [torch.inf], [torch.nan], [2.0**-120]])
    with fp32_precision(precision):
        torch.testing.assert_close(
            product(memory, x, x.new_ones(1, 1)), x, atol=0, rtol=0, equal_nan=True
        )


def test_tf32_rounds_its_operands_to_nearest(memory):
    step = 2.0**-10
    x = 1 + torch.tensor([[0.4], [0.6], [1.6]]) * step
    with fp32_precision("tf32"):
        got = product(memory, torch.cat([x, -x]), torch.ones(1, 1))
    assert got.flatten().tolist() == [sign * (1 + n * step) for sign in (1, -1) for n in (0, 1, 2)]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("operand", ["x", "weight", "transposed weight"])
def test_offsets_past_two_to_the_31(memory, operand, arch):
    far = far_apart(torch.randn(600, 16).half() / 4, 2**22, 1)
    near = torch.randn(72, 600 if operand == "transposed weight" else 16).half() / 4
    x, weight = {"x": (far, near), "weight": (near, far), "transposed weight": (near, far.T)}[
        operand
    ]
    check(memory, x, weight, chip=CHIPS[arch])
    assert memory.passes_over(far) >= 1  # it was read where it lies, not copied
