"""A graph that is rewritten before its backward pass is derived has eager mode's gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from tests.acceptance.cases import Net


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
    "a shape that changes in place": (reshaped_in_place, None),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients(name):
    program, rule = PROGRAMS[name]
    model, x = Net(program, a=nn.Linear(8, 8)), randn(2, 3, 8, requires_grad=True)
    calls = [model, torch.compile(model, backend="rewrite")]
    if "detached" in name:
        calls.append(rewrite.optimize(model, (x,)).module)
    given = [x, *model.parameters()]
    want, *found = (torch.autograd.grad(call(x).sin().sum(), given) for call in calls)
    assert_close(found, [want] * len(found))
    assert not rule or sum(rewrite.compile_reports(), rewrite.Report()).counts[rule]
