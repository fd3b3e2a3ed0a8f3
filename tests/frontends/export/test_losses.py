"""What tracing loses is named: modes, hooks, and what the model asks of autograd."""

import functools
import warnings

import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import rewrite


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(8, 8)
        self.register_buffer("table", randn(8))

    def forward(self, x):
        return self.function(self, self.layer(x))


def told(model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rewrite.optimize(model, (randn(4, 8),), **options)
    return [str(w.message) for w in caught if w.filename == __file__]


class Attending(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)


SOURCES = {
    "module": lambda model, x: (model, (x,)),
    "method": lambda model, x: (model.forward, (x,)),
    "function": lambda model, x: (lambda x: model(x), (x,)),
    "partial": lambda model, x: (functools.partial(model.forward), (x,)),
    "program": lambda model, x: (torch.export.export(model, (x,)),),
    "core program": lambda model, x: (torch.export.export(model, (x,)).run_decompositions(),),
}


@pytest.mark.sampled(one_in=5)
@pytest.mark.filterwarnings("error:parts of this module")
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(8), Attending])
@pytest.mark.parametrize("source", SOURCES)
def test_eval_is_refused_while_training_behaviour_is_live(source, layer):
    model, x = nn.Sequential(nn.Linear(8, 8), layer()), randn(4, 8)
    fast = rewrite.optimize(*SOURCES[source](model, x)).module
    assert fast.train().training
    with pytest.raises(RuntimeError, match="traced in training mode"):
        fast.eval()
    fast = rewrite.optimize(*SOURCES[source](model.eval(), x)).module
    torch.testing.assert_close(fast.eval()(x), model(x))


def test_a_part_in_the_other_mode_is_named():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).eval(), randn(4, 8)
    model[1].train()
    with pytest.raises(RuntimeError, match="`dropout` was traced in training mode"):
        rewrite.optimize(model, (x,)).module.eval()
    model.train()[1].eval()
    with pytest.warns(UserWarning, match="traced in eval mode, and stay in it"):
        rewrite.optimize(model, (x,)).module.train()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("source", ["module", "method", "function"])
def test_hooks_are_named_once(source, kind):
    model = Net(lambda m, y: y.relu())
    getattr(model.layer, f"register_{kind}_hook")(lambda *_: None)
    given, _ = SOURCES[source](model, None)
    (message,) = [text for text in told(given) if "the hooks of" in text]
    assert "layer" in message and "torch.compile" in message
    assert bool(told(given, freeze=True)) == kind.startswith("forward")


def test_a_hook_on_every_module_is_not_kept_in_the_graph():
    model, x = nn.Linear(8, 8), randn(4, 8)
    with nn.modules.module.register_module_forward_pre_hook(
        lambda _, args: -args[0] if _ is model else None
    ):
        fast = rewrite.optimize(model, (x,)).module
    with pytest.warns(UserWarning, match="every module"):
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pytorch_s_own_hooks_are_kept_without_a_word():
    assert not told(nn.utils.weight_norm(nn.Linear(8, 8)))
    assert not told(rewrite.optimize(nn.Linear(8, 8), (randn(4, 8),)).module)


def in_region(context, read=lambda m, y: y):
    def function(m, y):
        with context():
            fixed = read(m, y).sin()
        return y + fixed

    return function


def hooked(m, y):
    y.register_hook(torch.neg)
    return y * 2


LOSSES = {
    "use_reentrant": (lambda m, y: checkpoint(torch.sin, y, use_reentrant=True), True),
    "backward hook": (hooked, True),
    "inference_mode regions": (in_region(torch.inference_mode), True),
    "no_grad regions": (in_region(torch.no_grad), False),
    "no_grad region": (lambda m, y: y + torch.no_grad()(torch.sin)(y), False),
    "no_grad": (in_region(lambda: torch.set_grad_enabled(False)), False),
}


@pytest.mark.parametrize("named", LOSSES)
def test_where_gradients_are_lost_only_a_backward_pass_raises(named):
    function, grad_mode = LOSSES[named]
    model, x = Net(function), randn(4, 8)
    with torch.set_grad_enabled(grad_mode):
        with pytest.warns(UserWarning, match=named) as caught:
            result = rewrite.optimize(model, (x,))
        assert [warning.filename for warning in caught].count(__file__) == 1
        assert not told(model, freeze=True)
    for module in (result.module, result.program.module()):
        torch.testing.assert_close(y := module(x), model(x))
        with pytest.raises(RuntimeError, match="has no gradients"):
            y.sum().backward()
    model.requires_grad_(False)
    assert not result.module(x).requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_region_that_was_traced_in_its_own_mode_still_cuts_off_an_input(mode):
    function, x = functools.partial(in_region(mode), None), randn(4)
    with mode():
        fast = rewrite.optimize(function, (x,)).module
    x.requires_grad_()
    with pytest.warns(UserWarning, match="requires grad"):
        found = [torch.autograd.grad(f(x).sum(), x) for f in (fast, function)]
    torch.testing.assert_close(*found)


def test_what_a_function_captures_gets_its_gradient():
    layer, gain, x = nn.Linear(8, 8), randn(8, requires_grad=True), randn(4, 8)

    def helper(x):
        return layer(x).relu() * gain

    fast = rewrite.optimize(lambda x: helper(x), (x,)).module
    found = [torch.autograd.grad(f(x).sum(), (layer.weight, gain)) for f in (fast, helper)]
    torch.testing.assert_close(*found)


KEPT = {
    "no region": (lambda m, y: y.sin(), False),
    "a region that needs no gradient": (in_region(torch.no_grad, lambda m, y: m.table), False),
    "a region in grad mode": (in_region(torch.no_grad), True),
    "a modern checkpoint": (lambda m, y: checkpoint(torch.sin, y, use_reentrant=False), True),
    "a branch": (lambda m, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), True),
}


@pytest.mark.parametrize("name", KEPT)
def test_no_warning_where_gradients_are_kept(name):
    function, grad_mode = KEPT[name]
    model, x = Net(function), randn(4, 8)
    with torch.set_grad_enabled(grad_mode):
        assert not told(model)
        fast = rewrite.optimize(model, (x,)).module
    found = [torch.autograd.grad(m(x).sum(), model.layer.weight) for m in (fast, model)]
    torch.testing.assert_close(*found)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="export takes no forward mode")
@pytest.mark.parametrize("freeze", [False, True])
def test_a_model_that_computes_tangents_keeps_them(freeze):
    def tangent(m, y):
        return torch.func.jvp(lambda y: m.layer(y).relu().maximum(y), (y,), (y * 2,))[1]

    model, x = Net(tangent), randn(4, 8)
    fast = rewrite.optimize(model, (x,), freeze=freeze).module
    assert not rewrite.apply(torch.export.export(model, (x,)).module()).applied
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))


def test_no_fused_call_runs_once_for_each_sample_of_a_vmap():
    def mapped(m, y):
        return torch.vmap(lambda row: m.layer(row).relu())(m.layer(y).relu())

    model, x = Net(mapped), randn(4, 8)
    result = rewrite.optimize(model, (x,))
    assert len(result.report.applied) == 1
    torch.testing.assert_close(result.module(x), model(x))
