"""The module from `optimize` follows its model's weights, and else runs the model itself."""

import collections
import copy
import dataclasses
import gc
import threading
import tracemalloc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from tests.frontends.compile.test_backend import CHANGES, image
from tests.frontends.support import Block, ConvNet, tokens

pytestmark = pytest.mark.filterwarnings("error:the model has changed")
freezes = pytest.mark.parametrize("freeze", [False, True])


def convert_and_load(model):
    model.double().float().load_state_dict(ConvNet().state_dict())


WEIGHT_CHANGES = CHANGES | {"converted": convert_and_load}
SOURCES = {
    "module": lambda model: model,
    "method": lambda model: model.forward,
    "function": lambda model: lambda x: model(x),
    "decorated": lambda model: torch.no_grad()(lambda x: model(x)),
    "dropped wrapper": lambda model: nn.Sequential(model).eval(),
}


@freezes
@pytest.mark.parametrize("change", WEIGHT_CHANGES)
@torch.no_grad()
def test_changed_weights_take_effect(change, freeze):
    model, x = ConvNet(), image()
    fast = rewrite.optimize(model, (x,), freeze=freeze).module
    before = fast(x)
    WEIGHT_CHANGES[change](model)
    assert not torch.allclose(model(x), before)
    assert_close(fast(x), model(x))
    assert ("batch_norm" in fast.code) != freeze


@freezes
@pytest.mark.parametrize("source", SOURCES)
@torch.no_grad()
def test_however_the_model_was_given_and_the_module_is_called(source, freeze):
    model, x = Block().eval(), tokens()
    fast = rewrite.optimize(SOURCES[source](model), (x,), freeze=freeze).module
    gc.collect()
    for assign in (True, False):
        model.double().float()
        model.load_state_dict(Block().state_dict(), assign=assign)
        assert_close(fast(x), model(x))
        model.load_state_dict(Block().state_dict(), assign=assign)
        with torch.profiler.profile():  # not the short way
            assert_close(fast(x), model(x))


@torch.no_grad()
def test_a_frozen_program_follows_the_tensors_that_it_was_exported_with():
    model, x = Block(), tokens()
    fast = rewrite.optimize(torch.export.export(model, (x,)), freeze=True).module
    model.load_state_dict(Block().state_dict())
    assert_close(fast(x), model(x))


def test_a_replaced_parameter_gets_its_gradient():
    model, x = Block(), tokens()
    fast = rewrite.optimize(model, (x,)).module
    model.load_state_dict(Block().state_dict(), assign=True)
    found = [torch.autograd.grad(m(x).sum(), list(model.parameters())) for m in (fast, model)]
    assert_close(*found, atol=1e-4, rtol=1e-4)


class Adapted(nn.Sequential):
    default = 1.0

    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Linear(8, 8), nn.Dropout(0.5))
        self[1].weight = self[0].weight
        self.merged, self.scale, self.act = [], 2.0, lambda x: x.relu()
        self.builtin, self.steps = torch.tanh, [torch.sin]
        self.numpy, self.kind, self.size = np.float32(2), torch.float32, torch.Size([2])
        self.config, self.array = types.SimpleNamespace(inner={"gain": 1}), np.ones(1)
        self.plain, self.number = [nn.Dropout(1).eval()], torch.tensor(1.0)
        self.eval()

    def forward(self, x):
        gain = self.config.inner["gain"] * getattr(self, "gain", 1) * float(self.array[0])
        y = self.plain[0](self.act(super().forward(x)))
        return y * (1 if self.merged else self.scale) * gain * self.number.item()


OTHER_CHANGES = {
    "`training`": lambda m: m.train(),
    "`2.training`": lambda m: m[2].train(),
    "`scale`": lambda m: setattr(m, "scale", 3.0),
    "`merged`": lambda m: m.merged.append("adapter"),
    "`act`": lambda m: setattr(m, "act", torch.tanh),
    "`builtin`": lambda m: setattr(m, "builtin", torch.sin),
    "`steps`": lambda m: m.steps.append(torch.cos),
    "`numpy`": lambda m: setattr(m, "numpy", np.float32(3)),
    "`kind`": lambda m: setattr(m, "kind", torch.float16),
    "`size": lambda m: setattr(m, "size", torch.Size([3])),
    "`default`": lambda m: setattr(m, "default", 2.0),
    "`0.forward`": lambda m: setattr(m[0], "forward", torch.relu),
    "the layers of `2`": lambda m: m[2].add_module("inner", nn.Tanh()),
    "`1`": lambda m: m.add_module("1", nn.Linear(8, 8)),
    "the layers of the model": lambda m: m.append(nn.Tanh()),
    "the hooks of `0`": lambda m: m[0].register_forward_hook(lambda *_: None),
    "`config.inner": lambda m: m.config.inner.update(gain=2),
    "`gain`": lambda m: setattr(m, "gain", 2),
    "`number`": lambda m: setattr(m, "number", torch.tensor(2.0)),
    "a tensor that it reads": lambda m: m.number.add_(1),
    "`array`": lambda m: m.array.fill(2),
    r"`plain\[0\].training`": lambda m: m.plain[0].train(),
    "the tie between": lambda m: setattr(m[0], "weight", nn.Parameter(randn(8, 8))),
}


@pytest.mark.parametrize("named", OTHER_CHANGES)
def test_after_any_other_change_the_model_runs(named):
    model, x = Adapted(), randn(2, 8)
    fast = rewrite.optimize(model, (x,), freeze=len(named) % 2 == 0).module
    fast(x)
    OTHER_CHANGES[named](model)
    for call in (fast, fast.forward):
        with (
            pytest.warns(UserWarning, match=f"has changed since it was traced: {named}") as caught,
            torch.random.fork_rng(),
        ):
            got = call(x)
        assert caught[0].filename == __file__
        assert_close(got, model(x))


class Holding(nn.Linear):
    def __init__(self, held, use):
        super().__init__(8, 8)
        self.held, self.use = held, use

    def forward(self, x):
        return super().forward(x).relu() * self.use(self.held)


def normal(mean):
    return torch.distributions.Normal(torch.full((8,), mean), torch.ones(8), validate_args=False)


def first(table):
    return next(iter(table.values()))


REPLACED = {
    "a set that cannot change": (frozenset([1]), len, frozenset([1, 2])),
    "an object of a library": (torch.finfo(torch.half), lambda x: x.bits, torch.finfo(torch.float)),
    "an array": (np.ones((2, 3)), len, np.ones((3, 2))),
    "a tensor that is only asked about": (
        torch.ones(1),
        lambda x: x.itemsize,
        torch.ones(1).half(),
    ),
}
REORDERED = {
    "a dict": (dict, lambda table: table.update(a=table.pop("a"))),
    "an ordered dict": (collections.OrderedDict, lambda table: table.move_to_end("a")),
}


def assert_the_model_runs_after(change, model):
    fast = rewrite.optimize(model, (x := randn(2, 8),)).module
    assert_close(fast(x), model(x))
    change()
    with pytest.warns(UserWarning, match="has changed since it was traced"):
        assert_close(fast(x), model(x))


@pytest.mark.parametrize("name", REPLACED)
def test_the_model_runs_once_any_object_is_replaced(name):
    held, use, other = REPLACED[name]
    model = Holding(held, use)
    assert_the_model_runs_after(lambda: setattr(model, "held", other), model)


@pytest.mark.parametrize("name", REORDERED)
def test_the_model_runs_once_its_keys_have_another_order(name):
    kind, reorder = REORDERED[name]
    model = Holding(kind(a=1, b=2), first)
    assert_the_model_runs_after(lambda: reorder(model.held), model)


def test_the_model_runs_once_an_attribute_takes_the_place_of_an_unread_one():
    model, x = Adapted(), randn(2, 8)
    fast = rewrite.optimize(model, (x,)).module
    model.note = "new"
    fast(x)
    model.gain = vars(model).pop("note").count("e") + 1
    with pytest.warns(UserWarning, match="`gain`"):
        assert_close(fast(x), model(x))


def test_a_function_that_is_taken_away_stays_missed():
    model, x = Holding(lambda: 2, lambda held: held() if held else 1), randn(2, 8)
    fast = rewrite.optimize(model, (x,)).module
    for name in ("held", "note"):
        setattr(model, name, None)
        with pytest.warns(UserWarning, match="`held`"):
            assert_close(fast(x), model(x))


def test_the_model_runs_once_a_reloader_has_given_a_method_new_code():
    class Model(nn.Module):
        def forward(self, x):
            return x + 1

    new = (lambda self, x: x + 2).__code__
    assert_the_model_runs_after(lambda: setattr(Model.forward, "__code__", new), Model())


@pytest.mark.parametrize("at", [0, 1])
def test_a_tensor_that_is_held_twice_is_a_tied_weight(at):
    model = Holding([randn(8)] * 2, lambda held: held[0] + held[1].sin())
    assert_the_model_runs_after(lambda: model.held.__setitem__(at, randn(8)), model)


@freezes
@torch.no_grad()
def test_weights_are_tied_in_the_modules_of_a_function_too(freeze):
    model, x = Adapted(), randn(2, 8)
    fast = rewrite.optimize(lambda x: model(x), (x,), freeze=freeze).module
    model.load_state_dict(Adapted().state_dict(), assign=True)
    assert_close(fast(x), model(x))
    model[1].weight = nn.Parameter(randn(8, 8))
    with pytest.warns(UserWarning, match="the tie between"):
        assert_close(fast(x), model(x))


def test_a_list_of_the_weights_that_nothing_reads_ties_none():
    model, x = Holding(2, abs), randn(2, 8)
    model.all = list(model.parameters())
    fast = rewrite.optimize(model, (x,)).module
    model.weight = nn.Parameter(randn(8, 8))
    assert_close(fast(x), model(x))


def test_a_folded_weight_does_not_take_the_name_of_a_dropped_one():
    class Model(nn.Module):
        def forward(self, x):
            return x * self.folded_0.exp()

    model, x = Model(), randn(8)
    model.folded_0 = randn(8)
    assert_close(rewrite.optimize(model, (x,), freeze=True).module(x), model(x))


NUMBERS = {
    "a bound": lambda held: torch.arange(8)[:held].sum(),
    "a size": lambda held: torch.ones(held).sum(),
    "a computed bound": lambda held: torch.arange(8)[: held + 1].sum(),
    "a computed number": lambda held: (held * 2).item(),
    "a scalar": lambda held: nn.functional.leaky_relu(-torch.ones(8), held),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_the_model_runs_once_a_tensor_that_was_taken_for_a_number_is_written(name):
    model = Holding(torch.tensor(2), NUMBERS[name])
    assert_the_model_runs_after(lambda: model.held.add_(1), model)


@pytest.mark.parametrize(
    "use", [torch.sin, lambda held: torch.cond(held > 2, torch.sin, torch.cos, (held,))]
)
@torch.no_grad()
def test_a_write_to_any_other_tensor_of_one_element_takes_effect(use):
    model, x = Holding(torch.tensor(2.0), use), randn(2, 8)
    fast = rewrite.optimize(model, (x,)).module
    model.held.add_(1)
    assert_close(fast(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_model_runs_once_a_dynamically_quantised_layer_has_other_weights():
    model, other = (
        torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8))) for _ in range(2)
    )
    fast = rewrite.optimize(model, (x := randn(2, 8),)).module
    fast(x)
    model.load_state_dict(other.state_dict())
    with pytest.warns(UserWarning, match=r"`0\._packed_params"):
        assert_close(fast(x), other(x))


def test_a_weak_reference_that_stays_is_no_change():
    model, x = Holding(weakref.ref(Holding), bool), randn(2, 8)
    fast = rewrite.optimize(model, (x,)).module
    model.weight = nn.Parameter(randn(8, 8))
    assert_close(fast(x), model(x))


def test_the_object_of_a_method_is_watched_without_a_weak_reference():
    @dataclasses.dataclass(slots=True)
    class Scale:
        factor: int

        def scaled(self, x):
            return x * self.factor

    scale = Scale(2)
    assert_the_model_runs_after(lambda: setattr(scale, "factor", 3), scale.scaled)


@freezes
def test_the_tensors_of_a_distribution_are_weights(freeze):
    model, x = Holding(normal(1.0), lambda held: held.mean + held.scale), randn(2, 8)
    fast = rewrite.optimize(model, (x,), freeze=freeze).module
    model.held = normal(2.0)
    assert_close(fast(x), model(x))
    model.held.loc = randn(8)
    assert_close(fast(x), model(x))


@freezes
@torch.no_grad()
def test_the_model_runs_once_a_weight_is_cut_short_in_its_place(freeze):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), randn(2, 8)
    fast = rewrite.optimize(model, (x,), freeze=freeze).module
    fast(x)
    for weight in model.parameters():
        weight.data = weight.data[:4]
    with pytest.warns(UserWarning, match=r"shape of `0\.weight`"):
        assert_close(fast(x), model(x))


def test_the_model_runs_while_a_class_is_patched_or_every_module_has_a_hook(monkeypatch):
    model, x = Adapted(), randn(2, 8)
    fast = rewrite.optimize(model, (x,)).module
    with (
        nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1),
        pytest.warns(UserWarning, match="a hook on every module"),
    ):
        assert_close(fast(x), model(x))
    assert_close(fast(x), model(x))
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: x)
    with pytest.warns(UserWarning, match="`Linear.forward`"):
        assert_close(fast(x), model(x))


def test_the_module_may_take_the_place_of_its_model():
    model, x = Adapted(), randn(2, 8)
    want = model(x)
    model.forward = rewrite.optimize(model, (x,)).module.forward
    assert_close(model(x), want)
    model = Adapted()
    want = model(x)
    model = rewrite.optimize(lambda x: model(x), (x,)).module
    assert_close(model(x), want)


@freezes
def test_weights_in_a_plain_list_are_followed_and_get_their_gradients(freeze):
    model, x = Adapted(), randn(2, 8)
    model.plain = [layer := nn.Linear(8, 8)]
    fast = rewrite.optimize(model, (x,), freeze=freeze).module
    for _ in range(2):
        assert_close(fast(x), model(x))
        if not freeze:
            assert_close(*(torch.autograd.grad(m(x).sum(), layer.weight) for m in (fast, model)))
        layer.weight = nn.Parameter(randn(8, 8))


@freezes
def test_the_module_is_not_converted(freeze):
    model, x = ConvNet(), image()
    fast, want = rewrite.optimize(model, (x,), freeze=freeze).module, model(x)
    for convert in (fast.half, nn.Sequential(fast).double, lambda: fast.to("meta")):
        with pytest.raises(RuntimeError, match="Do that to the model"):
            convert()
    assert_close([fast.float().cpu()(x), model(x)], [want, want])


@torch.no_grad()
def test_loading_into_a_frozen_module_leaves_its_model_alone():
    model, other = (nn.Sequential(ConvNet(), nn.PReLU(init=slope)).eval() for slope in (1, 2))
    want = model(x := image())
    fast, twin = (rewrite.optimize(m, (x,), freeze=True).module for m in (model, other))
    with pytest.raises(RuntimeError, match="Load the state into the model"):
        fast.load_state_dict(other.state_dict(), strict=False)
    fast.load_state_dict(twin.state_dict())
    assert_close([fast(x), model(x)], [other(x), want])


def test_a_change_that_is_undone_or_harmless_gives_no_warning():
    model, x = Adapted(), randn(2, 8)
    fast = rewrite.optimize(model, (x,)).module
    model.train().eval()
    model[0].register_forward_hook(lambda *_: None).remove()
    model.scale, model.merged, model.note = float("2"), [], "new"
    model.load_state_dict(Adapted().state_dict(), assign=True)
    torch.export.export(model, (x,))
    assert_close(fast(x), model(x))


def test_a_hook_that_was_traced_is_missed_once_it_is_removed():
    model, x = Adapted(), randn(2, 8)
    with model[0].register_forward_hook(lambda module, args, y: -y):
        with pytest.warns(UserWarning, match="hooks of 0"):
            fast = rewrite.optimize(model, (x,)).module
        assert_close(fast(x), model(x))
    with pytest.warns(UserWarning, match="the hooks of `0`"):
        assert_close(fast(x), model(x))


@freezes
@torch.no_grad()
def test_the_model_runs_until_its_weights_fit_again(freeze):
    model, x = ConvNet(), image()
    fast, bias = rewrite.optimize(model, (x,), freeze=freeze).module, model[0].bias
    model[0].bias = None
    with pytest.warns(UserWarning, match=r"shape of `0\.bias`"):
        assert_close(fast(x), model(x))
    model[0].bias = bias
    with pytest.warns(UserWarning, match="dtype"):
        assert_close(model.double()(x.double()), fast(x.double()))
    assert_close(model.float()(x), fast(x))


def test_a_change_raises_once_the_model_is_gone():
    model, x = ConvNet(), image()
    fast, norm = rewrite.optimize(model, (x,), freeze=True).module, model[1]
    del model
    gc.collect()
    norm.eps = 1
    with pytest.raises(RuntimeError, match=r"`1\.eps`, and this module has no model to run"):
        fast(x)


@torch.no_grad()
def test_folded_weights_go_with_their_model():
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)).eval(), randn(1, 64, 4, 4)
    fast, want = rewrite.optimize(model, (x,), freeze=True).module, model(x)
    storage, norm = weakref.ref(model[0].weight.untyped_storage()), model[1]
    fast(x)
    del model
    gc.collect()
    assert storage() is None
    assert_close(fast(x), want, atol=1e-4, rtol=1e-4)
    norm.bias.add_(1)
    with pytest.raises(RuntimeError, match="no longer there to be folded"):
        fast(x)


@torch.no_grad()
def test_edits_to_a_frozen_graph_are_not_undone():
    model, x = ConvNet(), image()
    fast = rewrite.optimize(model, (x,), freeze=True).module
    (mark,) = fast.graph.find_nodes(
        op="call_function", target=torch.ops.rewrite.no_gradient.default
    )
    mark.target = torch.ops.aten.neg.default
    fast.recompile()
    assert_close(fast(x), -model(x))
    model[1].bias.add_(1)
    with pytest.raises(RuntimeError, match="undo your edits"):
        fast(x)


@freezes
@torch.no_grad()
def test_a_deep_copy_keeps_its_weights_and_its_mode(freeze):
    model, x = ConvNet(), image()
    twin = copy.deepcopy(copy.deepcopy(rewrite.optimize(model, (x,), freeze=freeze).module))
    want = model(x)
    model.load_state_dict(ConvNet().state_dict())
    assert_close(twin.eval()(x), want)
    with pytest.raises(RuntimeError, match="traced in eval mode"):
        twin.train()


@freezes
@torch.no_grad()
def test_untied_weights_are_named_once_they_differ(freeze):
    model, x = Adapted(), randn(2, 8)
    fast = rewrite.optimize(model, (x,), freeze=freeze).module
    model[1].weight = nn.Parameter(model[0].weight.clone())
    assert_close(fast(x), model(x))
    model[1].weight.add_(1)
    with pytest.warns(UserWarning, match="the tie between"):
        fast(x)


@freezes
@torch.no_grad()
def test_a_weight_that_is_transposed_in_its_place_takes_effect(freeze):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), randn(2, 8)
    fast = rewrite.optimize(model, (x,), freeze=freeze).module
    fast(x)
    model[0].weight.data = model[0].weight.data.t()
    assert_close(fast(x), model(x))


def test_threads_that_wait_for_a_new_graph_run_it():
    model, x = ConvNet(), image()
    fast = rewrite.optimize(model, (x,), freeze=True).module
    fast(x)
    model.load_state_dict(ConvNet().state_dict())
    graph, results, start = fast.graph, [], threading.Barrier(3)
    threads = [
        threading.Thread(target=lambda: results.append((start.wait(), fast(x))[1]))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert fast.graph is not graph
    assert_close(results, [model(x)] * 3)


def test_a_method_is_in_the_mode_of_its_module():
    assert rewrite.optimize(nn.Linear(8, 8).forward, (randn(2, 8),)).module.train().training


@pytest.mark.parametrize("core", [False, True])
def test_a_captured_tensor_is_no_literal_for_being_cloned(core):
    scale, x = torch.tensor(0.5), randn(2, 4, 8)

    class Model(nn.Module):
        def forward(self, q):
            return (q @ q.mT * scale.clone()).softmax(-1) @ q

    program = torch.export.export(Model(), (x,))
    result = rewrite.optimize(program.run_decompositions() if core else program)
    scale.fill_(0.01)
    assert result.report.counts["attention"] == 1
    assert_close(result.module(x), Model()(x))


@pytest.mark.parametrize("window", [(2, 2), [2, 2]])
def test_exporting_the_model_again_does_not_count_as_a_change(window):
    model, x = torch.nn.Conv2d(3, 4, window, window).eval(), torch.randn(1, 3, 8, 8)
    model.kernel_size = model.stride = window
    module = rewrite.optimize(model, (x,), freeze=True).module
    torch.export.export(model, (x,))
    with rewrite.record_kernels() as calls:
        torch.testing.assert_close(module(x), model(x))
    assert calls


def test_nor_does_it_for_settings_that_two_attributes_share():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu() * self.first["scale"] * self.second["size"][0]

    model, x = Model(4, 4).eval(), torch.randn(2, 4)
    model.first = model.second = {"scale": 2, "size": (3, 8)}
    module = rewrite.optimize(model, (x,), freeze=True).module
    torch.export.export(model, (x,))
    with rewrite.record_kernels() as calls:
        torch.testing.assert_close(module(x), model(x))
    assert calls
    model.second["scale"] = 5
    with pytest.warns(UserWarning, match="has changed"):
        torch.testing.assert_close(module(x), model(x))


def test_one_element_of_a_long_array_and_the_sign_of_a_zero_are_seen():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.zero = np.ones(10_000, dtype=np.float32), 0.0

        def forward(self, x):
            return x * torch.tensor(self.table[:3]), 1 / (x * self.zero)

    x = torch.randn(3)
    for change in (lambda m: m.table.put(1, 5), lambda m: setattr(m, "zero", -0.0)):
        fast = rewrite.optimize(model := Table(), (x,)).module
        change(model)
        with pytest.warns(UserWarning, match="runs the model itself"):
            torch.testing.assert_close(fast(x), model(x))


def test_a_call_copies_no_array_to_see_that_it_is_unchanged():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = np.ones(1 << 20, dtype=np.float32)

        def forward(self, x):
            return x * float(self.table[0])

    fast = rewrite.optimize(model := Table(), (x := randn(3),)).module
    assert_close(fast(x), model(x))
    tracemalloc.start()
    try:
        fast(x)
        assert tracemalloc.get_traced_memory()[1] < model.table.nbytes // 2
    finally:
        tracemalloc.stop()
