import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import rewrite
from rewrite.engine.passes import cleanup
from tests.acceptance.cases import Net, conv_bn, trained, with_conv_bn
from tests.acceptance.check import count_ops
from tests.engine.support import calls, optimized, refusals, rule

KINDS = [
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
]
NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("groups, bias, affine, core", [(1, 1, 1, 0), (2, 0, 1, 1), (2, 1, 0, 0)])
def test_a_batch_norm_folds_into_any_convolution(kind, groups, bias, affine, core):
    conv = kind(4, 6, 2, stride=2, groups=groups, bias=bias)
    rank = conv.weight.dim() - 2
    model, x = conv_bn(conv, NORMS[rank](6, affine=affine)), randn(2, 4, *[5] * rank)
    program = torch.export.export(model, (x,))
    result = rewrite.optimize(program.run_decompositions() if core else program, freeze=True)
    torch.testing.assert_close(result.module(x), model(x))
    assert not count_ops(result.module, "batch_norm")
    assert len(result.module.state_dict()) == 2


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_padding_given_as_a_word_folds_with_an_even_window(padding):
    model = conv_bn(nn.Conv2d(4, 4, (2, 3), padding=padding), nn.BatchNorm2d(4))
    assert optimized(model, randn(2, 4, 6, 6), freeze=True).report.counts["conv_bn"] == 1


def test_a_batch_norm_folds_into_a_linear_layer():
    model = nn.Sequential(nn.Linear(4, 6), trained(nn.BatchNorm1d(6))).eval()
    assert optimized(model, randn(3, 4), freeze=True).report.counts["linear_bn"] == 1


def test_constant_arithmetic_the_residual_and_the_activation_join_a_convolution():
    def block(m, x):
        y = (m.conv(x) - m.bn.bias[:, None, None]) / m.bn.running_var.view(1, -1, 1, 1) * 0.5 + 1
        return (m.bn(y) + x).relu()

    result = optimized(with_conv_bn(block), randn(2, 4, 5, 5), freeze=True)
    assert calls(result.module) == ["conv", "clone", "no_gradient"]


def test_a_fold_is_computed_in_float64_and_rounded_once():
    model = conv_bn(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).bfloat16()
    result = rewrite.optimize(model, (randn(1, 4, 2, 2).bfloat16(),), freeze=True)
    wide = copy.deepcopy(model).double()
    scale = wide.bn.weight * (wide.bn.running_var + wide.bn.eps).rsqrt()
    (weight,) = (t for t in result.module.state_dict().values() if t.dim() == 4)
    assert torch.equal(weight, (wide.conv.weight * scale.view(4, 1, 1, 1)).bfloat16())


def test_a_fold_that_overflows_is_declined():
    model = conv_bn(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).half()
    with torch.no_grad():
        model.conv.weight.fill_(300)
        model.bn.weight.fill_(1000)
    report = rewrite.optimize(model, (randn(1, 4, 2, 2).half(),), freeze=True).report
    assert "fold" in refusals(report) and not report.counts["conv_bn"]


def written(m, x):
    m.bn.running_var[:2].mul_(2)
    return m.bn(m.conv(x))


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("core", [False, True])
@pytest.mark.parametrize(
    "model, freeze, why",
    [
        (lambda: conv_bn(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), False, "only with freeze=True"),
        (lambda: conv_bn(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).train(), True, "training mode"),
        (lambda: with_conv_bn(written), True, "the program writes it"),
    ],
)
def test_the_report_says_why_nothing_folded(model, freeze, why, core):
    program = torch.export.export(model(), (randn(2, 4, 3, 3),))
    result = rewrite.optimize(program.run_decompositions() if core else program, freeze=freeze)
    assert count_ops(result.module, "batch_norm") == 1
    assert any(r.rule == "conv_bn" and why in r.reason for r in result.report.declined)


def test_a_weight_that_shares_storage_with_a_written_buffer_is_no_constant():
    def program(m, x):
        m.twin.add_(1)
        return m.bn(m.conv(x))

    model = with_conv_bn(program)
    model.register_buffer("twin", model.bn.running_mean[:2])
    assert not rewrite.optimize(model, (randn(2, 4, 3, 3),), freeze=True).report.counts["conv_bn"]


def test_a_rule_cannot_fold_what_it_has_not_declared_frozen():
    rules = rule("x / w", "x * fold(reciprocal(w))", "x: T[N], w: T[N]")
    report = optimized(lambda x, w: x / w, randn(3), randn(3), rules=rules, freeze=True).report
    assert refusals(report) == {"frozen"}


def test_a_frozen_variable_matches_only_a_constant():
    rules = rule("x - w", "-w + x", "x: T[N], w: frozen T[N]")
    report = optimized(lambda x, w: x - w, randn(3), randn(3), rules=rules, freeze=True).report
    assert refusals(report) == {"frozen"}


def test_a_fold_of_literals_needs_no_freeze_and_works_in_a_branch():
    rules = rule("x + 2", "x + fold(x.new_full([N], 2))", "x: T[N]")

    def program(flag, x):
        return torch.cond(flag, lambda x: x + 2, lambda x: x * 3, (x,)), x + 2

    result = optimized(program, torch.tensor(True), randn(3), rules=rules)
    assert result.report.counts == {"mine": 2}
    assert "new_full" not in calls(result.module) and not result.module.state_dict()


def test_the_callers_model_is_not_changed():
    model, x = conv_bn(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), randn(2, 4, 3, 3)
    before = copy.deepcopy(model.state_dict())
    rewrite.optimize(model, (x,), freeze=True).module(x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_constants_are_folded_up_to_a_size(monkeypatch):
    monkeypatch.setattr(cleanup, "MAX_FOLDED_BYTES", 1000)

    def program(m, x):
        column = m.fc.bias.exp()[:, None]
        return x * m.fc.weight.sum(), x * (column * column.t())

    result = optimized(Net(program, fc=nn.Linear(2, 32)), randn(32), freeze=True)
    assert not {"sum", "exp"} & set(calls(result.module))
    assert max(tensor.numel() for tensor in result.module.state_dict().values()) == 32


def test_a_constant_that_is_returned_or_written_is_made_anew_on_each_call():
    def program(m, x):
        return m.fc.bias * 2, (m.fc.bias * 3).add_(x).sum()

    model, x = Net(program, fc=nn.Linear(2, 3)), randn(3)
    module = optimized(model, x, freeze=True).module
    with torch.no_grad():
        module(x)[0].zero_()
        torch.testing.assert_close(module(x), model(x))


def block():
    def program(m, x):
        h = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * m.q.bias
        y = (m.q(h) @ m.k(h).mT / 3).softmax(-1) @ m.v(h)
        return x + m.v(F.silu(m.q(y)) * m.k(y))

    return Net(program, q=nn.Linear(8, 8), k=nn.Linear(8, 8), v=nn.Linear(8, 8)).double()


def test_without_freeze_weights_are_shared_and_gradients_are_right():
    model, x = block(), randn(2, 5, 8, dtype=torch.float64, requires_grad=True)
    result = rewrite.optimize(model, (x,))
    assert {"attention", "rms_norm", "linear"} <= set(result.report.counts)
    ours = dict(result.module.named_parameters())
    assert {name: id(p) for name, p in ours.items()} == {
        n: id(p) for n, p in model.named_parameters()
    }
    want, got = (
        torch.autograd.grad(module(x).sin().sum(), [x, *model.parameters()])
        for module in (model, result.module)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_with_freeze_a_gradient_is_an_error(input_needs_grad):
    x = randn(2, 5, 8, dtype=torch.float64, requires_grad=input_needs_grad)
    result = rewrite.optimize(block(), (x,), freeze=True)
    assert {"merge_qkv", "gated_unit"} <= set(result.report.counts)
    with pytest.raises(RuntimeError, match="freeze=True"):
        (result.module(x) * nn.Parameter(randn(8))).sum().backward()


def test_a_fold_that_underflows_is_declined():
    model = nn.Sequential(nn.Linear(16, 4, bias=False), nn.BatchNorm1d(4)).eval().half()
    with torch.no_grad():
        model[0].weight.fill_(1e-3)
        model[1].weight.fill_(1e-5)
    x = torch.full((2, 16), 1e4).half()
    result = rewrite.optimize(model, (x,), freeze=True)
    assert "fold" in refusals(result.report)
    torch.testing.assert_close(result.module(x), model(x))


@pytest.mark.parametrize("core", [False, True])
def test_without_freeze_a_captured_tensor_is_no_constant_and_a_literal_is(core):
    scale, mask, x = torch.tensor(0.5), torch.zeros(4, 4), randn(2, 4, 8)

    def function(x):
        return (x @ x.mT * scale / torch.tensor(2.0) + mask).softmax(-1) @ x

    program = torch.export.export(Net(lambda m, x: function(x)), (x,))
    result = rewrite.optimize(program.run_decompositions() if core else program)
    assert result.report.counts["attention"] == 1 and "div" not in calls(result.module)
    scale.fill_(0.1)
    mask[:, 0] = -1e9
    torch.testing.assert_close(result.module(x), function(x))


def test_a_constant_that_autocast_lowers_keeps_its_dtype():
    model = Net(lambda m, x: x + m.fc.weight @ m.fc.weight, fc=nn.Linear(4, 4))
    with torch.autocast("cpu", torch.bfloat16):
        result = optimized(model, randn(4, 4).bfloat16(), freeze=True)
    assert calls(result.module) == ["autocast", "add", "no_gradient"]
    assert calls(optimized(model, randn(4, 4), freeze=True).module) == ["linear", "no_gradient"]


def test_writes_in_a_no_grad_region_stay_hidden_from_autograd():
    @torch.no_grad()
    def program(m, x):
        m.total.add_(x.clamp_(-1, 1).sum())
        return m.bn(m.conv(x))

    model = with_conv_bn(program)
    model.register_buffer("total", torch.zeros(()))
    result = optimized(model, randn(2, 4, 3, 3), freeze=True)
    assert result.report.counts["conv_bn"] == 1
    result.module(randn(2, 4, 3, 3, requires_grad=True))
    assert not model.total.requires_grad


def with_a_computed_weight():
    model = Net(lambda m, x: F.linear(x, m.norm(m.table).sin()), norm=nn.LayerNorm(4))
    model.register_buffer("table", randn(3, 4))
    return model


def test_a_fused_operator_on_constants_is_folded():
    result = optimized(with_a_computed_weight(), randn(2, 4), freeze=True)
    assert result.report.counts == {"pack_linear": 1, "frozen_layer_norm": 1}
    assert calls(result.module) == ["linear", "no_gradient"]


def test_what_follows_a_constant_that_a_rule_made_opaque_is_no_longer_folded():
    with torch.library._scoped_library("frozen_test", "FRAGMENT") as library:
        library.define("norm(Tensor x) -> Tensor")
        library.impl("norm", lambda x: F.layer_norm(x, [4]), "CompositeExplicitAutograd")
        opaque = rewrite.parse(
            "@stage(3)\nrule opaque(x: T[M, N]):\n"
            "    match: return layer_norm(x, _, _, _, _, _)\n"
            "    replace: return frozen_test.norm(x)"
        )
        rules = rewrite.builtin().only("pack_linear") + opaque
        result = optimized(with_a_computed_weight(), randn(2, 4), rules=rules, freeze=True)
        assert calls(result.module) == ["norm", "sin", "linear", "no_gradient"]


def test_a_copy_that_restores_strides_is_not_taken_for_a_constant():
    def program(m, x):
        return m.conv(x) * m.conv(x * 2).cos().cumsum(-1)

    model = Net(program, conv=nn.Conv1d(4, 4, 1))
    assert optimized(model, randn(2, 4, 5), freeze=True).report.counts["conv"] == 2


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn])
def test_a_quantised_weight_stays_quantised(dtype):
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randint(16, (128, 128)).to(dtype))
            self.register_buffer("scale", torch.rand(128, 1) / 64)

        def forward(self, x):
            return (x @ (self.weight.float() * self.scale).T).relu()

    model, x = Quantised(), torch.randn(3, 128)
    result = rewrite.optimize(model, (x,), freeze=True)
    stored = result.program.state_dict.values()
    (codes,) = (t for t in stored if t.numel() > 128)
    assert codes.itemsize == 1 and codes.nbytes <= model.weight.nbytes
    torch.testing.assert_close(result.module(x), model(x))


def test_a_fold_reads_the_bits_of_a_weight_in_its_own_dtype():
    unsigned = "aten.view(bitwise_and(aten.view(w, int32), 2147483647), float32)"
    rules = rule("x * abs(w)", f"x * fold({unsigned})", "x: T[N], w: frozen T[N]")
    model = Net(lambda m, x: x * m.layer.bias.abs(), layer=nn.Linear(4, 4))
    assert optimized(model, randn(4), rules=rules, freeze=True).report.counts == {"mine": 1}
