"""`flex_attention` is fused where it is plain attention, and gives eager mode's values always."""

import io

import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing import assert_close

import rewrite

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

LENGTH = 24


def causal(b, h, i, j):
    return j <= i


def blocks(mask_mod, batch=1):
    return create_block_mask(mask_mod, batch, 1, LENGTH, LENGTH, device="cpu")


class Flex(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.slopes = nn.Parameter(torch.rand(4), requires_grad=False)
        self.register_buffer("lengths", torch.tensor([LENGTH, 7]))
        self.options = options(self)

    def forward(self, q, k, v):
        return flex_attention(q, k, v, **self.options)


def first_block_only():
    """Eager mode reads no blocks, so these hide nothing."""
    counts, columns = torch.ones(1, 1, 3).int(), torch.zeros(1, 1, 3, 3).int()
    return BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=8, mask_mod=causal)


FUSED = {
    "plain": lambda m: dict(scale=0.3),
    "causal": lambda m: dict(block_mask=blocks(causal)),
    "hidden rows": lambda m: dict(
        block_mask=blocks(lambda b, h, i, j: (i < m.lengths[b]) & (i - j < 5), 2)
    ),
    "blocks": lambda m: dict(block_mask=first_block_only()),
    "alibi and cap": lambda m: dict(
        score_mod=lambda s, b, h, i, j: 2 * torch.tanh(s / 2) + m.slopes[h] * (j - i),
        block_mask=blocks(causal),
    ),
    "mask in the score": lambda m: dict(
        score_mod=lambda s, b, h, i, j: torch.where(j < i, s, -torch.inf)
    ),
}
LEFT = {
    "statistics": lambda m: dict(block_mask=blocks(causal), return_aux=AuxRequest(lse=True)),
    "other function": lambda m: dict(score_mod=lambda s, b, h, i, j: s.sin()),
}


def inputs(length=LENGTH, dtype=torch.float32):
    return tuple(randn(2, length, 4, 16, dtype=dtype).transpose(1, 2).clone() for _ in "qkv")


def accelerated(model, args, **options):
    rewrite.compile_reports(clear=True)
    got = rewrite.accelerate(model, **options)(*args)
    return got, sum(rewrite.compile_reports(), rewrite.Report())


def optimized(model, args, **options):
    result = rewrite.optimize(model, args, **options)
    return result.module(*args), result.report


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("run", [optimized, accelerated])
@pytest.mark.parametrize("name", [*FUSED, *LEFT])
def test_values_are_those_of_eager_mode(name, run):
    model, args = Flex((FUSED | LEFT)[name]), inputs()
    want = model(*args)
    got, report = run(model, args)
    assert report.counts["attention"] == (name in FUSED)
    assert ("flex_attention" in str(report.programs[0])) == (name in LEFT)
    assert_close(got, want, check_stride=True)


@pytest.mark.parametrize("run", [optimized, accelerated])
def test_shared_heads_in_half_precision(run):
    model = Flex(lambda m: dict(block_mask=blocks(causal), enable_gqa=True))
    q, k, v = inputs(dtype=torch.bfloat16)
    want = model(*(args := (q, k[:, :2], v[:, :2])))
    got, report = run(model, args, freeze=True)
    assert "causal=True" in str(report.programs[0])
    assert "repeat" not in str(report.programs[0])
    assert_close(got, want, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("run", [optimized, accelerated])
def test_under_autocast(run):
    model, args = Flex(FUSED["causal"]), inputs()
    with torch.autocast("cpu"):
        want = model(*args)
        assert_close(run(model, args)[0], want, atol=0.02, rtol=0.02)


def test_a_captured_tensor_may_change():
    model, args = Flex(FUSED["hidden rows"]), inputs()
    fast = rewrite.optimize(model, args).module
    model.lengths[0] = 3
    assert_close(fast(*args), model(*args))


def test_a_mask_that_is_made_in_the_call():
    def attend(q, k, v):
        return flex_attention(q, k, v, block_mask=blocks(causal))

    got, report = optimized(attend, args := inputs())
    assert report.counts["attention"] == 1
    assert_close(got, attend(*args))


def test_inside_a_no_grad_region():
    model, args = Flex(FUSED["causal"]), inputs()

    def attend(*args):
        with torch.no_grad():
            attended = model(*args)
        return attended + 1

    with torch.enable_grad():
        got, report = optimized(attend, args)
    assert report.counts["attention"] == 1
    assert_close(got, attend(*args))


def test_a_saved_program_takes_other_lengths():
    model, sizes = Flex(FUSED["mask in the score"]), {2: Dim("length", max=100)}
    result = rewrite.optimize(model, inputs(), dynamic_shapes=(sizes,) * 3)
    assert result.report.counts["attention"] == 1
    torch.export.save(result.program, file := io.BytesIO())
    assert_close(torch.export.load(file).module()(*(args := inputs(9))), model(*args))


def test_a_captured_weight_gets_no_wrong_gradient():
    """On a CPU, PyTorch has a backward pass for no input but these."""
    model, args = Flex(FUSED["alibi and cap"]), inputs()
    model.slopes.requires_grad_()
    with torch.enable_grad():
        got, report = optimized(model, args)
        (gradient,) = torch.autograd.grad(got.sum(), model.slopes)
        q, k, v = args
        distance = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
        scores = 2 * torch.tanh(q @ k.mT / 8) + model.slopes[:, None, None] * distance
        want = scores.masked_fill(distance > 0, -torch.inf).softmax(-1) @ v
        assert report.counts["attention"] == 1
        assert_close(
            gradient, torch.autograd.grad(want.sum(), model.slopes)[0], atol=1e-3, rtol=1e-4
        )
