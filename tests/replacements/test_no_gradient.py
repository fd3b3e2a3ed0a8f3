import io

import pytest
import torch
from torch import nn, randn

import rewrite

from .support import ops


class Frozen(nn.Module):
    def forward(self, x):
        return ops.no_gradient(x.sin().t())


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


FORMS = {
    "eager": Frozen,
    "saved": lambda: reloaded(torch.export.export(Frozen(), (randn(3, 4),))).module(),
    "core": lambda: torch.export.export(Frozen(), (randn(3, 4),)).run_decompositions().module(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_backward_is_an_error_even_beside_a_trainable_layer(form, requires_grad):
    x = randn(3, 4, requires_grad=requires_grad)
    y = FORMS[form]()(x)
    assert torch.equal(y, x.sin().t()) and y.stride() == (1, 4)
    with pytest.raises(RuntimeError, match="freeze=True"):
        nn.Linear(3, 1)(y).sum().backward()


def test_a_compiled_module_fails_only_when_backward_runs():
    y = torch.compile(Frozen(), backend="aot_eager", fullgraph=True)(randn(3, 4).requires_grad_())
    with pytest.raises(RuntimeError, match="freeze=True"):
        y.sum().backward()


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms_are_refused(transform):
    with pytest.raises(RuntimeError, match="freeze=True"):
        transform(Frozen())(randn(3, 4))


def test_the_result_shares_storage_and_may_be_written():
    x = randn(4, 6)[1:, ::2]
    y = ops.no_gradient(x)
    assert (y.data_ptr(), y.stride()) == (x.data_ptr(), x.stride())
    y.zero_()
    assert not x.any() and not x.requires_grad


def test_nothing_is_recorded_where_no_gradient_can_be_asked_for():
    assert not ops.no_gradient(torch.arange(3)).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not ops.no_gradient(randn(3)).requires_grad


@pytest.mark.parametrize("axis", [0, 2])
def test_vmap_of_a_frozen_module_works_and_still_refuses_gradients(axis):
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Linear(3, 8), nn.LayerNorm(8)
    model, xs = nn.Sequential(*layers).eval(), torch.randn(4, 2, 3, 5, 5)
    result = rewrite.optimize(model, (xs[0],), freeze=True)
    assert set(result.report.counts) == {"conv", "pack_linear", "frozen_layer_norm"}
    wanted, mapped = torch.vmap(model)(xs), torch.vmap(result.module, axis)
    with torch.no_grad():
        torch.testing.assert_close(mapped(xs.movedim(0, axis)), wanted, atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="freeze=True"):
        mapped(xs.movedim(0, axis)).sum().backward()
