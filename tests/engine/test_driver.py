import gc

import pytest
import torch
from torch import nn, randn

import rewrite
from rewrite.engine import driver
from tests.acceptance.check import count_ops
from tests.engine.support import attention, calls, optimized, rule, traced


def test_the_result_of_one_rule_is_matched_by_the_next():
    rules = rule("square(x) + 1", "hypot(x, ones_like(x)) ** 2", name="second")
    rules += rule("x * x", "square(x)", name="first")
    result = optimized(lambda x: x * x + 1, randn(3), rules=rules)
    assert result.report.counts == {"first": 1, "second": 1}


def test_a_match_is_tried_again_when_its_other_user_goes():
    rules = rule("log(exp(x))", "x", name="late")
    rules += rule("ones_like(exp(x))", "ones_like(x)", name="frees")
    rules += rule("ones_like(y) + x", "x + 1", "x: T[N], y: T[N]", name="early")

    def program(x):
        y = x.exp()
        return torch.ones_like(y) + x, y.log()

    assert optimized(program, randn(3), rules=rules).report.counts == {"early": 1, "late": 1}


def test_a_later_stage_waits_for_the_earlier_one():
    text = """
@stage({})
rule outer(x: T[...]):
    match: return exp(-x)
    replace: return reciprocal(exp(x))
rule inner(x: T[...]):
    match: return -(-x)
    replace: return x
"""
    for stage, first in ((0, "outer"), (1, "inner")):
        rules = rewrite.parse(text.format(stage))
        assert (
            first in optimized(lambda x: x.neg().neg().exp(), randn(3), rules=rules).report.counts
        )


@pytest.mark.parametrize(
    "rules, names",
    [
        (lambda: rule("x * 2", "x + x", name="a") + rule("x + x", "x * 2", name="b"), ["a", "b"]),
        (lambda: rule("x * 2", "(x * 2).abs().abs()", name="grows"), ["grows"]),
    ],
)
def test_rules_that_never_end_are_named(rules, names):
    module, x = traced(lambda x: x * 2, randn(3)), torch.rand(3)
    with pytest.raises(rewrite.RuleError) as caught:
        rewrite.apply(module, rules())
    assert caught.value.code == "endless-rewrite"
    assert all(f"`{name}`" in caught.value.message for name in names)
    assert torch.equal(module(x), x * 2)
    assert gc.isenabled() and torch.is_grad_enabled()


def test_a_long_chain_of_useful_rewrites_is_not_endless():
    def halved(x):
        for _ in range(3 * driver.MAX_GENERATIONS):
            x = x * 1.001
        return x

    rules = rule("x * a * b", "x * (a * b)", "x: T[...], a: Scalar, b: Scalar")
    module = traced(halved, randn(3))
    rewrite.apply(module, rules)
    assert calls(module) == ["mul"]


def test_rules_whose_operators_are_absent_are_never_tried(monkeypatch):
    tried, try_rule = [], driver.try_rule
    monkeypatch.setattr(
        driver, "try_rule", lambda m, *rest: tried.append(m.rule) or try_rule(m, *rest)
    )
    rules = rule("exp(tanh(x))", "x", name="absent") + rule("exp(x * 2.5)", "x", name="number")
    rules += rule("exp(x * 0.5)", "sqrt(exp(x))", name="present")
    optimized(lambda x: (x * 0.5).exp().tanh(), randn(3), rules=rules)
    assert {rule.name for rule in tried} == {"present"}


def test_the_same_model_gives_the_same_graph():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    program = torch.export.export(layer, (randn(2, 5, 16),)).run_decompositions()
    first, second = (rewrite.optimize(program, freeze=True) for _ in range(2))
    assert first.report.applied
    assert first.module.code == second.module.code


def test_a_graph_in_which_nothing_matches_is_left_as_it_is():
    module = traced(lambda x: (x.sin(), x.cos())[1], randn(3))
    code = module.code
    assert str(rewrite.apply(module)) == "no rule fired"
    assert module.code == code


def test_apply_takes_the_module_of_an_exported_program():
    class Model(nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v)

    inputs = randn(2, 5, 8), randn(2, 7, 8), randn(2, 7, 8)
    module = torch.export.export(Model(), inputs).module()
    assert rewrite.apply(module).counts == {"attention": 1}
    torch.testing.assert_close(module(*inputs), attention(*inputs))


QKV = randn(2, 5, 8), randn(2, 5, 8), randn(2, 5, 8)


def test_both_branches_of_a_cond_are_rewritten():
    def program(flag, q, k, v):
        return torch.cond(flag, attention, lambda q, k, v: attention(k, q, v) * 2, (q, k, v))

    for flag in (True, False):
        result = optimized(program, torch.tensor(flag), *QKV)
        assert result.report.counts["attention"] == 2


def test_the_body_of_a_loop_is_rewritten():
    def program(q, k, v):
        def step(count, q):
            return count + 1, attention(q, k, v)

        return torch.while_loop(lambda count, q: count < 3, step, (torch.tensor(0), q))[1]

    assert optimized(program, *QKV).report.counts["attention"] == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_no_grad_region_is_rewritten_and_still_has_no_gradient(freeze):
    def program(q, k, v):
        with torch.no_grad():
            y = attention(q, k, v)
        return y

    result = optimized(program, *QKV, freeze=freeze)
    assert result.report.counts["attention"] == 1
    assert freeze or not result.module(*(x.clone().requires_grad_() for x in QKV)).requires_grad


def test_an_autocast_region_is_rewritten_too():
    def program(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            y = attention(q, k, v)
        return attention(y.float(), k, v)

    result = optimized(program, *QKV, tolerance=3e-2)  # the region rounds to bfloat16
    assert (result.report.counts["attention"], count_ops(result.module, "softmax")) == (2, 0)


def test_the_callers_program_keeps_its_subgraphs():
    class Model(nn.Module):
        def forward(self, flag, q, k, v):
            return torch.cond(flag, attention, attention, (q, k, v))

    program = torch.export.export(Model(), (torch.tensor(True), *QKV))
    assert rewrite.optimize(program).report.counts["attention"] == 2
    assert count_ops(program.graph_module, "softmax") == 2
