"""Graphs that were traced under autocast, and autocast regions."""

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from tests.acceptance.cases import Net
from tests.engine.support import calls, rule

CLOSE = dict(atol=5e-2, rtol=5e-2)


def layers(m, x):
    return m.b(m.a(x).relu()).sigmoid()


def attention(m, x):
    q = m.a(x)
    return m.b((q @ q.mT / 3).softmax(-1, dtype=torch.float32).to(q.dtype) @ x).relu()


def network(function):
    return Net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("function", "counts"), [(layers, {"linear": 2}), (attention, {"attention": 1, "linear": 1})]
)
@torch.no_grad()
def test_rules_fire_under_autocast(function, counts, freeze):
    model, x = network(function), randn(2, 5, 8)
    with torch.autocast("cpu"):
        result = rewrite.optimize(model, (x,), freeze=freeze)
        assert counts.items() <= result.report.counts.items()
        assert_close(result.module(x), model(x), **CLOSE)


@torch.no_grad()
def test_a_graph_that_does_not_need_autocast_still_runs_without():
    model, x = network(layers), randn(2, 5, 8)
    with torch.autocast("cpu"):
        result = rewrite.optimize(model, (x,), freeze=True)
    assert_close(result.module(x), model(x))


@torch.no_grad()
def test_a_region_is_rewritten():
    def function(m, x):
        with torch.autocast("cpu"):
            y = layers(m, x)
        return y.float() + 1

    model, x = network(function), randn(2, 5, 8)
    result = rewrite.optimize(model, (x,))
    assert result.report.counts == {"linear": 2}
    assert_close(result.module(x), model(x), **CLOSE)


@pytest.mark.parametrize("function", [layers, attention])
@torch.no_grad()
def test_where_nothing_fires_no_cast_is_added(function):
    with torch.autocast("cpu"):
        program = torch.export.export(network(function), (randn(2, 5, 8),))
    result = rewrite.optimize(program, rules=rule("cos(cos(x))", "x + 1")).program
    assert calls(result.graph_module) == calls(program.graph_module)
    assert result.graph.output_node().args[0][0].meta["val"].dtype == torch.bfloat16
