"""The built-in rules other than attention, on the ways in which people write each layer."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import rewrite
from tests.acceptance.cases import Net, Plain, trained
from tests.acceptance.check import compare
from tests.engine.support import calls, optimized


def mean(x):
    return x.mean(-1, keepdim=True)


def rotate(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


SPELLINGS = [
    ("gelu", lambda x, w, b: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    ("gelu", lambda x, w, b: x * (torch.erf(x * 0.70711) + 1) / 2),
    ("gelu", lambda x, w, b: x * (0.5 + 0.5 * torch.erf(x / 1.41421))),
    ("gelu_tanh", lambda x, w, b: 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh())),
    ("gelu_tanh", lambda x, w, b: x * 0.5 * (1 + (0.7979 * x * (1 + 0.044715 * x * x)).tanh())),
    ("gelu_tanh", lambda x, w, b: x / 2 * (1 + (0.79788 * x + 0.0356774 * x * x * x).tanh())),
    ("silu", lambda x, w, b: x.sigmoid() * x),
    (
        "rms_norm",
        lambda x, w, b: w * (x.float() * (mean(x.float() ** 2) + 1e-6).rsqrt()).to(x.dtype),
    ),
    ("rms_norm", lambda x, w, b: w * (x * (mean(x.float().pow(2)) + 1e-6).rsqrt()).to(w.dtype)),
    (
        "rms_norm",
        lambda x, w, b: ((y := x.float()) / (mean(y * y) + 1e-5).sqrt() * (1 + w.float())).type_as(
            x
        ),
    ),
    ("rms_norm", lambda x, w, b: w * x * (mean(x.square()) + 1e-5) ** -0.5),
    ("rms_norm", lambda x, w, b: F.rms_norm(x, [8], w, 1e-5)),
    (
        "layer_norm",
        lambda x, w, b: w * ((x - mean(x)) / (mean((x - mean(x)) ** 2) + 1e-5).sqrt()) + b,
    ),
    ("layer_norm", lambda x, w, b: w * (x - mean(x)) / (x.var(-1, False, True) + 1e-5).sqrt() + b),
    ("layer_norm", lambda x, w, b: (x - mean(x)) * (x.var(-1, False, True) + 1e-5).rsqrt()),
    ("add_layer_norm", lambda x, w, b: (F.layer_norm(y := x + x.cos(), [8], w, b), y)),
    ("rotary", lambda x, w, b: x * w + rotate(x) * b),
    (
        "rotary",
        lambda x, w, b: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * b + x * w,
    ),
]


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("rule, spelling", SPELLINGS)
@pytest.mark.parametrize(
    "core, dtype", [(0, torch.float32), (1, torch.float32), (1, torch.bfloat16), (0, torch.float16)]
)
def test_a_written_out_layer_becomes_one_call(rule, spelling, core, dtype):
    inputs = tuple(x.to(dtype) for x in (randn(2, 3, 8), randn(8), randn(8)))
    program = torch.export.export(Plain(spelling), inputs)
    result = rewrite.optimize(program.run_decompositions() if core else program)
    assert result.report.counts[rule] == 1
    assert compare(Plain(spelling), result.module, inputs) == []


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: x * 0.5 * (1 + torch.erf(x / 1.4)),
        lambda x: x * 0.5 * (2 + torch.erf(x / 2**0.5)),
        lambda x: 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x**2)).tanh()),
        lambda x: x * (x * 1.702).sigmoid(),
        lambda x: x * (x.mT.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
        lambda x: x * (x.pow(2).mean(-1) + 1e-6).rsqrt(),
        lambda x: x * (mean(x.bfloat16().float().pow(2)) + 1e-6).rsqrt(),
        lambda x: x * x[0] + x.roll(1, -1) * x[1],
    ],
)
def test_a_lookalike_is_left_alone(near_miss):
    assert not optimized(near_miss, randn(8, 8)).report.applied


def test_a_rotation_the_other_way_is_rotary_too():
    result = optimized(lambda x: x * x[0] - rotate(x) * x[1], randn(8, 8))
    assert result.report.counts == {"rotary": 1}


PRODUCTS = [
    lambda x, w, b: F.linear(x, w, b),
    lambda x, w, b: x @ w.t() + b,
    lambda x, w, b: torch.addmm(b, x.view(-1, 8), w).view(2, 3, 8),
    lambda x, w, b: b + torch.einsum("bld,de->ble", x, w),
]
EPILOGUES = [
    lambda y, r: y.relu(),
    lambda y, r: F.gelu(y) + r,
    lambda y, r: r * F.gelu(y, approximate="tanh"),
    lambda y, r: y * y.sigmoid(),
    lambda y, r: r + F.dropout(y, training=False),
]


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_linear_layer_takes_in_what_follows_it(product, epilogue):
    inputs = randn(2, 3, 8), randn(8, 8), randn(8), randn(2, 3, 8)
    result = optimized(lambda x, w, b, r: epilogue(product(x, w, b), r), *inputs)
    assert [name for name in calls(result.module) if name not in ("transpose", "mT")] == ["linear"]
    assert result.report.counts["linear"] == 1


@pytest.mark.parametrize("width, counts", [(8192, {"wide_linear": 1}), (64, {})])
def test_a_bare_layer_is_replaced_only_if_it_is_as_wide_as_a_vocabulary(width, counts):
    result = optimized(nn.Linear(8, width, bias=False), randn(2, 3, 8))
    assert result.report.counts == counts
    assert "wide_linear" not in {refusal.rule for refusal in result.report.declined}


def test_frozen_projections_merge_whatever_their_widths_and_biases():
    layers = dict(q=nn.Linear(8, 12), k=nn.Linear(8, 4, bias=False), v=nn.Linear(8, 6))
    model = Net(lambda m, x: (m.q(x).cos(), m.k(x).view(-1), m.v(x)), **layers)
    result = optimized(model, randn(2, 3, 8), freeze=True)
    assert calls(result.module).count("linear") == 1
    assert sorted(t.shape[0] for t in result.module.state_dict().values()) == [22, 22]


@pytest.mark.parametrize("freeze, products", [(False, 2), (True, 1)])
def test_a_gated_unit_is_one_product_when_frozen(freeze, products):
    model = Net(lambda m, x: m.up(x) * F.silu(m.gate(x)), gate=nn.Linear(8, 6), up=nn.Linear(8, 6))
    names = calls(optimized(model, randn(3, 8), freeze=freeze).module)
    assert [name for name in names if name != "no_gradient"] == ["linear"] * products


def test_images_stay_channels_last_from_the_first_convolution_to_the_last():
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.Hardtanh(0, 5, inplace=True),
        nn.MaxPool2d(2),
        nn.ZeroPad2d(1),
        nn.Conv2d(4, 4, 3),
    ]
    names = calls(optimized(nn.Sequential(*layers).eval(), randn(2, 3, 10, 10), freeze=True).module)
    assert names == ["conv", "hardtanh_", "max_pool2d", "pad", "conv", "clone", "no_gradient"]


def test_a_users_rule_builds_on_the_built_in_patterns():
    rules = rewrite.parse("""
from builtin import linear, scaled
rule bounded(x: T[*B, K], w: T[N, K], b: T[N] = None, s: Scalar):
    match: return tanh(scaled(linear(x, w, b), s))
    replace: return sigmoid(fused.linear(x, w, b) * (2 * s)) * 2 - 1
""")
    inputs = randn(3, 8), randn(8, 8), randn(8)
    result = optimized(lambda x, w, b: ((x @ w + b) / 4).tanh(), *inputs, rules=rules)
    assert result.report.counts == {"bounded": 1}


def test_a_norm_in_float64_keeps_its_range_and_precision():
    def program(large, shifted):
        x, y = large.double(), shifted.double()
        y = y - mean(y)
        return (x * (mean(x**2) + 1e-6).rsqrt()).float(), (y / (mean(y**2) + 1e-9).sqrt()).float()

    result = optimized(program, randn(3, 8) * 1e20, randn(3, 8) + 1e5)
    assert result.report.counts == {"rms_norm": 1, "layer_norm": 1}


@pytest.mark.parametrize("kernels", ["auto", "library"])
@pytest.mark.parametrize(
    ("layer", "shape", "name"),
    [
        (nn.ConvTranspose2d(4, 6, 4, 2, 1), (2, 4, 5, 7), "conv_transpose"),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 5, 7), "conv_transpose"),
        (nn.ConvTranspose1d(4, 6, 3, 2, 1, 1), (2, 4, 5), "conv_transpose"),
        (nn.ConvTranspose3d(4, 6, 2, 2), (1, 4, 2, 3, 2), "conv_transpose"),
        (trained(nn.GroupNorm(2, 4)), (2, 4, 5, 7), "group_norm"),
        (nn.GroupNorm(2, 4, affine=False), (2, 4), "group_norm"),
        (nn.Conv2d(4, 6, 3), (2, 4, 5, 7), "conv"),
        (nn.Linear(7, 6), (2, 4, 5, 7), "linear"),
    ],
    ids=str,
)
def test_a_layer_takes_a_leaky_relu_of_any_slope(layer, shape, name, kernels, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", kernels)
    model, x = nn.Sequential(layer, nn.LeakyReLU(0.2)).eval(), randn(shape)
    result = optimized(model, x, freeze=True)
    assert result.report.counts == {name: 1}
    with torch.no_grad():
        for _ in range(4):  # later calls may be replayed
            torch.testing.assert_close(
                result.module(x := randn(shape)), model(x), atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize(("mean", "var", "fires"), [(0.5, 1, 1), (1000, 1, 0), (0, 1e10, 0)])
def test_a_batch_norm_stays_before_a_layer_that_could_not_take_its_input(mean, var, fires):
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 8)).eval()
    model[0].running_mean.fill_(mean)
    model[0].running_var.fill_(var)
    x = torch.randn(32, 16) * var**0.5 + mean
    result = rewrite.optimize(model, (x,), freeze=True)
    assert result.report.counts["bn_linear"] == fires
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(result.module(x), model(x), atol=1e-2, rtol=1e-2)


def test_a_decomposed_norm_is_found_under_an_activation_that_a_rule_has_made():
    model, x = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()), torch.randn(2, 4, 5, 5)
    result = rewrite.optimize(torch.export.export(model, (x,)).run_decompositions())
    assert result.report.counts == {"group_norm": 1, "silu": 1}
    torch.testing.assert_close(result.module(x), model(x))


def test_a_rewrite_does_not_let_a_smaller_match_go_before_a_larger_one():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Conv2d(4, 4, 1) for _ in range(3))

        def forward(self, x):
            return self.c(self.b(self.a(x).relu_()).relu_()) + x

    model, x = nn.Sequential(Block(), Block(), Block()).eval(), torch.randn(1, 4, 5, 5)
    result = rewrite.optimize(model, (x,), freeze=True)
    assert result.report.counts == {"conv": 9}
    assert not any("relu" in str(node.target) for node in result.program.graph.nodes)
    torch.testing.assert_close(result.module(x), model(x))
