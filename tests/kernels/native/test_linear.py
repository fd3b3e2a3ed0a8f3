import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rewrite.kernels.cpu import product
from tests.kernels import oracle
from tests.kernels.native.conftest import DOTS, TWINS, examples, on_targets
from tests.kernels.native.guards import guarded, tensors, thinned

linear = torch.ops.rewrite.linear
FLOAT, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16


def check(x, weight, bias, activation, factor, residual, gated, frozen):
    got = linear(x, weight, bias, activation, factor, residual, gated, frozen)
    flat = [None if t is None else t.expand(got.shape).flatten(0, -2) for t in (factor, residual)]
    want = oracle.linear(x.flatten(0, -2), weight, bias, *flat, activation=activation, gated=gated)
    oracle.assert_matches(got, want.reshape(got.shape), x.dtype)


@on_targets(
    "dtype,activation,gated,extras,layout",
    (FLOAT, "gelu", False, "bias residual", "packed"),
    (FLOAT, "silu", True, "bias factor residual", "packed"),
    (FLOAT, "relu", True, "bias", "rows"),
    (BRAIN, "gelu_tanh", True, "bias residual", "packed"),
    (HALF, "none", False, "factor", "columns"),
    (HALF, "gelu", False, "bias", "packed"),
    (FLOAT, "silu", True, "", "columns"),
    (BRAIN, "gelu", False, "bias residual", "rows"),
    (FLOAT, "none", False, "", "packed"),
)
@examples
@given(st.data())
def test_any_sizes_and_strides(target, dtype, activation, gated, extras, layout, data):
    check_any(data.draw, dtype, activation, gated, extras, layout)


@on_targets(
    "gated,layout",
    (True, "packed"),
    (False, "packed"),
    (False, "rows"),
    (True, "rows"),
    (True, "columns"),
    among=(DOTS, TWINS),
)
@examples
@given(st.data())
def test_any_sizes_in_pairs(target, gated, layout, data):
    check_any(data.draw, BRAIN, "silu", gated, "bias residual", layout)


def check_any(draw, dtype, activation, gated, extras, layout):
    batch = draw(st.sampled_from([(), (), (2,), (3, 1)]))
    rows, depth, features = (
        draw(st.integers(1, small) | st.integers(1, large))
        for small, large in ((13, 110), (70, 1700), (70, 600))
    )
    shape, wide = (*batch, rows, features), features * (1 + gated)
    x = draw(tensors((*batch, rows, depth), dtype, dense=draw(st.booleans())))
    if layout == "columns":
        weight = draw(tensors((depth, wide), dtype, depth**-0.5)).T
    else:
        weight = draw(tensors((wide, depth), dtype, depth**-0.5, dense=layout == "rows"))
    bias = draw(tensors((wide,), dtype, dense=False)) if "bias" in extras else None
    factor, residual = (
        draw(tensors(draw(thinned(shape)), dtype, 0.5)) if name in extras else None
        for name in ("factor", "residual")
    )
    check(x, weight, bias, activation, factor, residual, gated, layout == "packed")


@pytest.mark.parametrize("frozen", [False, True])
def test_every_tail(target, frozen):
    for size in range(1, target.width + 2):
        shapes = (size % 13 + 1, size), (size, size), (size,), (size % 13 + 1, size)
        x, weight, bias, residual = (guarded(torch.randn(shape) / 2) for shape in shapes)
        check(x, weight, bias, "gelu", None, residual, False, frozen)


@pytest.mark.parametrize("target", [str(DOTS), str(TWINS)], indirect=True)
@pytest.mark.parametrize("frozen", [False, True])
def test_every_tail_in_pairs(target, frozen):
    for size in range(1, target.width + 2):
        shapes = (size % 2 * 13 + size % 7 + 1, size), (size, size)
        x, weight = (guarded(torch.randn(shape, dtype=BRAIN) / 2) for shape in shapes)
        check(x, weight, None, "none", None, None, False, frozen)


@pytest.mark.parametrize("target", [str(DOTS)], indirect=True)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("sizes", [(-130, 100), (100, -130), (-66, -66), (-130, 0), (0, -130)])
def test_pairs_keep_denormals_that_matter(target, frozen, rows, sizes):
    x, weight = (torch.randint(-3, 4, (count, 5)).double() for count in (rows, 70))
    x, weight = x * 2.0 ** sizes[0], weight * 2.0 ** sizes[1]
    got = linear(x.to(BRAIN), weight.to(BRAIN), frozen=frozen)
    assert got.any() and torch.equal(got, (x @ weight.T).to(BRAIN))


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_activations_are_as_accurate_as_pytorch_s_from_tiny_to_infinite(activation):
    sizes = torch.cat([torch.linspace(0, 20, 4001), torch.logspace(-30, 38, 300)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])[:, None]
    got = linear(x, torch.ones(1, 1), None, activation, frozen=True)
    with np.errstate(all="ignore"):
        want = oracle.ACTIVATIONS[activation](oracle.wide(x))
    oracle.assert_matches(got, want, FLOAT, tolerance=4e-7)
    assert got[-3] == want[-3].item()
    far = x < -110
    assert torch.equal(
        got[far].nan_to_num() == 0, torch.tensor(want)[far].float().nan_to_num() == 0
    )


@pytest.mark.parametrize("dtype", [BRAIN, HALF])
def test_results_are_rounded_as_pytorch_rounds(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    weight = torch.tensor([[1.0], [1.5], [3.0], [0.3]], dtype=dtype)
    want = (x.float() * weight.float().T).to(dtype)
    got = linear(x, weight, frozen=True)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [FLOAT, torch.int8])
@given(*(st.integers(1, n) for n in (9000, 60000, 20000, 200)), st.booleans())
def test_no_block_outgrows_its_scratch_space(target, dtype, rows, features, depth, team, gated):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: team)
        plan = product.blocking(target, rows, features, depth, gated, dtype)
    tiles, panels = -(-rows // 6), -(-features * (1 + gated) // target.width)
    assert 1 <= plan["down"] <= tiles and 1 <= plan["across"] <= panels
    assert -(-tiles // plan["down"]) * 6 <= product.MAX_ROWS
    assert -(-panels // plan["across"]) * target.width <= product.MAX_COLUMNS
    assert plan["step"] * dtype.itemsize <= product.MAX_DEPTH * 4
