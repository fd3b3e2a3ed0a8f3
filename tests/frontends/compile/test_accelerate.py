"""`rewrite.accelerate`, and what the graphs of one model share."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.testing import assert_close

import rewrite
from rewrite.frontends.compile import accelerate
from rewrite.strict import FallbackWarning, InternalError, give_up
from rewrite.weights import packing, sharing
from tests.frontends.support import RELU_TO_TANH, total

GUARDS = "torch._dynamo.guards.CheckFunctionManager.build_guards"
long = pytest.mark.long


@pytest.fixture(autouse=True)
def inference():
    rewrite.compile_reports(clear=True)
    with torch.no_grad():
        yield


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(self.gate(x).relu() * self.up(x))


def language_model(kind):
    sizes = dict(vocab_size=99, num_hidden_layers=1, num_attention_heads=4, pad_token_id=0)
    sizes |= {} if kind == "decoder" else dict(num_decoder_layers=1)
    if kind == "decoder":
        config = transformers.LlamaConfig(hidden_size=48, intermediate_size=40, **sizes)
        return transformers.LlamaForCausalLM(config).eval()
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=40, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("kind", "requests", "most"),
    [
        ("decoder", [(1, 5), (1, 9), (2, 7), (3, 8), (5, 4)], 4),
        # The encoder; a cache that is empty, of one token, as long as the batch, and of any length.
        pytest.param("encoder and decoder", [(2, 7), (3, 9)], 5, marks=long),
    ],
)
def test_generate_takes_few_graphs_for_any_request(kind, requests, most):
    plain = language_model(kind)
    fast = rewrite.accelerate(copy.deepcopy(plain), freeze=True)
    options = dict(min_new_tokens=4, max_new_tokens=4, output_logits=True)
    for shape in requests:
        ids = torch.randint(3, 99, shape)
        ids[1:, :2] = 0
        got, want = (
            m.generate(ids, attention_mask=ids.sign(), return_dict_in_generate=True, **options)
            for m in (fast, plain)
        )
        assert_close(got.logits, want.logits, atol=1e-4, rtol=1e-4)
    reports = rewrite.compile_reports()
    assert 2 <= len(reports) <= most
    assert all(report.counts["sdpa_call"] + report.counts["attention"] for report in reports)


def test_it_works_in_place_on_parts_too_and_can_be_undone():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.ReLU())), randn(3, 8)
    before, layer = model(x), model[0][0]
    assert rewrite.accelerate(model, rewrite.parse(RELU_TO_TANH)) is model
    assert_close([model(x), model[0](x)], [layer(x).tanh()] * 2)
    assert_close([copy.deepcopy(model)(x), pickle.loads(pickle.dumps(model))(x)], [before] * 2)
    assert_close(torch.export.export(model, (x,)).module()(x), before)
    assert_close(torch.vmap(model)(x), before)
    assert_close(rewrite.accelerate(model, freeze=True)(x), before)
    count = len(rewrite.compile_reports())
    assert_close(rewrite.restore(model)(x[None]), before[None])
    assert len(rewrite.compile_reports()) == count == 3


def test_hooks_gradients_and_changed_weights_are_followed():
    plain, x, seen = Gated(), randn(3, 8), []
    fast = rewrite.accelerate(copy.deepcopy(plain), freeze=True)
    fast(x)
    for model in (plain, fast):
        model.gate.weight.mul_(2)
        model.register_forward_hook(lambda module, args, y: y + 1)
    assert_close(fast(x), plain(x))
    with torch.enable_grad(), pytest.warns(UserWarning, match="records gradients"):
        seen += [torch.autograd.grad(m(x).sum(), list(m.parameters())) for m in (plain, fast)]
    assert_close(*seen)


def test_what_cannot_be_traced_runs_as_before():
    class Branching(Gated):
        def forward(self, x):
            self.calls.append(len(x))
            if x.sum().item() > 0:
                return super().forward(x)
            raise KeyError("its own")

    model, x = Branching(), randn(3, 8).abs()
    model.calls = []
    want = model(x)
    assert_close(rewrite.accelerate(model)(x), want)
    with pytest.raises(KeyError, match="its own"):
        model(-x)
    assert model.calls == [3, 3, 3]


@pytest.mark.parametrize("place", ["rewrite.frontends.compile.accelerate.backend", GUARDS])
def test_a_failed_compile_runs_the_original_and_says_so_once(monkeypatch, place):
    def broken(*_, **__):
        raise RuntimeError("it fails")

    model, x = nn.Sequential(Gated(), Gated()), randn(3, 8)
    want = model(x)
    monkeypatch.setattr(place, broken)
    with pytest.raises(InternalError, match="it fails"):
        rewrite.accelerate(model)(x)
    monkeypatch.delenv("REWRITE_STRICT")
    with pytest.warns(FallbackWarning, match="Sequential.*it fails") as said:
        rewrite.accelerate(model)
        assert_close([model(x), model(x[None])], [want, want[None]])
    assert len(said) == 1


def test_a_strict_failure_of_the_back_end_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(accelerate, "backend", lambda *_: give_up("a planted fault"))
    with pytest.raises(InternalError, match=r"^a planted fault$"):
        rewrite.accelerate(Gated())(randn(3, 8))


def test_a_bad_input_gets_eager_modes_error_and_costs_no_later_call():
    model = rewrite.accelerate(Gated())
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes"):
        model(randn(3, 5))
    model(randn(3, 8))
    assert total().counts["linear"]


def test_dynamos_settings_are_unchanged_during_a_call():
    def settings():
        config = torch._dynamo.config
        return config.recompile_limit, config.assume_static_by_default, config.specialize_float

    model, seen = rewrite.accelerate(Gated()), []
    model.up.register_forward_hook(torch.compiler.disable(lambda *_: seen.append(settings())))
    model(randn(3, 8))
    assert seen == [settings()]


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="Module, not function"):
        rewrite.accelerate(lambda x: x)
    with pytest.raises(TypeError, match="True or False"):
        rewrite.accelerate(Gated(), freeze="yes")


def test_a_long_wait_is_shown_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(accelerate, "QUIET_SECONDS", 0)
    rewrite.accelerate(Gated())(randn(3, 8))
    assert "preparing" not in capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    rewrite.accelerate(Gated())(randn(3, 8))
    assert "preparing Gated" in capsys.readouterr().err


def test_graphs_share_their_constants_and_free_them_with_the_model():
    def held():
        gc.collect()
        return [weakref.ref(t) for t in sharing._known.values()]

    before, model = len(held()), rewrite.accelerate(Gated(), freeze=True)
    model(randn(3, 8))
    first, packed = held(), len(packing._entries)
    model(randn(2, 3, 8))
    assert len(rewrite.compile_reports()) == 2
    assert len(held()) == len(first) > before and len(packing._entries) == packed
    del model
    gc.collect()
    assert len(held()) == before


def test_equal_models_do_not_follow_each_others_weights():
    class Turned(nn.Linear):
        def forward(self, x):
            return (x @ self.weight).relu()

    one, x = Turned(8, 8), randn(3, 8)
    other, want = copy.deepcopy(one), one(x)
    for model in (one, other):
        rewrite.accelerate(model, freeze=True)(x)
    one.weight.zero_()
    assert_close([other(x), one(x)], [want, want * 0])


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", [(), ("padding",), ("padding", "causal")])
def test_pytorchs_own_encoder_layer_is_fused(norm_first, masks):
    activation = "gelu" if norm_first else "relu"
    model = nn.TransformerEncoderLayer(
        16, 2, 24, activation=activation, batch_first=True, norm_first=norm_first
    ).eval()
    x, padding = randn(3, 5, 16), torch.arange(5) > torch.tensor([[4], [1], [2]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    args = x, causal if "causal" in masks else None, padding if "padding" in masks else None
    want = model(*args)
    assert_close(rewrite.accelerate(model, freeze=True)(*args), want)
    counts = total().counts
    assert counts["attention"] + counts["sdpa_call"] == 1 and counts["linear"]


@pytest.mark.parametrize("need_weights", [False, True])
def test_pytorchs_own_attention_layer(need_weights):
    model, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), randn(3, 5, 16)
    options = dict(key_padding_mask=randn(3, 5).cummax(1)[1] > 2, need_weights=need_weights)
    want = model(x, x, x, **options)
    assert_close(rewrite.accelerate(model, freeze=True)(x, x, x, **options), want)
    counts = total().counts
    assert counts["attention"] + counts["sdpa_call"] == (not need_weights)


def test_a_module_that_keeps_its_compiled_call_in_a_pickle_pickles_plain():
    model, x = rewrite.accelerate(nn.LSTM(4, 4)), randn(3, 4)
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert other._compiled_call_impl is None
        assert_close(other(x), model(x))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.scale, self.table = nn.ModuleList([Gated(), Gated()]), 2, {"shift": 1}
        self.register_buffer("mask", torch.ones(8))

    def forward(self, x):
        for part in self.parts:
            x = F.dropout(part(x), 1.0, self.training)
        return x * self.scale * self.mask + self.table["shift"] + getattr(self.mask, "more", 0)


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "a number": lambda m: setattr(m, "scale", 3),
    "an item": lambda m: m.table.update(shift=5),
    "a mode": lambda m: m.train(),
    "a hook": lambda m: m.parts[1].up.register_forward_hook(lambda *a: a[2] + 1),
    "a layer": lambda m: m.parts.append(copy.deepcopy(m.parts[0])),
    "a class": lambda m: setattr(m.parts[0].down, "__class__", Negated),
    "a method": lambda m: setattr(m.parts[0].up, "forward", lambda x: x.repeat(1, 2)),
    "no bias": lambda m: setattr(m.parts[1].down, "bias", None),
    "a shape": lambda m: setattr(m.mask, "data", torch.full((3, 1), 0.5)),
    "strides": lambda m: setattr(w := m.parts[0].up.weight, "data", w.T.contiguous().T),
    "a tensor's attribute": lambda m: setattr(m.mask, "more", 4),
}


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("change", CHANGES)
def test_the_guards_that_are_skipped_miss_no_change(change):
    plain, x = Scaled().eval(), randn(3, 8)
    fast = rewrite.accelerate(copy.deepcopy(plain))
    for _ in range(3):
        assert_close(fast(x), plain(x))
    (entry,) = _debug_get_cache_entry_list(fast._compiled_call_impl.entry.__code__)
    assert "['weight']" not in str(entry.guard_manager)
    for model in (plain, fast):
        CHANGES[change](model)
    for _ in range(3):
        assert_close(fast(x), plain(x))


def test_a_layer_that_is_replaced_is_freed_at_once():
    fast = rewrite.accelerate(Scaled())
    fast(randn(3, 8)), fast(randn(3, 8))
    weight = weakref.ref(fast.parts[0].up.weight)
    fast.parts[0].up = nn.Linear(8, 16)
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("groups", [1, 6])
def test_without_freeze_kernels_read_the_weights_in_place(groups):
    layers = nn.Conv2d(6, 6, 3, groups=groups), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
    plain = nn.Sequential(
        *layers, nn.Conv2d(6, 4, 1), nn.Flatten(), nn.Linear(36, 5), nn.LayerNorm(5)
    )
    model, x, packed = copy.deepcopy(plain.eval()), randn(2, 6, 8, 8), len(packing._entries)
    fast = torch.compile(model, backend="rewrite", dynamic=False)
    for _ in range(2):
        with rewrite.record_kernels() as calls:
            assert_close(fast(x), plain(x))
        assert [call.operator for call in calls] == ["conv", "conv", "linear", "layer_norm"]
        for name, tensor in plain.state_dict().items():
            tensor.numpy()[...] = model.state_dict()[name].numpy()[...] = (tensor + 0.3).numpy()
    (program,) = total().programs
    assert program.segments == [range(len(program.steps))]
    assert len(packing._entries) <= packed
