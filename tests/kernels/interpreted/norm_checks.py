from functools import partial

import numpy as np
import pytest
import torch

from rewrite.kernels.gpu.norm import configs, norm
from tests.kernels import oracle
from tests.kernels.interpreted.inputs import Inputs, far_apart, for_random_inputs

layer_norm, rms_norm = partial(norm, centred=True), partial(norm, centred=False)


@for_random_inputs(60)
def test_any_call_matches_the_oracle(memory, seed):
    draw = Inputs(seed)
    long = draw.chance(0.2)
    m, width = (
        (draw.size(3), draw.randint(8000, 20000)) if long else (draw.size(20), draw.size(900))
    )
    centred, eps = draw.chance(0.5), draw.one_of(1e-5, 0.5)
    x = draw.randn(m, width, scale=draw.one_of(1e-3, 1.0, 300.0))
    residual = draw.randn(m, width) if draw.chance(0.5) else None
    affine = draw.one_of(None, torch.float32)
    weight, bias = (draw.randn(width, dtype=affine) if draw.chance(0.7) else None for _ in range(2))
    if draw.chance(0.2):
        draw.spoil(x, residual, weight)
    launch = dict(config=draw.choice(configs(draw.chip, x)), chip=draw.chip)
    if centred:
        offset = 0.0
        got = memory.run(layer_norm, x, residual, weight, bias, eps=eps, **launch)
    else:
        bias, offset = None, draw.one_of(0.0, 1.0)
        got = memory.run(rms_norm, x, residual, weight, bias, eps=eps, offset=offset, **launch)
    want, want_total = oracle.norm(
        x, residual, weight, bias, eps=eps, offset=offset, centred=centred
    )
    oracle.assert_matches(got if residual is None else got[0], want, x.dtype)
    if residual is not None:
        np.testing.assert_array_equal(oracle.wide(got[1]), want_total)


@pytest.mark.parametrize("width", [100, 10000])
def test_a_large_mean_does_not_cancel_the_variance(memory, width):
    x = 4096 + torch.tensor([-1.0, 1.0]).repeat(2, width // 2)
    y = memory.run(layer_norm, x, None, None, None, eps=0.0)
    oracle.assert_matches(y, oracle.wide(x) - 4096, x.dtype)


@pytest.mark.parametrize("width", [100, 10000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_whose_variance_overflows_is_exact(memory, width, dtype):
    x = (torch.rand(4, width) * torch.tensor([[1e20], [1e-3], [3e38], [1.0]])).to(dtype)
    x[3, 5] = torch.inf
    want, _ = oracle.norm(x, None, None, None, eps=1e-5, offset=0.0, centred=True)
    oracle.assert_matches(memory.run(layer_norm, x, None, None, None, eps=1e-5), want, dtype)


def test_the_sum_is_rounded_before_it_is_normalised(memory):
    x = torch.full((1, 8), 256.0, dtype=torch.bfloat16)
    y, total = memory.run(layer_norm, x, torch.rand_like(x) / 2, None, None, eps=1e-5)
    assert torch.equal(total, x) and not y.any()


def test_offsets_past_two_to_the_31(memory):
    x = far_apart(torch.randn(600, 16).half(), 2**22, 1)
    y, _ = memory.run(rms_norm, x, x, None, None, eps=1e-6, offset=0.0)
    want, _ = oracle.norm(x, x, None, None, eps=1e-6, offset=0.0, centred=False)
    oracle.assert_matches(y, want, x.dtype)
    assert memory.passes_over(x) == 2
