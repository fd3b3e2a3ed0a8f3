"""A rewritten graph that records gradients has eager mode's, however they are asked for."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rewrite
from tests.acceptance.cases import Net
from tests.frontends.support import total


def overwritten_addend(m, x):
    h = m.a(x).tanh() * 2
    y = F.layer_norm(h + x, [8])
    torch._dynamo.graph_break()
    return y + h.mul_(2)


def overwritten_input(m, x):
    h = m.a(x) * 2
    torch._dynamo.graph_break()
    y = F.layer_norm(h + x, [8])
    torch._dynamo.graph_break()
    return h.add_(y)


def reshaped_in_place(m, x):
    with torch.no_grad():
        w = x.abs().mean(-1)
    w.unsqueeze_(-1)
    return F.gelu(m.a(x)) * w


def overwritten_operand(m, x):
    h = m.a(x) * 2
    centred = h - h.mean(-1, True)
    y = centred / (centred.square().mean(-1, True) + 1e-5).sqrt()
    return h.add_(y)


def overwritten_mask(m, x):
    q, mask = m.a(x), torch.ones(3, 3).triu(1) * -4
    y = (q @ q.mT + mask).softmax(-1) @ q
    mask.mul_(2)
    return (y @ y.mT + mask).softmax(-1) @ y


def history_written(m, x):
    out = torch.zeros(2, 3, 8)
    out[:, :2] = F.gelu(m.a(x))[:, 1:]
    return out


PROGRAMS = {
    "a detached gate": (lambda m, x: (h := m.a(x)) * h.sigmoid().detach(), None),
    "a detached product": (lambda m, x: F.gelu(m.a(x).detach()) * m.a(x), None),
    "a detached mean": (
        lambda m, x: (h := m.a(x)) * (h.detach().pow(2).mean(-1, True) + 1e-6).rsqrt(),
        None,
    ),
    "literals": (lambda m, x: F.gelu(m.a(x))[..., [0, 2]] * torch.tensor(2.0), "linear"),
    "an overwritten addend": (overwritten_addend, "add_layer_norm"),
    "an overwritten input": (overwritten_input, "add_layer_norm"),
    "a shape that changes in place": (reshaped_in_place, "linear"),
    "an overwritten operand": (overwritten_operand, "layer_norm"),
    "an overwritten mask": (overwritten_mask, "attention"),
    "a history that is written": (history_written, "linear"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients(name):
    program, rule = PROGRAMS[name]
    model, x = Net(program, a=nn.Linear(8, 8)), randn(2, 3, 8, requires_grad=True)
    calls = [model, torch.compile(model, backend="rewrite")]
    if "detached" in name or name in ("an overwritten operand", "an overwritten mask"):
        calls.append(rewrite.optimize(model, (x,)).module)
    given = [x, *model.parameters()]
    want, *found = (torch.autograd.grad(call(x).sin().sum(), given) for call in calls)
    assert_close(found, [want] * len(found))
    assert not rule or total().counts[rule]


def block(m, x):
    """Its results are the last value, two that it is computed from, and two that are not."""
    q = F.gelu(m.a(x))
    summed = x + (q @ q.mT / math.sqrt(x.size(-1)) + torch.ones(3, 3).triu(1) * -9).softmax(-1) @ q
    y = m.norm(summed)
    y = y * (y.square().mean(-1, True) + 1e-6).rsqrt()
    return m.b(y) + y, summed, q, m.unused(x).relu(), m.fixed(x.detach()).relu()


def hidden_states(call, model, x):
    y, summed, q, *_ = call(x)
    seen = []
    summed.retain_grad()
    q.register_hook(lambda grad: seen.append(grad) or grad * 2)
    y.sin().sum().backward()
    return summed.grad, seen, [weight.grad for weight in model.parameters()]


def two_passes(call, model, x):
    call(x)[0].sum().backward()
    loss = call(x)[0].sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad


def second_order(call, model, x):
    (slope,) = torch.autograd.grad(call(x)[0].sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, model.a.weight])


def batched(call, model, x):
    y = call(x)[0]
    seeds = torch.arange(3.0 * y.numel()).cos().view(3, *y.shape)

    def back(seed, **options):
        return torch.autograd.grad(y, [x, model.a.weight], seed, retain_graph=True, **options)

    return back(seeds, is_grads_batched=True), torch.vmap(back)(seeds)


def vectorized_hessian(call, model, x):
    return torch.autograd.functional.hessian(lambda x: call(x)[0].sin().sum(), x, vectorize=True)


def forward_mode(call, model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(call(forward_ad.make_dual(x, x.detach().cos()))[0]))


class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def no_gradient_arrives(call, model, x):
    results = call(x)
    (Blocked.apply(results[0]).sum() + x.sum()).backward()
    return [y.requires_grad for y in results], [w.grad is None for w in model.parameters()]


QUESTIONS = [
    *(hidden_states, two_passes, second_order, batched),
    *(vectorized_hessian, forward_mode, no_gradient_arrives),
]
# Operators without a gradient, of which the second gives two results and the third writes.
MINE = """
rule my_gelu(x: Float[...]):
    match: return gelu(x)
    replace: return without_gradient.gelu(x)

rule my_norm(x: T[*B, D], r: T[*B, D], w: T[D], b: T[D]):
    match:
        total = x + r
        return aten.layer_norm(total, [D], w, b, _, _), total
    replace:
        y, total = without_gradient.add_norm(x, r, w, b)
        return y, total

rule my_relu(x: Float[...]):
    match: return relu(x)
    replace:
        without_gradient.relu_(x)
        return x
"""
RAN = []


@torch.library.custom_op("without_gradient::gelu", mutates_args=())
def gelu(x: torch.Tensor) -> torch.Tensor:
    RAN.append("gelu")
    return F.gelu(x)


@torch.library.custom_op("without_gradient::add_norm", mutates_args=())
def add_norm(
    x: torch.Tensor, r: torch.Tensor, w: torch.Tensor, b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return F.layer_norm(x + r, w.shape, w, b), x + r


@torch.library.custom_op("without_gradient::relu_", mutates_args=["x"])
def relu_(x: torch.Tensor) -> None:
    x.relu_()


gelu.register_fake(torch.empty_like)
add_norm.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x)))


@pytest.mark.parametrize("way", ["accelerate", "back end", "own rules", "optimize"])
def test_every_way_to_ask_for_gradients(way):
    layers = {name: nn.Linear(8, 8) for name in ("a", "b", "unused", "fixed")}
    model, x = Net(block, norm=nn.LayerNorm(8), **layers), randn(2, 3, 8, requires_grad=True)
    model.fixed.requires_grad_(False)
    twin = copy.deepcopy(model)
    if way == "optimize":
        result = rewrite.optimize(model, (x,))
        fast, report = result.module, lambda: result.report
    elif way == "accelerate":
        fast, report = rewrite.accelerate(model), total
    else:
        rules = rewrite.parse(MINE) + rewrite.builtin() if way == "own rules" else None
        fast, report = torch.compile(model, backend="rewrite", options={"rules": rules}), total
    for ask in QUESTIONS:
        found = []
        for call, module in ((fast, model), (twin, twin)):
            module.zero_grad()
            found.append(ask(call, module, x.detach().requires_grad_()))
        assert_close(*found, atol=2e-4, rtol=1e-3, msg=lambda text, ask=ask: f"{ask}: {text}")
    fired = ["my_norm"] if way == "own rules" else ["add_layer_norm", "linear"]
    assert report().counts.keys() >= {"attention", "rms_norm", *fired}


def test_a_replacement_without_a_gradient_gives_the_value_and_runs_once():
    model = Net(lambda m, x: F.gelu(m.a(x).relu() - 1).mul_(2), a=nn.Linear(8, 8))
    fast = torch.compile(model, backend="rewrite", options={"rules": rewrite.parse(MINE)})
    x = randn(3, 8, requires_grad=True)
    fast(x)
    RAN.clear()
    found, want = (torch.autograd.grad(f(x).sin().sum(), [x, model.a.bias]) for f in (fast, model))
    assert_close(found, want)
    assert total().counts == {"my_gelu": 1, "my_relu": 1} and RAN == ["gelu"]


class Cube(torch.autograd.Function):
    """Of its backward, only a part has a gradient."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        with torch.no_grad():
            fixed = 3 * x
        return grad * fixed * x


class Scaled(torch.autograd.Function):
    """It reads and changes Python state."""

    factor, seen = 1.0, ()

    @staticmethod
    def forward(ctx, x, logs):
        if logs:
            Scaled.seen += (x,)
        return x * Scaled.factor

    @staticmethod
    def backward(ctx, grad):
        return grad * Scaled.factor, None


def test_a_custom_gradient_sees_and_changes_python_state_as_in_eager_mode():
    def program(m, x):
        logged = Scaled.apply(F.gelu(m.a(x)), True)
        Scaled.factor = 2.0
        return Scaled.apply(logged, False)

    model, x, found = Net(program, a=nn.Linear(8, 8)), randn(3, 8), []
    for module in (copy.deepcopy(model), rewrite.accelerate(model)):
        Scaled.factor, Scaled.seen = 3.0, ()
        y = module(x)
        Scaled.factor = 5.0
        found.append((y, Scaled.seen, torch.autograd.grad(y.sum(), module.a.bias)))
    assert_close(*found)
    assert total().counts["linear"]


def test_a_custom_gradient_does_not_break_the_graph():
    model, x = Net(lambda m, x: Cube.apply(m.a(x)).sin(), a=nn.Linear(8, 8)), randn(3, 8)
    assert_close(torch.compile(model, backend="rewrite")(x), model(x))
    assert len(rewrite.compile_reports()) == 1


def hooked(m, x):
    h = F.gelu(m.a(x))
    h.register_hook(lambda grad: grad * m.later)
    return h.sin()


def dropped(m, x):
    return F.dropout(F.gelu(m.a(x))).sin()


AUTOGRAD = {
    "a custom gradient": lambda m, x: Cube.apply(F.gelu(m.a(x))),
    "a hook": hooked,
    "a checkpoint that draws": lambda m, x: checkpoint(dropped, m, x, use_reentrant=False),
    "a re-entrant checkpoint": lambda m, x: checkpoint(dropped, m, x, use_reentrant=True),
    "a re-entrant checkpoint of data": lambda m, x: (
        checkpoint(dropped, m, x.detach(), use_reentrant=True) * F.gelu(m.b(x))
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Using backward")
@pytest.mark.parametrize("name", AUTOGRAD)
def test_python_in_the_backward_pass_runs_as_in_eager_mode(name):
    model = Net(AUTOGRAD[name], a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    found, given = [], randn(3, 8)
    for module in (copy.deepcopy(model), rewrite.accelerate(model)):
        torch.manual_seed(0)
        module.later, x = 1, given.clone().requires_grad_()
        loss = module(x).sum()
        module.later = 2
        if "re-entrant" not in name:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        found.append([x.grad, *(weight.grad for weight in module.parameters()), torch.rand(1)])
    assert_close(*found)
    assert total().counts["linear"]


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_that_dynamo_does_not_trace_runs_the_same_way_twice(is_inside):
    def run(part, x):
        return checkpoint(part, x, use_reentrant=False)

    part = Net(lambda m, x: F.layer_norm(m.a(x).relu() + x, [8]), a=nn.Linear(8, 8))
    model = Net(lambda m, x: torch.compiler.disable(run)(m.part, x * 2), part=part)
    found, x = [], randn(3, 8, requires_grad=True)
    for module in (copy.deepcopy(model), rewrite.accelerate(model)):
        y = module(x) if is_inside else run(module.part, x)
        found.append(torch.autograd.grad(y.sin().sum(), x))
    assert_close(*found)
    assert total().counts["linear"] == (not is_inside)


def test_a_custom_gradient_in_a_full_graph_refuses_only_the_second_order():
    fast = torch.compile(lambda x: Cube.apply(x), backend="rewrite", fullgraph=True)
    x = randn(3, requires_grad=True)
    assert_close(torch.autograd.grad(fast(x).sum(), x), (3 * x * x,))
    with pytest.raises(RuntimeError, match="without fullgraph"):
        torch.autograd.grad(fast(x).sum(), x, create_graph=True)


def test_an_error_inside_a_region_leaves_its_mode():
    def program(x, at):
        with torch.no_grad(), torch.autocast("cpu"):
            picked = x[at]
        return x * picked

    fast, x = torch.compile(program, backend="rewrite"), randn(3, requires_grad=True)
    assert_close(fast(x, torch.tensor([1])), x * x[1])
    with pytest.raises(IndexError):
        fast(x, torch.tensor([7]))
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


@pytest.mark.filterwarnings("ignore:freeze=True does not apply")
@pytest.mark.parametrize("fullgraph", [False, True])
@torch.no_grad()
def test_forward_mode_goes_through_a_frozen_model_and_a_custom_gradient(fullgraph):
    layers = {name: nn.Linear(64, 64) for name in "ab"}
    model = Net(lambda m, x: (StraightThrough.apply(F.silu(m.a(x)) * m.b(x)),), **layers)
    fast = torch.compile(model, backend="rewrite", options={"freeze": True}, fullgraph=fullgraph)
    assert_close(fast(x := randn(3, 64)), model(x))
    assert total().counts["gated_unit"]
    if fullgraph and torch.__version__ >= "2.14":  # where Dynamo itself refuses
        with pytest.raises(RuntimeError, match="dual tensor"):
            forward_mode(fast, model, x)
    else:
        assert_close(forward_mode(fast, model, x), forward_mode(model, model, x))
