"""Eager mode's result, where `torch.compile` by itself gives another."""

import copy
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.modules import module as hooks
from torch.testing import assert_close

import rewrite
from tests.frontends.support import total


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def through_the_back_end(model):
    """Not `torch.compile(model)`, whose wrapper is one more module for a global hook to see."""
    return torch.compile(lambda *args, **kwargs: model(*args, **kwargs), backend="rewrite")


both_ways = pytest.mark.parametrize("speed_up", [rewrite.accelerate, through_the_back_end])
SLOW_WAY = pytest.param(through_the_back_end, marks=pytest.mark.long)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function, self.random = nn.Linear(8, 8), function, random.Random(0)
        self.register_buffer("rows", randn(5, 8))

    def forward(self, *args):
        return self.function(self, *args)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activate, self.idle = nn.Linear(8, 8), nn.GELU(), nn.Identity()

    def forward(self, x):
        return F.softmax(self.idle(self.activate(self.layer(x))), -1) * self.scale

    @property
    def scale(self):
        return 2


def doubled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 2


@both_ways
def test_global_hooks_come_and_go(speed_up):
    plain, x = Block(), randn(3, 8)
    fast, before = speed_up(copy.deepcopy(plain)), plain(x)
    assert_close(fast(x), before)
    with hooks.register_module_forward_hook(lambda module, args, y: y * 2):
        assert_close(fast(x), plain(x))
    with hooks.register_module_forward_pre_hook(lambda module, args: args[0] + 1):
        assert_close(fast(x), plain(x))
    assert_close(fast(x), before)
    assert [report.counts["linear"] for report in rewrite.compile_reports()] == [1]


def test_a_patch_reaches_a_frame_without_a_graph(monkeypatch):
    def forward(model, x):
        x = model.layer(x)
        torch._dynamo.graph_break()
        model.seen = True
        return model.idle(x)

    plain, x = Model(forward), randn(3, 8)
    plain.idle = nn.Identity()
    fast = rewrite.accelerate(copy.deepcopy(plain))
    fast(x), fast(x)
    monkeypatch.setattr(nn.Identity, "forward", doubled(nn.Identity.forward))
    assert_close(fast(x), plain(x))


@pytest.mark.parametrize("speed_up", [rewrite.accelerate, SLOW_WAY])
@pytest.mark.filterwarnings("ignore:.*is patched")
def test_patches_come_and_go(speed_up, monkeypatch):
    plain, x = Block(), randn(3, 8)
    fast, before = speed_up(copy.deepcopy(plain)), plain(x)
    fast(x)
    patches = [
        (nn.Linear, "forward", doubled(nn.Linear.forward)),
        (nn.GELU, "__call__", lambda self, x: x),
        (nn.Module, "__call__", doubled(nn.Module.__call__)),
        (Block, "scale", property(lambda self: 3)),
        (Block.forward, "__code__", (lambda self, x: self.layer(x).relu()).__code__),
        (F, "gelu", doubled(F.gelu)),
        (F, "softmax", doubled(F.softmax)),
        (torch.Tensor, "softmax", doubled(torch.Tensor.softmax)),
        (torch.Tensor, "softmax", torch.Tensor.log_softmax),
    ]
    for patch in patches:
        with monkeypatch.context() as patched:
            patched.setattr(*patch)
            assert not torch.allclose(plain(x), before)
            assert_close(fast(x), plain(x))
        graphs = len(rewrite.compile_reports())
        with rewrite.record_kernels() as calls:
            assert_close(fast(x), before)
        assert calls and len(rewrite.compile_reports()) == graphs


@both_ways
def test_a_weight_that_gets_other_data_in_place_is_followed(speed_up):
    model, x = Model(lambda m, x: m.layer(x).relu() / m.layer.weight.shape[0]), randn(3, 8)
    fast = speed_up(model)
    fast(x), fast(x)
    model.layer.weight.data, model.layer.bias.data = randn(4, 8), randn(4)
    assert_close(fast(x), model.forward(x))


def test_an_environment_variable_that_is_set_later_is_seen(monkeypatch):
    model = Model(lambda m, x: m.layer(x).relu() * (2 if os.getenv("DOUBLE_IT") else 1))
    once = rewrite.accelerate(model)(x := randn(3, 8))
    monkeypatch.setenv("DOUBLE_IT", "1")
    assert_close(model(x), once * 2)
    assert total().counts["linear"] == 2


DRAWS = {
    "unused": lambda m, x: (F.dropout(x), torch.rand([]), F.dropout(m.layer(x).relu()))[2],
    "unused beside a write": lambda m, x: (torch.randn_like(x), x.add_(m.layer(x).relu()))[1],
    "numpy": lambda m, x: m.layer(x).relu() + torch.from_numpy(np.random.randn(8)).float(),
    "numpy's dtype": lambda m, x: torch.from_numpy(
        np.sqrt((m.layer(x).relu() * 9).short().numpy())
    ),
    "numpy on a size": lambda m, x: m.layer(x).relu() / np.sqrt(x.shape[1]),
    "numpy on integers": lambda m, x: (m.layer(x).relu() > 0).long() * np.sqrt(2),
    "into a view": lambda m, x: F.dropout(m.layer(x).relu().t(), inplace=True),
    "own generator": lambda m, x: m.layer(x).relu() * m.random.random(),
}


@pytest.mark.parametrize(
    ("name", "speed_up"),
    [*((name, rewrite.accelerate) for name in DRAWS), ("numpy", through_the_back_end)],
)
def test_random_draws_and_numpy(name, speed_up):
    plain, results = Model(DRAWS[name]), []
    for model in (speed_up(copy.deepcopy(plain)), plain):
        torch.manual_seed(1)
        np.random.seed(1)
        results.append([model(randn(5, 8)), model(randn(5, 8)), randn(1), np.random.rand()])
    assert_close(*results)
    assert bool(total().counts) == (name not in ("into a view", "own generator"))
    assert torch._dynamo.config.trace_numpy


def update(model, written, read):
    written.add_(model.layer(written).relu())
    return read[0], read + model.rows[1]


ARGUMENTS = {
    "apart": lambda model, x: (x[:3], x[3:]),
    "overlapping": lambda model, x: (x[:3], x[2:4]),
    "a buffer": lambda model, x: (model.rows[:3], x[3:]),
    "a weight": lambda model, x: (model.layer.weight.data[:3], x[3:]),
    "two storages": lambda model, x: (x[:3], torch.from_numpy(x.numpy()[1:3])),
}


@pytest.mark.parametrize("calls", [ARGUMENTS, ["overlapping", "apart"]])
def test_a_written_input_that_overlaps_another(calls):
    plain, rows = Model(update), randn(5, 8)
    fast = rewrite.accelerate(copy.deepcopy(plain), freeze=True)
    for name in (*calls, "apart"):
        results = []
        for model in (fast, plain):
            x = rows.clone()
            results.append((model(*ARGUMENTS[name](model, x)), x, model.state_dict()))
        assert_close(*results)
    assert bool(total().counts) == (calls is ARGUMENTS)


def factor(m, x):
    y = m.layer(x).relu()
    try:
        return y + torch.linalg.cholesky(x @ x.T - m.rows[:, :5].exp().diag().diag()).sum()
    except torch.linalg.LinAlgError:
        return y


def look_up(m, x):
    try:
        m.rows[(x[:, 0] < 1).long() * 9]
    except (KeyError, IndexError):
        return -x
    return x


def asserts(m, x):
    try:
        assert x.sum() > 0
    except AssertionError:
        return -x
    return x


def expects_another_error(m, x):
    try:
        return m.layer(x[torch.arange(2)]).relu()
    except KeyError:
        return x


@pytest.mark.parametrize("function", [factor, look_up, asserts, expects_another_error])
def test_the_model_catches_the_errors_that_values_cause(function):
    plain = Model(function)
    fast = rewrite.accelerate(copy.deepcopy(plain))
    for x in (torch.eye(5, 8) * 99 + 1, torch.zeros(5, 8)):
        assert_close(fast(x), plain(x))
    assert bool(total().counts) == (function is expects_another_error)


def test_a_lazy_layer_draws_its_weights_as_in_eager_mode():
    results = []
    for speed_up in (rewrite.accelerate, lambda model: model):
        torch.manual_seed(0)
        model = speed_up(nn.Sequential(nn.LazyLinear(8), nn.ReLU()))
        results.append([model(randn(3, 8)), model(randn(3, 8)), randn(1)])
    assert_close(*results)
    assert total().counts["linear"]


@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize("write", [torch.Tensor.fill_, torch.Tensor.mul_])
def test_a_write_to_a_float64_of_rank_0_is_kept(write, is_buffer):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.tensor(5.0, dtype=torch.float64))

        def forward(self, x, given):
            count = self.count if is_buffer else given
            write(count, 3)
            return count.add_(x) * x

    seen = []
    for model in (Counting(), rewrite.accelerate(Counting())):
        given = torch.tensor(7.0, dtype=torch.float64)
        with torch.no_grad():
            seen.append([model(torch.tensor(2), given) for _ in range(2)] + [given, model.count])
    torch.testing.assert_close(*seen)
