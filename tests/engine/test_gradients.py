"""A rewrite keeps the slope at a corner, and the gradient of each value that is returned."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from tests.acceptance.cases import Net

# Each has the values of a fused activation. With it goes whether it has the same slopes too.
CURVES = {
    "two clamps": (lambda y: y.clamp(min=0).clamp(max=6), False),
    "a clamp and relu": (lambda y: y.clamp(max=6).relu(), False),
    "hardswish by a clamp": (lambda y: y * (y + 3).clamp(0, 6) / 6, False),
    "hardsigmoid by a clamp": (lambda y: (y + 3).clamp(0, 6) / 6, False),
    "hardsigmoid by relu6": (lambda y: F.relu6(y + 3) / 6, True),
    "sigmoid": (lambda y: 1 / (1 + (-y).exp()), True),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_formula_is_read_as_another_only_with_its_slopes_or_without_gradients(name):
    curve, is_same = CURVES[name]
    model, x = Net(lambda m, x: curve(m.a(x)), a=nn.Linear(8, 5)), torch.zeros(2, 3, 8)
    model.a.bias.data = torch.tensor([-3.0, 0.0, 1.0, 3.0, 6.0])
    program = torch.export.export(model, (x,))
    result, frozen = (rewrite.optimize(program, freeze=freeze) for freeze in (False, True))
    assert_close(*(torch.autograd.grad(f(x).sum(), model.a.bias) for f in (result.module, model)))
    assert_close(frozen.module(x), model(x))
    assert (result.report.counts["linear"], frozen.report.counts["linear"]) == (is_same, 1)


def test_the_back_end_reads_by_value_where_it_records_no_gradients():
    model = Net(lambda m, x: CURVES["two clamps"][0](m.a(x)), a=nn.Linear(8, 5))
    x, fast = randn(2, 8), torch.compile(model, backend="rewrite")
    for records in (True, False):
        with torch.set_grad_enabled(records):
            assert_close(fast(x), model(x))
        assert rewrite.compile_reports(clear=True)[-1].counts["linear"] == (not records)


BOUNDS = {
    "clamp": lambda s, mask: s.clamp(min=0) + mask,
    "maximum": lambda s, mask: torch.maximum(s, torch.tensor(0.0)) + mask,
    "minimum": lambda s, mask: torch.minimum(s, torch.tensor(0.0)) + mask,
    "a floor by clamp": lambda s, mask: (s + mask).clamp(min=0),
    "a floor by maximum": lambda s, mask: torch.maximum(s + mask, torch.tensor(0.0)),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_a_score_that_equals_its_bound_has_the_original_slope(name):
    def attend(q, k, v, mask):
        return BOUNDS[name](q @ k.mT, mask).softmax(-1) @ v

    q = torch.zeros(2, 3, 4, requires_grad=True)
    args = q, randn(2, 3, 4), randn(2, 3, 4), torch.zeros(3, 3)
    result = rewrite.optimize(attend, args)
    assert_close(*(torch.autograd.grad(f(*args).sin().sum(), q) for f in (result.module, attend)))
    assert result.report.counts["attention"] == 1


def turned_keys(x):
    keys = x.sin().mT
    return (x @ keys).softmax(-1) @ x, keys


def copied_scores_operand(x):
    keys = x.sin().mT.clone()
    return (x @ keys).softmax(-1) @ x, F.dropout(keys, training=False)


def widened(x):
    wide = x.bfloat16().float()
    return (wide * (wide.square().mean(-1, True) + 1e-6).rsqrt()).bfloat16(), wide


@pytest.mark.parametrize("program", [turned_keys, copied_scores_operand, widened])
def test_a_returned_view_or_cast_has_its_whole_gradient(program):
    x = randn(2, 3, 4, requires_grad=True)
    fast = rewrite.optimize(program, (x,)).module
    found = [torch.autograd.grad(y.sin().sum(), hidden) for y, hidden in (fast(x), program(x))]
    assert_close(*found)
    frozen = rewrite.optimize(program, (x,), freeze=True)
    assert frozen.report.applied
    assert_close(frozen.module(x), program(x))


def test_a_call_that_is_detached_in_place_is_not_merged_with_its_repeat():
    def program(x):
        a, b = x * x.sigmoid(), x * x.sigmoid()
        a.detach_()
        return a * b

    x = randn(4, requires_grad=True)
    result = rewrite.optimize(program, (x,))
    assert result.report.counts == {"silu": 2}
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (result.module, program)))
