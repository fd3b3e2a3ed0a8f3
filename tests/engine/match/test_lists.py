"""Lists, subscripts, operator variables, conditions on the graph, params and waivers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import rewrite
from tests.acceptance.cases import Net
from tests.engine.support import calls, optimized, refusals, rule

EVERY_COS = "[cos(x) for x in xs]", "unbind(sin(stack(xs) + pi / 2))", "xs: [T[*S]]"


def fires(rules, function, *inputs, **options):
    return len(optimized(function, *inputs, rules=rules, **options).report.applied)


@pytest.mark.parametrize(("count", "name"), [(2, "merge_pair"), (3, "merge_qkv"), (6, "merge_qkv")])
def test_any_number_of_projections_merge(count, name):
    layers = nn.ModuleList(nn.Linear(8, 3 + at, bias=at != 1) for at in range(count))
    model = Net(lambda m, x: [layer(x).cos() for layer in m.layers], layers=layers)
    result = optimized(model, randn(2, 5, 8), freeze=True)
    assert result.report.counts == {name: 1} and calls(result.module).count("linear") == 1


def test_a_product_with_its_bias_apart_counts_once():
    model = Net(
        lambda m, x: [x @ f.weight.T + f.bias for f in (m.a, m.b)],
        a=nn.Linear(8, 4),
        b=nn.Linear(8, 4),
    )
    assert optimized(model, randn(2, 5, 8), freeze=True).report.counts == {"merge_pair": 1}


def test_a_group_leaves_out_what_cannot_join():
    def function(a, b, c):
        return a.cos(), (b.cos() + 1).cos(), c.cos(), c[0].cos()

    result = optimized(function, *randn(3, 4, 4), rules=rule(*EVERY_COS))
    assert result.report.applied and 1 <= calls(result.module).count("cos") <= 2


def test_a_group_that_is_declined_stops_short():
    rules = rule(*EVERY_COS, more="require len(xs) <= 3")
    assert fires(rules, lambda *xs: [x.cos() for x in xs], *randn(6, 4)) == 2


@pytest.mark.parametrize(
    ("written", "function"),
    [
        ("x[:, :n]", lambda x: x[:, :2]),
        ("x[..., n:]", lambda x: x[..., 2:]),
        ("x[n]", lambda x: x[1]),
        ("x[None, 1:, ..., n, ::2]", lambda x: x[None, 1:, ..., 1, ::2]),
        ("x[..., :n, None]", lambda x: x[..., :3, None]),
    ],
)
def test_a_subscript_means_what_it_does_in_python(written, function):
    rules = rule(f"exp({written})", f"cosh({written}) + sinh({written})", "x: T[...], n: Int")
    assert fires(rules, lambda x: function(x).exp(), randn(3, 4, 5)) == 1
    assert fires(rules, lambda x: x[:, 1:3:2].exp(), randn(3, 4, 5)) == 0


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_in_a_slice_an_axis_counts_from_the_front(axis):
    rules = rule("sum(x, [d])", "sum(x, [d], True).reshape(*S[:d], *S[d + 1:])", "x: T[*S], d: Int")
    assert fires(rules, lambda x: x.sum(axis), randn(2, 3, 4)) == 1


def test_a_run_of_results_and_a_loop_over_numbers():
    rules = rule("cat(split(x, n)[1:])", "x[n:]", "x: T[...], n: Int")
    assert fires(rules, lambda x: torch.cat(x.split(2)[1:]).cos(), randn(6)) == 1
    assert fires(rules, lambda x: torch.cat(x.split(2)[:2]).cos(), randn(6)) == 0
    rules = rule("stack([x[i] for i in range(N)])", "x", "x: T[N, _]")
    assert fires(rules, lambda x: torch.stack([x[0], x[1], x[2]]), randn(3, 2)) == 1
    assert fires(rules, lambda x: torch.stack([x[0], x[2], x[1]]), randn(3, 2)) == 0


@pytest.mark.parametrize(
    ("kind", "function", "count"),
    [
        ("Pointwise", lambda x: x.clamp(0, 1), 1),
        ("Pointwise", lambda x: x.exp().cos(), 0),
        ("Chain", lambda x: (x.exp() * 3).cos(), 1),
        ("Chain", lambda x: x.exp() + x, 0),
        ("Region", lambda x: x.exp() + x, 1),
        ("Region", lambda x: x.exp().cumsum(0), 0),
        ("Chain", lambda x: x * torch.rand_like(x), 0),
    ],
)
def test_an_operator_variable_takes_its_class_only(kind, function, count):
    rules = rule("flip(f(flip(x, [0])), [0])", "f(x)", f"f: {kind}, x: T[...]")
    assert fires(rules, lambda x: function(x.flip(0)).flip(0), randn(4, 3)) == count


def test_one_variable_is_one_function():
    rules = rule("cat([f(x), f(y)])", "f(cat([x, y]))", "f: Pointwise, x: T[N], y: T[N]")
    assert fires(rules, lambda x, y: torch.cat([x * 2, y * 2]), randn(3), randn(3)) == 1
    assert fires(rules, lambda x, y: torch.cat([x * 2, y * 3]), randn(3), randn(3)) == 0


@pytest.mark.parametrize(
    ("condition", "yes", "no"),
    [
        ("len(users(x)) == 1", lambda x: x.exp(), lambda x: x.exp() + x),
        ('"sin" in [u.name for u in users(x)]', lambda x: x.exp() + x.sin(), lambda x: x.exp()),
        ("x.is_contiguous()", lambda x: x.exp(), lambda x: x.mT.exp()),
        ("x.stride(1) == 1", lambda x: x.transpose(1, 3).exp(), lambda x: x.exp()),
        (
            "x.is_contiguous(channels_last)",
            lambda x: x.contiguous(memory_format=torch.channels_last).exp(),
            lambda x: x.exp(),
        ),
        ("not matches(x, _ * 2)", lambda x: (x * 3).exp(), lambda x: (x * 2).exp()),
        ("only_value(x) == 1", lambda x: torch.ones(3).exp(), lambda x: x.exp()),
        ("least(x) >= 0", lambda x: torch.arange(3.0).exp(), lambda x: torch.arange(-1.0, 3).exp()),
        ("elements(x) == [0, 1]", lambda x: torch.arange(2.0).exp(), lambda x: torch.ones(2).exp()),
    ],
)
def test_a_condition_can_ask_about_the_graph(condition, yes, no):
    rules = rule("exp(x)", "cosh(x) + sinh(x)", more=f"require {condition}")
    assert [fires(rules, function, randn(2, 3, 4, 5) / 4) for function in (yes, no)] == [1, 0]


def test_a_step_of_the_match_may_be_given_to_a_pattern_in_a_condition():
    rules = rewrite.parse("""
pattern doubled(y):
    case y * 2

@waive(shared, "the other operand reads it too")
rule r(x: T[N], other: T[N]):
    match:
        y = exp(x)
        return y + other
    require matches(other, doubled(y))
    replace: return exp(x) * 3
""")
    assert fires(rules, lambda x: (y := x.exp()) + y * 2, randn(3)) == 1
    assert fires(rules, lambda x: x.exp() + x.sin() * 2, randn(3)) == 0


def test_the_caller_sets_a_param(tmp_path):
    path = tmp_path / "mine.rules"
    path.write_text(
        "param n: Int\nrule r(x: T[n]):\n    match: return x + x\n    replace: return x * 2\n"
    )
    assert [
        fires(rewrite.load(path, params={"n": n}), lambda x: x + x, randn(3)) for n in (3, 4)
    ] == [1, 0]
    for params, complaint in (({}, "has no value"), ({"n": "3"}, "takes Int")):
        with pytest.raises(rewrite.RuleError, match=complaint):
            rewrite.load(path, params=params)
    with pytest.raises(ValueError, match="no `param m`"):
        rewrite.load(path, params={"n": 1, "m": 2})


def waived(kind, match, replace):
    text = f"rule r(x: T[...]):\n    match: return {match}\n    replace: return {replace}"
    return rewrite.parse(text), rewrite.parse(f'@waive({kind}, "as agreed")\n{text}')


def test_a_shared_value_stays_only_with_a_waiver_and_the_report_says_so():
    strict, lenient = waived("shared", "log(exp(x))", "x + 0")

    def function(x):
        return (y := x.exp()).log() + y + x.sin().exp().log()

    assert refusals(optimized(function, randn(3), rules=strict).report) == {"shared"}
    report = optimized(function, randn(3), rules=lenient).report
    assert [done.waivers for done in report.applied] == [(("shared", "as agreed"),), ()]
    assert "r, 1 of 2 rewrites, shared: as agreed" in str(report)


def test_draws_are_replaced_only_with_a_waiver_and_keep_their_order():
    strict, lenient = waived("random", "dropout(x, 0.5, True) * 2", "dropout(x + x, 0.5, True)")

    def crossed(x):
        first, noise = F.dropout(x), torch.rand(9)
        return first * 2, noise

    assert refusals(optimized(lambda x: F.dropout(x) * 2, randn(9), rules=strict).report) == {
        "effect"
    }
    assert fires(lenient, lambda x: F.dropout(x) * 2, randn(9)) == 1
    assert refusals(optimized(crossed, randn(9), rules=lenient).report) == {"effect"}


@pytest.mark.parametrize(
    ("use", "count"), [(lambda y: y.sin(), 1), (lambda y: y, 0), (lambda y: y.mul_(2).sin(), 0)]
)
def test_a_result_with_gaps_is_replaced_where_nothing_can_tell(use, count):
    rules = rule("cat([x, y], 1)[:, :N]", "x", "x: T[M, N], y: T[M, _]")
    assert (
        fires(rules, lambda a, b: use(torch.cat([a, b], 1)[:, :4]), randn(3, 4), randn(3, 5))
        == count
    )
