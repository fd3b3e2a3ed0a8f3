"""Attention with a sink, or with a tensor that multiplies its scores or its weights."""

from math import inf, nan

import pytest
import torch
from torch import randn

import rewrite
from tests.acceptance.cases import Plain
from tests.acceptance.check import compare, count_ops
from tests.engine.support import optimized


def sink(s, m, keep):
    joined = torch.cat([s, m[..., :1].expand(*s.shape[:-1], 1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1]


def in_other_batches(s, m, keep):
    return (s.flatten(0, 1).softmax(-1).view_as(s) * m).flatten(0, 1).view_as(s)


WEIGHTS = {
    "sink": sink,
    "masked sink": lambda s, m, keep: sink(s.masked_fill(~keep, -inf), m, keep),
    "multiplied mask": lambda s, m, keep: (s * keep + -1e4 * ~keep).softmax(-1),
    "multiplied scores": lambda s, m, keep: (s * m).softmax(-1),
    "temperature after bias": lambda s, m, keep: ((s + m) / (m[..., :1].abs() + 1)).softmax(-1),
    "factor after bias": lambda s, m, keep: ((s + m) * m).softmax(-1),
    "hidden twice": lambda s, m, keep: s.masked_fill(~keep, -inf).softmax(-1).masked_fill(~keep, 0),
    "filled and hidden": lambda s, m, keep: (
        (s.masked_fill(~keep, -1e4) + m).softmax(-1).where(keep, 0)
    ),
    "hidden after only": lambda s, m, keep: s.softmax(-1).masked_fill(~keep, 0),
    "multiplied weights": lambda s, m, keep: s.softmax(-1) * m,
    "head mask": lambda s, m, keep: s.softmax(-1) * m[:, :1, :1],
    "scaled weights": lambda s, m, keep: s.softmax(-1) / 3,
    "other batches": in_other_batches,
}


def inputs(queries=5, keys=7):
    keep = torch.rand(2, 1, queries, keys) < 0.6
    keep[0, 0, 1] = False
    return (
        randn(2, 3, queries, 8),
        randn(2, 3, keys, 8),
        randn(2, 3, keys, 4),
        randn(3, queries, keys),
        keep,
    )


def model_of(name):
    return Plain(lambda q, k, v, m, keep: WEIGHTS[name](q @ k.mT / 3, m, keep) @ v)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("form", ["export", "core"])
@torch.no_grad()
def test_it_is_fused_and_agrees_on_any_data(name, form, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")  # the kernels have tests of their own
    model, program = model_of(name), torch.export.export(model_of(name), inputs())
    result = rewrite.optimize(program.run_decompositions() if form == "core" else program)
    assert result.report.counts["attention"] == 1 and not count_ops(result.module, "softmax")
    for place in range(4):
        for special in (0.0, nan, inf, -inf):
            args = inputs()
            args[place][0, 1, 1] = special
            assert compare(model, result.module, args) == []


@pytest.mark.parametrize("name", ["masked sink", "multiplied mask", "hidden twice", "head mask"])
def test_lengths_may_be_dynamic_and_gradients_agree(name):
    free = torch.export.Dim.DYNAMIC
    sizes = {2: free}, {2: free}, {2: free}, {1: free, 2: free}, {2: free, 3: free}
    result = rewrite.optimize(model_of(name), inputs(), dynamic_shapes=(sizes,))
    assert result.report.counts["attention"] == 1
    *floats, keep = inputs(9, 20)
    floats = [x.requires_grad_() for x in floats]
    got, want = (
        torch.autograd.grad(run(*floats, keep).square().sum(), floats, materialize_grads=True)
        for run in (result.module, model_of(name))
    )
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (e := ((s := q @ k.mT) - s.amax(-1, True)).exp()) @ v / e.sum(-1, True),
        lambda q, k, v: (q @ k.mT).softmax(-1).bfloat16() @ v.bfloat16(),
    ],
    ids=["division last", "narrower values"],
)
@torch.no_grad()
def test_other_ends(function):
    result = rewrite.optimize(Plain(function), inputs()[:3])
    assert result.report.counts["attention"] == 1
    assert compare(Plain(function), result.module, inputs()[:3]) == []


@torch.no_grad()
def test_a_scale_may_come_from_a_dynamic_size():
    model = Plain(lambda q, k, v: (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v)
    sizes = ({3: torch.export.Dim.DYNAMIC},) * 3
    result = rewrite.optimize(model, tuple(randn(3, 2, 3, 5, 8)), dynamic_shapes=(sizes,))
    assert result.report.counts["attention"] == 1
    assert compare(model, result.module, tuple(randn(3, 2, 3, 5, 20))) == []


@pytest.mark.parametrize(
    "weights",
    [
        lambda s, sink: torch.cat([sink, s], -1).softmax(-1)[..., 1:],
        lambda s, sink: torch.nn.functional.pad(s, (0, 1)).softmax(-1)[..., :-1],
        lambda s, sink: torch.nn.functional.pad(s, (0, 1), value=2.0).softmax(-1)[..., :-1],
    ],
)
def test_a_sink_may_come_first_or_be_padding(weights):
    q, sink = torch.randn(2, 2, 5, 4), torch.randn(2, 2, 5, 1)
    result = optimized(lambda q, sink: weights(q @ q.mT, sink) @ q, q, sink)
    assert result.report.counts == {"attention": 1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_mask_swallows_the_scores_of_queries_that_were_wider(dtype):
    def attend(q, v, mask):
        return (q.to(dtype) @ q.to(dtype).mT / 4 + mask).float().softmax(-1).to(dtype) @ v

    mask = torch.full((5, 5), torch.finfo(dtype).min, dtype=dtype).triu()
    inputs = randn(2, 2, 5, 16), randn(2, 2, 5, 16, dtype=dtype), mask
    program = torch.export.export(Plain(attend), inputs).run_decompositions()
    result = rewrite.optimize(program)
    assert result.report.counts["attention"] == 1
    torch.testing.assert_close(result.module(*inputs), attend(*inputs), atol=0.05, rtol=0.05)
