"""The short way through a rewritten module is taken when it may be, and is never seen."""

import copy
import io

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import rewrite


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(8, 8), nn.GELU())
        self.register_buffer("shift", randn(8))

    def forward(self, x, scale=2, more=None):
        y = self.inner(x).view(-1, 2, 4).transpose(1, 2).reshape(-1, 8) * scale + self.shift
        return y if more is None else {"sum": y + more["y"], "same": x}


@pytest.fixture
def slow_calls(monkeypatch):
    """Counts the calls of a module's own code."""

    def watch(module):
        calls, forward = [], type(module).forward
        monkeypatch.setattr(
            type(module), "forward", lambda *a, **k: calls.append(1) or forward(*a, **k)
        )
        return calls

    return watch


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_ordinary_call_goes_the_short_way(slow_calls, freeze, mode):
    model, x = Model(), randn(3, 8)
    module = rewrite.optimize(model, (x,), freeze=freeze).module
    calls = slow_calls(module)
    with mode(), rewrite.record_kernels() as ran:
        got = module(x)
        assert_close(got, model(x))
    assert not calls and [call.backend for call in ran] == ["native"]
    assert got.requires_grad == (mode is torch.enable_grad)


def test_keywords_nested_inputs_and_changing_sizes(slow_calls):
    model, free = Model(), {0: torch.export.Dim.AUTO}
    example = dict(scale=3, more={"y": randn(3, 8)})
    shapes = dict(x=free, scale=None, more={"y": free})
    module = rewrite.optimize(model, (randn(3, 8),), example, dynamic_shapes=shapes).module
    calls = slow_calls(module)
    for rows in (3, 7):
        x, more = randn(rows, 8), {"y": randn(rows, 8)}
        assert_close(module(x, more=more, scale=3), model(x, 3, more))
    assert not calls
    for bad, error in (
        (dict(scale=4, more=more), "Guard failed"),
        (dict(scale=3, more={"y": more["y"][:2]}), "Guard failed"),
        (dict(scale=3, more={"z": more["y"]}), "tree spec"),
        (dict(scale=3), "keyword"),
    ):
        with pytest.raises((AssertionError, ValueError), match=error):
            module(x, **bad)


def test_it_reads_the_weights_that_the_module_has_now():
    model, x = Model(), randn(3, 8)
    module = rewrite.optimize(copy.deepcopy(model), (x,)).module
    layer = nn.Linear(8, 8)

    def as_attribute(m):
        weight = m.inner.get_submodule("0").weight.detach() * 2
        del m.inner.get_submodule("0").weight
        m.inner.get_submodule("0").weight = weight

    with torch.no_grad():
        for change in (
            lambda m: m.inner.get_submodule("0").weight.neg_(),
            lambda m: setattr(m, "shift", torch.ones(8)),
            lambda m: m.inner.add_module("0", copy.deepcopy(layer)),
            as_attribute,
        ):
            before = module(x)
            change(module), change(model)
            assert_close(module(x), model(x))
            assert not torch.allclose(module(x), before)


class Seeing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class SeeingFunctions(torch.overrides.TorchFunctionMode):
    __init__ = lambda self: setattr(self, "seen", [])  # noqa: E731
    __torch_function__ = Seeing.__torch_dispatch__


@pytest.mark.parametrize("mode", [Seeing, SeeingFunctions])
def test_a_mode_sees_every_call(mode):
    module = rewrite.optimize(Model(), (x := randn(3, 8),), freeze=True).module
    with torch.no_grad():
        module(x)
        with mode() as watcher:
            module(x)
    assert torch.ops.rewrite.linear.default in watcher.seen


def test_hooks_autocast_and_transforms_take_effect():
    model, x = Model(), randn(3, 8)
    module = rewrite.optimize(model, (x,)).module
    with torch.no_grad():
        want = module(x)
        with module.register_forward_hook(lambda m, args, y: -y):
            assert_close(module(x), -want)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(module(x), model(x), atol=3e-2, rtol=3e-2)
            assert not torch.equal(module(x), want)
        assert_close(torch.func.jvp(module, (x,), (x,)), torch.func.jvp(model, (x,), (x,)))


def test_subclasses_and_lazily_negated_tensors_are_not_read_as_raw_memory():
    model, x = Model(), randn(3, 8)
    module = rewrite.optimize(model, (x,)).module
    with torch.no_grad():
        module(x)
        assert_close(module(torch._neg_view(x)), model(-x))
        assert_close(module(TwoTensor(x, -x)).b, model(-x))
        layer = module.inner.get_submodule("0")
        layer._parameters["bias"] = TwoTensor(layer.bias * 0, layer.bias * 1)
        assert_close(module(x).b, model(x))


def test_an_edited_graph_runs_once_it_is_recompiled():
    module = rewrite.optimize(Model(), (x := randn(3, 8),)).module
    want = module(x)
    module.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)[0].update_arg(
        1, 0
    )
    module.recompile()
    assert_close(module(x), module.shift.expand_as(want))


def test_the_module_can_be_copied_compiled_and_exported_again():
    model, x = Model(), randn(3, 8)
    module = rewrite.optimize(model, (x,), freeze=True).module
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,)), file)
    again = torch.export.load(io.BytesIO(file.getvalue())).module()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    inside = torch.compile(nn.Sequential(module), backend="aot_eager", fullgraph=True)
    strict = torch.export.export(nn.Sequential(module), (x,), strict=True).module()
    with torch.no_grad():
        for other in (copy.deepcopy(module), compiled, inside, again, strict):
            assert_close(other(x), model(x))


@torch.no_grad()
def test_calls_that_differ_only_in_which_operand_is_left_out():
    def program(x, y):
        norm = torch.ops.rewrite.layer_norm
        return norm(x, y, None), norm(x, None, y)

    args = torch.randn(3, 8), torch.randn(8)
    torch.testing.assert_close(rewrite.optimize(program, args).module(*args), program(*args))
