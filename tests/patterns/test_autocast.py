"""Every built-in rule keeps the dtypes that its fragment has under autocast."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import rewrite
from tests.acceptance.cases import Net, trained
from tests.engine.support import calls, rule, traced
from tests.patterns.test_layers import mean, rotate

HALVES = torch.bfloat16, torch.float16


def network(program):
    model = Net(
        program,
        **{name: nn.Linear(8, 8) for name in ("fc", "q", "k", "v")},
        wide=nn.Linear(8, 8192),
        conv=nn.Conv1d(8, 8, 3, padding=1),
        up=nn.ConvTranspose1d(8, 8, 2),
        bn=trained(nn.BatchNorm1d(8)),
        ln=trained(nn.LayerNorm(8)),
    )
    model.w, model.b, model.c = (nn.Parameter(randn(*s) / 2) for s in ((8, 8), (8,), (8, 1)))
    model.register_buffer("codes", torch.randint(-2, 3, (8, 8), dtype=torch.int8))
    model.stack = nn.Parameter(randn(4, 8, 8) / 4)
    model.register_buffer("stacked_codes", torch.randint(-2, 3, (4, 8, 8), dtype=torch.int8))
    model.register_buffer("steps", torch.rand(4, 8, 1) / 4)
    return model


def apart(layer, x):
    """Autocast lowers the product, and the bias widens it again."""
    return x @ layer.weight.T + layer.bias


def rms(x):
    return x * (mean(x * x) + 1e-6).rsqrt()


def standardized(x):
    return (x - mean(x)) / (mean((x - mean(x)) ** 2) + 1e-5).sqrt()


def scale_of(x):
    return (mean((x - mean(x)) ** 2) + 1e-5).rsqrt()


def gelu_tanh(x):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def coded(m, x, times=1):
    return F.linear(x, m.codes.float() * (m.c * times), m.b)


def rounded(x, scales):
    return (x / scales).round().clamp(-127, 127).char().float() * scales


def mixture(m, x, up, down, loops=False):
    x = x.view(16, 8)
    shares, chosen = x[:, :4].softmax(-1).topk(2)
    table = x.new_zeros(16, 4).scatter(1, chosen, shares)
    if loops:
        terms = (F.linear(F.linear(x, up[e]).relu(), down[e]) for e in range(4))
        return sum(table[:, e : e + 1] * term for e, term in enumerate(terms))
    return (((x @ up.mT).relu() @ down.mT) * table.T[..., None]).sum(0)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def folded_heads(m, x):
    q, k, v = (f(x).view(2, 8, 2, 4).transpose(1, 2).reshape(4, 8, 4) for f in (m.q, m.k, m.v))
    return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)


PROGRAMS = [
    ("attention", lambda m, x: (m.q(x) @ x.mT / 3 + m.w).softmax(-1) @ x),
    ("attention", lambda m, x: (apart(m.q, x) @ x.mT * m.c).softmax(-1) @ m.v(x)),
    ("expanded_layer_norm", lambda m, x: x * (f := scale_of(x) * m.b) + (m.b - mean(x) * f)),
    ("bn_linear", lambda m, x: m.fc(m.bn(x[0]))),
    ("gated_halves", lambda m, x: F.silu((y := m.fc(x))[..., :4]) * y[..., 4:]),
    ("sdpa_call", lambda m, x: F.scaled_dot_product_attention(m.q(x), x, x, m.w)),
    ("unfold_heads", folded_heads),
    ("gelu", lambda m, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    ("gelu_tanh", lambda m, x: gelu_tanh(apart(m.fc, x))),
    ("silu", lambda m, x: (y := m.fc(x)) * y.sigmoid()),
    ("layer_norm", lambda m, x: standardized(m.fc(x))),
    ("layer_norm", lambda m, x: standardized(m.fc(x)) * m.b),
    ("layer_norm", lambda m, x: standardized(x) + m.b),
    ("rms_norm", lambda m, x: rms(m.fc(x))),
    ("rms_norm", lambda m, x: rms(m.fc(x)) * m.b),
    ("rms_norm", lambda m, x: rms(x) * (1 + m.b)),
    ("rms_norm", lambda m, x: rms(m.fc(x)).mul_(m.b)),
    ("rms_norm", lambda m, x: F.rms_norm(m.fc(x), [8], m.b, 1e-6)),
    ("rotary", lambda m, x: (y := m.fc(x)) * m.w.cos() + rotate(y) * m.w.sin()),
    ("conv_bn", lambda m, x: m.bn(m.conv(x)).relu()),
    ("conv_bn", lambda m, x: (m.conv(x) * m.c + m.c).relu()),
    ("conv_transpose_bn", lambda m, x: m.bn(m.up(m.fc(x)))),
    ("conv_transpose_bn", lambda m, x: m.up(x) * m.c),
    ("linear_bn", lambda m, x: m.bn(m.fc(x[0]))),
    ("linear_bn", lambda m, x: m.bn(apart(m.fc, x[0]))),
    ("linear_bn", lambda m, x: F.linear(x[0], m.w) * m.b),
    ("linear_scale", lambda m, x: m.fc(x) / 4),
    ("linear_scale", lambda m, x: apart(m.fc, x) / 4),
    ("conv", lambda m, x: (m.conv(x) + x).relu()),
    ("conv", lambda m, x: m.conv(x).add_(x).relu_()),
    (
        "branches_bn",
        lambda m, x: m.bn(torch.cat([F.conv1d(x, w[..., None]) for w in m.w.chunk(2)], 1)),
    ),
    ("conv_transpose", lambda m, x: m.up(x).relu()),
    ("group_norm", lambda m, x: F.silu(F.group_norm(m.conv(x), 2, m.b, m.b))),
    ("gated_unit", lambda m, x: F.silu(m.q(x)) * m.k(x)),
    ("gated_unit", lambda m, x: F.silu(m.q(x)) * apart(m.k, x)),
    ("linear", lambda m, x: m.fc(x).relu() * m.b + x),
    ("linear", lambda m, x: apart(m.fc, x).relu()),
    ("linear", lambda m, x: (x @ m.w).add_(m.b).relu()),
    ("linear", lambda m, x: m.fc(x).add_(x)),
    ("linear", lambda m, x: x.cos().add_(m.fc(x))),
    ("merge_qkv", lambda m, x: (m.q(x), apart(m.k, x), x @ m.w)),
    ("merge_pair", lambda m, x: (m.k(x), x @ m.w)),
    ("pack_linear", lambda m, x: F.linear(x, m.w) + m.b),
    ("linear_bias", lambda m, x: torch.zeros(2, 8, 8).index_add(0, torch.arange(2), x @ m.w + m.b)),
    ("quantized_linear", lambda m, x: F.linear(x, m.codes.float() * m.c, m.b).relu()),
    ("quantized_linear", lambda m, x: x @ m.codes.float().T * m.b + x),
    ("quantized_epilogue", lambda m, x: F.gelu(coded(m, x)) + x),
    ("quantized_gated_halves", lambda m, x: F.silu((y := coded(m, x))[..., :4]) * y[..., 4:]),
    ("quantized_gated_unit", lambda m, x: F.silu(coded(m, x)) * coded(m, x, 2)),
    ("quantized_merge", lambda m, x: coded(m, x) @ coded(m, x, 2).mT),
    ("quantized_input", lambda m, x: coded(m, (x > 0).char().float() * m.c[0])),
    ("quantized_rounding", lambda m, x: coded(m, rounded(x, m.c[0].abs() / 99))),
    (
        "quantized_range",
        lambda m, x: coded(m, rounded(y := (x > 0) * m.b, y.abs().amax(-1, True) / 127)),
    ),
    ("wide_linear", lambda m, x: m.wide(x)),
    ("add_layer_norm", lambda m, x: (m.ln(y := m.fc(x).cos() + x), y)),
    ("add_layer_norm", lambda m, x: (m.ln(y := m.fc(x).cos().add_(x)), y)),
    ("add_layer_norm", lambda m, x: (standardized(y := (z := m.fc(x)).cos() + z) * m.b, y)),
    ("add_rms_norm", lambda m, x: (rms(y := (z := m.fc(x)).cos() + z) * m.b, y)),
    ("frozen_layer_norm", lambda m, x: m.ln(m.fc(x))),
    ("outer_product", lambda m, x: x[..., :1] @ x[:, :1]),
    ("single_batch", lambda m, x: x[:1] @ x[1:]),
    ("gate_second", lambda m, x: F.glu(m.fc(x))),
    ("subtracted_linear", lambda m, x: x - m.fc(x)),
    ("subtracted_conv", lambda m, x: x - m.conv(x)),
    ("sum_bn", lambda m, x: m.bn(m.conv(x) + x)),
    ("reshaped_bn", lambda m, x: m.bn(m.fc(x[0]).view(8, 8, 1))),
    ("select_before_linear", lambda m, x: apart(m.fc, x)[:, 0].cos()),
    ("select_first", lambda m, x: (m.fc(x).cos() * m.b)[:, 0].cos()),
    ("select_before_reshape", lambda m, x: m.fc(x).view(2, 8, 2, 4)[:, 0].cos()),
    ("select_once", lambda m, x: ((y := m.fc(x).cumsum(1)) + y.sin())[:, 0].cos()),
    ("last_query", lambda m, x: m.fc(causal(m.q(x), x, x))[:, -1].cos()),
    ("dense_experts", lambda m, x: mixture(m, x, m.stack, m.stack)),
    ("expert_loop", lambda m, x: mixture(m, x, m.stack, m.stack, loops=True)),
    ("quantized_experts", lambda m, x: mixture(m, x, *[m.stacked_codes.float() * m.steps] * 2)),
]
FOR_INFERENCE = [
    ("plain_linear", lambda m, x: m.fc(x)),
    ("plain_layer_norm", lambda m, x: m.ln(m.fc(x).cos())),
    ("plain_conv", lambda m, x: (m.bn(m.conv(x)) + x).relu()),
]
NEED_FREEZE = {
    *("conv_bn", "conv_transpose_bn", "linear_bn", "linear_scale", "conv", "gated_unit"),
    *("merge_qkv", "merge_pair", "pack_linear", "frozen_layer_norm", "bn_linear", "conv_transpose"),
    *("branches_bn", "subtracted_conv", "sum_bn", "reshaped_bn"),
    *("quantized_gated_unit", "quantized_merge"),
}
every_program = pytest.mark.parametrize("name, program", PROGRAMS, ids=[n for n, _ in PROGRAMS])


def assert_agree(model, module, x, dtype):
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype is not None):
        wanted, found = tree_leaves(model(x)), tree_leaves(module(x))
    assert [y.dtype for y in found] == [y.dtype for y in wanted]
    tolerance = 1e-4 if dtype is None else 0.1
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def test_every_rule_has_a_program():
    in_half_precision_only = {"widened_silu", "widened_layer_norm", "grouped_experts"}
    named = {name for name, _ in PROGRAMS + FOR_INFERENCE} | in_half_precision_only
    assert named == {r.name for r in rewrite.builtin()}


@pytest.mark.parametrize("name, program", FOR_INFERENCE, ids=[n for n, _ in FOR_INFERENCE])
def test_accelerated_for_inference_and_called_under_autocast(name, program):
    model, x = network(program), randn(2, 8, 8)
    fast = rewrite.accelerate(copy.deepcopy(model))
    assert_agree(model, fast, x, None)
    assert name in rewrite.compile_reports()[-1].counts
    assert_agree(model, fast, x, torch.bfloat16)


@pytest.mark.sampled(one_in=5)
@every_program
@pytest.mark.parametrize("freeze", [False, True])
def test_rewritten_outside_autocast_and_called_under_it(name, program, freeze):
    model, x = network(program), randn(2, 8, 8)
    result = rewrite.optimize(model, (x,), freeze=freeze)
    assert name in result.report.counts or freeze != (name in NEED_FREEZE)
    assert_agree(model, result.module, x, None)
    for dtype in HALVES:
        assert_agree(model, result.module, x, dtype)
        assert_agree(model, result.module, x.to(dtype), dtype)


@pytest.mark.sampled(one_in=3)
@every_program
def test_rewritten_under_autocast(name, program):
    model, x = network(program), randn(2, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        module = rewrite.optimize(model, (x,), freeze=name in NEED_FREEZE).module
    assert_agree(model, module, x, torch.bfloat16)


@pytest.mark.parametrize(
    "program",
    [
        lambda m, x: apart(m.fc, x),
        lambda m, x: x.cos().add_(m.fc(x)),
        lambda m, x: rms(m.fc(x)) * m.b,
        lambda m, x: torch.ops.aten._to_copy(F.silu(x.float()), dtype=torch.bfloat16),
    ],
)
def test_a_model_in_one_half_precision_under_the_other(program):
    model, x = network(program).bfloat16(), randn(2, 8, 8).bfloat16()
    result = rewrite.optimize(model, (x,))
    assert result.report.applied
    for dtype in HALVES:
        assert_agree(model, result.module, x, dtype)


@pytest.mark.parametrize(
    "program", [lambda m, x: m.b * rms(m.fc(x).float()), lambda m, x: rms(m.fc(x).float())]
)
def test_a_cast_holds_for_the_setting_of_its_trace_and_raises_under_another(program):
    model, x = network(program), randn(2, 8, 8)
    plain, exported = rewrite.optimize(model, (x,)), torch.export.export(model, (x,)).module()
    with torch.autocast("cpu", torch.bfloat16):
        lowered = rewrite.optimize(model, (x,))
        for module in (exported, plain.module):
            with pytest.raises(RuntimeError, match="dtype mismatch"):
                module(x)
    assert plain.report.counts["rms_norm"] == lowered.report.counts["rms_norm"] == 1
    assert_agree(model, lowered.module, x, torch.bfloat16)


def test_a_bias_that_is_added_apart_keeps_its_precision_and_costs_no_call():
    model, x = network(lambda m, x: x @ m.w + m.b), randn(4, 8)
    model.b.data += 1e5
    module = rewrite.optimize(model, (x,)).module
    assert calls(module)[1:] == ["linear"]
    with torch.autocast("cpu", torch.float16):
        found, wanted = module(x), model(x)
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0)
    gradients = [torch.autograd.grad(y.sum(), (model.w, model.b)) for y in (found, wanted)]
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0)


def test_a_folded_constant_and_a_no_grad_region():
    def program(m, x):
        with torch.no_grad():
            return rms(x) * m.b, (m.w @ m.w) * x.half()

    model, x = network(program), randn(8, 8)
    for freeze in (False, True):
        result = rewrite.optimize(model, (x,), freeze=freeze)
        assert result.report.counts["rms_norm"] == 1 and bool(result.report.folded) == freeze
        assert_agree(model, result.module, x, torch.float16)


def test_calls_that_differ_only_under_autocast_are_merged_and_still_differ():
    model = network(lambda m, x: (m.fc(x).relu().cos(), apart(m.fc, x).relu().cos()))
    x = randn(8, 8)
    module = rewrite.optimize(model, (x,)).module
    assert calls(module).count("linear") == 1
    assert_agree(model, module, x, torch.bfloat16)


def test_a_users_rule_keeps_the_dtypes_too():
    rules = rule("addmm(c, a, b)", "mm(a, b) + c", "a: T[M, K], b: T[K, N], c: T[N]")
    model, x = network(lambda m, x: torch.addmm(m.b, x, m.w)), randn(8, 8)
    result = rewrite.optimize(model, (x,), rules=rules)
    assert result.report.counts == {"mine": 1}
    assert_agree(model, result.module, x, torch.bfloat16)


def test_the_dtypes_survive_dynamic_sizes_saving_and_vmap():
    model = network(lambda m, x: (apart(m.fc, x), x[..., :1] @ x[:, :1]))
    sizes = {"args": ({0: torch.export.Dim("batch")},)}
    result, file = rewrite.optimize(model, (randn(2, 8, 8),), dynamic_shapes=sizes), io.BytesIO()
    assert set(result.report.counts) == {"linear_bias", "outer_product"}
    torch.export.save(result.program, file)
    assert_agree(model, torch.export.load(file).module(), randn(3, 8, 8), torch.bfloat16)
    assert_agree(torch.vmap(model), torch.vmap(result.module), randn(2, 3, 8, 8), torch.bfloat16)


def test_each_device_has_its_own_list_of_what_autocast_widens():
    """On a GPU `**` runs in float32, so the written-out GELU widens a lowered argument."""
    module = traced(gelu_tanh, randn(4, 8))
    with FakeTensorMode():
        for node in module.graph.nodes:
            node.meta["val"] = torch.empty(4, 8, device="cuda")
    assert rewrite.apply(module).counts == {"gelu_tanh": 1}
    *_, cast, _ = module.graph.nodes
    assert calls(module) == ["gelu", "autocast"] and cast.args[1:] == (torch.float32, False)


def test_inputs_that_are_lowered_in_part_give_the_dtype_of_the_original():
    codes = torch.randint(-2, 3, (8, 8), dtype=torch.int8)

    def program(x, scale):
        return x @ codes.float().T * scale + x

    x, scale = randn(2, 8), randn(8)
    result = rewrite.optimize(program, (x, scale))
    assert result.report.counts["quantized_linear"]
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast has lowered"):
        given = x.bfloat16(), scale.bfloat16()
        torch.testing.assert_close(result.module(*given), program(*given))
