"""A rule that allows rounding matches by meaning: in any axis order, bracketing or formula."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import rewrite
from tests.acceptance.cases import Net, trained
from tests.engine.support import calls, optimized, rule, traced

THREE = "x: T[...], y: T[...], z: T[...]"


def fires(rules, model, *inputs, **options):
    return sum(optimized(model, *inputs, rules=rules, **options).report.counts.values())


@pytest.mark.parametrize("numerics", ["rounding", "exact", "signed_zero"])
@pytest.mark.parametrize(
    ("match", "replace", "model"),
    [
        ("log(softmax(x, -1))", "log_softmax(x, -1)", lambda x: x.softmax(0).log()),
        ("log(softmax(x, -1))", "log_softmax(x, -1)", lambda x: x.softmax(-1).mT.log()),
        ("x * (2 * cos(x))", "cos(x) * x * 2", lambda x: (x * x.cos()) * 2),
        ("x * sigmoid(x)", "silu(x)", lambda x: x / (1 + (-x).exp())),
    ],
    ids=["axis", "view", "brackets", "formula"],
)
def test_only_a_rule_that_allows_rounding_is_read_another_way(match, replace, model, numerics):
    rules = rule(match, replace, numerics=numerics)
    assert fires(rules, model, randn(2, 3, 4)) == (numerics == "rounding")


def test_where_nothing_fires_the_graph_stays_as_it_was():
    module = traced(lambda x: (x.softmax(0).mT * (x.mT * x.mT.cos())).exp(), randn(2, 3, 4))
    before = module.code
    assert not rewrite.apply(module).applied and module.code == before


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: v.mT @ (q @ k.mT / 3).softmax(-1).mT,
        lambda q, k, v: (k @ q.mT / 3).softmax(-2).mT @ v,
        lambda q, k, v: v.mT @ (k @ q.mT).masked_fill(k[..., :1] > 1, -1e4).softmax(-2),
        lambda q, k, v: torch.einsum(
            "kbq,bkf->fbq", torch.einsum("bqe,bke->kbq", q, k).softmax(0), v
        ),
        lambda q, k, v: ((q @ k.mT).view(2, 5, 2, 3) + q[..., :2, None]).flatten(2).softmax(-1) @ v,
        lambda q, k, v: (k @ q[:, 0, :, None]).squeeze(2).softmax(1).unsqueeze(1) @ v,
        lambda q, k, v: ((q @ k.mT).masked_fill(k.mT[:, :1] > 1, -1e9) / 3).softmax(-1) @ v,
    ],
)
def test_attention_fuses_in_any_order_of_axes(attend):
    result = optimized(attend, randn(2, 5, 8), randn(2, 6, 8), randn(2, 6, 4))
    assert result.report.counts["attention"] == 1


def test_attention_with_its_channels_first_takes_other_sizes():
    def attend(q, k, v):
        return v @ (q.mT @ k / 3).softmax(-1).mT

    pixels = {2: torch.export.Dim("pixels", min=1)}
    result = optimized(attend, *randn(3, 2, 8, 5).clone().unbind(), dynamic_shapes=((pixels,) * 3,))
    assert result.report.counts["attention"] == 1
    for size in (1, 9):
        inputs = [randn(2, 8, size) for _ in range(3)]
        torch.testing.assert_close(result.module(*inputs), attend(*inputs))


@pytest.mark.parametrize("axes", [(0,), (1,), (-1,), (2, 3), (1, 3), (1, 2, 3)], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("centred", [False, True])
def test_a_norm_fuses_over_any_axes(axes, batch, centred):
    x = randn(batch + (0 in axes or len(axes) == 3), 3, 4, 5)
    gain = randn([size if at in axes or at - 4 in axes else 1 for at, size in enumerate(x.shape)])

    def norm(x, gain):
        x = x - x.mean(axes, keepdim=True) if centred else x
        return x * (gain * (x.pow(2).mean(axes, keepdim=True) + 1e-5).rsqrt())

    names = calls(optimized(norm, x, gain).module)
    assert ("layer_norm" if centred else "rms_norm") in names and "mean" not in names


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (lambda x, y, z: x * (y.cos() / z), 1),
        (lambda x, y, z: y.cos() / (z / x), 1),
        (lambda x, y, z: x / z * y.cos(), 1),
        (lambda x, y, z: (x * x.sin()) * (y.cos() / z), 1),
        (lambda x, y, z: x / (y.cos() / z), 0),
        (lambda x, y, z: x * (y.cos() + z), 0),
        (lambda x, y, z: x * (w := y.cos() / z) + w, 0),
        (lambda x, y, z: x.double() * (y.cos() / z), 0),
    ],
)
def test_a_product_matches_in_any_brackets(model, count):
    rules = rule("x * cos(y) / z", "x / z * sin(y + pi / 2)", THREE)
    assert fires(rules, model, *(torch.rand(3, 4) + 1)) == count


def test_a_sum_matches_in_any_brackets_and_keeps_its_signs():
    rules = rule("x + cos(y) - z", "x - z + sin(y + pi / 2)", THREE)
    assert fires(rules, lambda x, y, z: x - (z - y.cos()), *randn(3, 4)) == 1
    assert fires(rules, lambda x, y, z: x - (z + y.cos()), *randn(3, 4)) == 0


def test_a_variable_never_stands_for_arithmetic_that_the_model_does_not_do():
    rules = rule("x + cos(y)", "x + sin(y + pi / 2)", "x: T[3, 3], y: T[...]")
    assert fires(rules, lambda a, b, y: (a + y.cos()) + b, randn(3, 1), randn(3), randn(3)) == 0


def test_brackets_never_move_among_integers():
    rules = rule("x * abs(y) / z", "x / z * abs(y)", "x, y, z")
    inputs = torch.randint(1, 9, (3, 4))
    assert fires(rules, lambda x, y, z: x * (y.abs() / z), *inputs) == 0


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        (lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2)), "gelu"),
        (lambda x: (x + x * torch.erf(x / math.sqrt(2))) / 2, "gelu"),
        (lambda x: x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid(), "gelu_tanh"),
        (lambda x: x * (1 / (1 + (-x).exp())), "silu"),
        (lambda x: x * (1 + (x / 2).tanh()) / 2, "silu"),
        (lambda x: (y := x.cos() * 3) * (1 / (1 + (-y).exp())), "silu"),
        (lambda x: x * (1 / (1.001 + (-x).exp())), None),
        (lambda x: (x + 1e-12) * (1 / (1 + (-x).exp())), None),
        (lambda x: x.clamp(max=1e30) * (1 / (1 + (-x).exp())), None),
        (lambda x: x * x.exp() / (1 + x.exp()), None),  # it is NaN where SiLU is not
    ],
)
def test_a_function_is_known_by_its_values(formula, name):
    assert list(optimized(formula, randn(4, 8)).report.counts) == [name] * bool(name)


def test_a_constant_that_is_only_near_is_not_enough_in_float64():
    rules = rule("tanh(x * 0.1)", "tanh(x / 10)")
    near = float(torch.tensor(0.1))
    for dtype, count in (torch.float32, 1), (torch.float64, 0):
        assert fires(rules, lambda x: (x * near).tanh(), randn(4, dtype=dtype)) == count


def test_a_rule_that_moves_an_axis_does_not_feed_itself():
    rules = rule("log(softmax(x, -1))", "log(softmax(x.mT, -2)).mT")
    assert fires(rules, lambda x: x.softmax(-1).log(), randn(3, 4)) == 1


@pytest.mark.parametrize(
    ("program", "gone"),
    [
        (lambda m, x: m.fc(x.flatten(0, 1)).view(2, 5, 6).relu(), "relu"),
        (lambda m, x: F.gelu(m.conv(x.mT).mT), "gelu"),
        (lambda m, x: m.bn(m.fc(x).flatten(0, 1)), "batch_norm"),
        (lambda m, x: m.bn(m.fc(x).mT), "batch_norm"),
        (lambda m, x: m.bn(m.conv(x.mT)[..., :-2]), "batch_norm"),
        (lambda m, x: m.fc(m.before(x[0])), "batch_norm"),
        (lambda m, x: (y := m.fc(x)) * F.relu6(y + 3) / 6, "relu6"),
        (lambda m, x: (y := m.fc(x)) / (1 + (-1.702 * y).exp()), "exp"),
        (lambda m, x: F.hardswish(m.conv(x.mT)), "hardswish"),
        (lambda m, x: (pair := m.fc(x).chunk(2, -1))[0].sigmoid() * pair[1], "sigmoid"),
    ],
)
def test_a_layer_takes_in_what_follows_it(program, gone):
    norms = dict(bn=trained(nn.BatchNorm1d(6)), before=trained(nn.BatchNorm1d(8)))
    model = Net(program, fc=nn.Linear(8, 6), conv=nn.Conv1d(8, 6, 3, padding=2), **norms)
    assert gone not in calls(optimized(model.eval(), randn(2, 5, 8), freeze=True).module)


def test_projections_merge_although_each_has_a_view_of_its_own():
    def project(m, x):
        return [(x.view(10, 8) @ layer.weight.T).view(2, 5, 6) for layer in (m.q, m.k, m.v)]

    model = Net(project, **{name: nn.Linear(8, 6) for name in "qkv"})
    assert optimized(model, randn(2, 5, 8), freeze=True).report.counts["merge_qkv"] == 1


def _pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def _halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _complex(x, cos, sin):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)


@pytest.mark.parametrize("rotate", [_pairs, _halves, _complex])
def test_rotary_fuses_from_tables_with_an_entry_for_each_pair(rotate):
    result = optimized(rotate, randn(2, 5, 8), randn(5, 4), randn(5, 4))
    assert dict(result.report.counts) == {"rotary": 1}


def test_formulas_that_differ_in_the_sign_of_a_zero_are_told_apart():
    rules = rule("x / (1 + abs(x))", "x * reciprocal(abs(x) + 1)")
    assert fires(rules, lambda x: x / (1 + x.copysign(0.0)), randn(5)) == 1
    assert fires(rules, lambda x: x / (1 + x.copysign(-0.0)), randn(5)) == 0


@pytest.mark.parametrize(("dtype", "count"), [(torch.int64, 1), (torch.int8, 0)])
@pytest.mark.parametrize(
    ("shape", "total"),
    [("1", lambda a, b: a.expand(3) + b.expand(3)), ("", lambda a, b: (a + b).view(()))],
)
def test_an_operand_keeps_a_rank_that_decides_a_dtype(shape, total, dtype, count):
    """Of two integers, the one of rank 0 does not widen the other. In int8 the sum wraps."""
    params = f"x: T[N], a: Tensor[{shape}], b: Tensor[]"
    rules = rule("x * (a + b)", "addcmul(x - x, x, (a + b).to(T))", params)
    inputs = randn(3), torch.tensor([100], dtype=dtype), torch.tensor(100)
    assert fires(rules, lambda x, a, b: x * total(a, b), *inputs) == count
