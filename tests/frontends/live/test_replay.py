"""A call that is played from a tape gives what the same call gives step by step."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close

import rewrite
from rewrite.replacements.runtime import recorder, replay, selector, tape, tuner, weights
from tests.acceptance.cases import Net

ops = torch.ops.rewrite


@pytest.fixture(autouse=True)
def played(monkeypatch):
    """The tapes that have been played to their end."""
    found, play = [], tape.Tape.play

    def counted(self, *args):
        results = play(self, *args)
        found.extend([] if results is None else [self])
        return results

    monkeypatch.setenv("REWRITE_KERNELS", "native")
    monkeypatch.setattr(tape.Tape, "play", counted)
    with torch.no_grad():
        yield found


def block(m, x):
    q, k, v = (f(x).unflatten(-1, (2, 8)).transpose(1, 2) for f in (m.q, m.k, m.v))
    y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    return m.ln(m.out(F.dropout(y, 0.1, False)) + x), k


def network(program=block):
    layers = {name: nn.Linear(16, 16) for name in ("q", "k", "v", "out")}
    return Net(program, **layers, ln=nn.LayerNorm(16))


def warmed(model, *args, **options):
    module = rewrite.optimize(model, args, **{"freeze": True, **options}).module
    for _ in range(2):
        module(*args)
    return module


@pytest.mark.parametrize("freeze", [False, True])
def test_each_size_gets_its_tape_and_each_call_its_own_results(freeze, played):
    model, sizes = network(), {"args": ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)}
    module = warmed(model, randn(2, 5, 16), dynamic_shapes=sizes, freeze=freeze)
    inputs = [randn(2, length, 16) for _ in range(4) for length in (3, 40)]
    found = [module(x) for x in inputs]
    assert len(set(map(id, played))) >= 2
    for x, got in zip(inputs, found, strict=True):
        assert_close(got, model(x), check_stride=True)
        with rewrite.record_kernels() as calls:
            assert_close(got, module(x), rtol=0, atol=0)
        assert calls


def test_other_strides_offsets_and_modes_are_not_taken_for_the_recorded_ones(played):
    model = network()
    module = warmed(model, randn(2, 5, 16))
    others = randn(2, 5, 32)[..., 7:23], randn(16, 5, 2).permute(2, 1, 0), randn(3, 5, 16)[1:]
    for x in others:
        for mode in (torch.no_grad, torch.inference_mode):
            for _ in range(4):
                with mode():
                    got = module(x.normal_())
                assert_close(got, model(x))
                assert got[0].is_inference() == (mode is torch.inference_mode)
    assert played


def test_arguments_that_shared_a_storage_may_not(played):
    model = network(lambda m, x, y: m.out(m.q(x).relu()) + y)
    x, y = randn(5, 16), randn(5, 16)
    module = rewrite.optimize(model, (x, y), freeze=True).module
    for args in [(x, x[:])] * 3 + [(x, y)] * 3 + [(y, y[:]), (y, y)]:
        assert_close(module(*args), model(*args))
    assert len(played) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight[3, 3].add_(1),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.bias.data[5].add_(1),
        lambda layer: setattr(layer, "weight", nn.Parameter(randn(16, 16))),
        lambda layer: weights.clear(),
        lambda layer: selector.forget(),
    ],
)
def test_a_tape_follows_its_weights(change, played):
    model, x = network(), randn(2, 5, 16)
    module = warmed(model, x)
    change(model.out)
    for _ in range(4):
        played.clear()
        assert_close(module(x), model(x))
    assert played


def test_a_view_of_the_whole_result_stays_another_tensor(played):
    def program(m, x):
        y = m.out(m.q(x).relu()).relu()
        return y.view(-1, 16).t_() + 1, y + 2

    model, x = network(program), randn(16, 16)
    assert_close(warmed(model, x)(x), model(x))
    assert played


def test_a_tape_keeps_no_tensor_alive(played):
    model, x = network(), randn(2, 5, 16)
    module = warmed(model, x)
    held = [weakref.ref(t.untyped_storage()) for t in (x, model.out.weight, *module(x))]
    del model, module, x
    gc.collect()
    assert played and [ref() for ref in held] == [None] * 4


@pytest.mark.parametrize(
    "program",
    [
        lambda m, x: m.out(m.q(x).mT.reshape(16, 16)),
        lambda m, x: m.out(m.q(x).mT),
        lambda m, x: ops.linear(x, m.q(x), frozen=True),
        lambda m, x: ops.rms_norm(m.q(x)[:0], m.k.bias),
    ],
    ids=["a reshape copies", "a launch copies", "a computed weight", "no kernel runs"],
)
def test_what_no_launch_does_is_not_left_out(program, played):
    model = network(program)
    module = warmed(model, randn(16, 16))
    for x in randn(3, 16, 16):
        assert_close(module(x), model(x))
    assert not played


@pytest.mark.parametrize("mode", ["library", "auto"])
def test_a_weight_that_the_library_has_packed(mode, played, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    choose = tuner.TUNER.choose

    def library_wins(operator, kernel, call):
        is_timed = kernel.trial(call) is not None
        return tuner.Choice(None, "faster") if is_timed else choose(operator, kernel, call)

    monkeypatch.setattr(tuner.TUNER, "choose", library_wins)
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))
    module = warmed(model, randn(128, 512))
    for x in randn(2, 128, 512):
        assert_close(module(x), model(x))
    assert len(weights._entries) and not played


def test_a_gradient_and_a_freed_storage_go_step_by_step(played):
    model, x = network(lambda m, x: m.out(m.q(x).relu()).relu()), randn(5, 16)
    module = warmed(model, x, freeze=False)
    module(x)
    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(f(x).sum(), model.q.weight) for f in (module, model)))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        module(x)
    assert len(played) == 1


def test_threads_play_one_tape_at_once(played):
    model, inputs = network(), list(randn(64, 2, 40, 16))
    module = warmed(model, inputs[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(module.__call__), inputs))
    assert_close(found, [model(x) for x in inputs])
    assert len(played) >= 64


def test_the_number_of_tapes_and_the_size_of_an_arena_are_limited(played, monkeypatch):
    monkeypatch.setattr(replay, "MOST_TAPES", 2)
    module = warmed(network(), randn(2, 5, 16), dynamic_shapes={"args": ({1: Dim.DYNAMIC},)})
    for length in (6, 7, 5):
        module(randn(2, length, 16))
    monkeypatch.setattr(recorder, "MOST_ARENA_BYTES", 64)
    for _ in range(3):
        module(randn(2, 9, 16))
    assert not played


@given(st.lists(st.tuples(*(st.integers(0, most) for most in (500, 6, 3))), min_size=1))
def test_blocks_that_are_in_use_together_never_overlap(wanted):
    blocks = [recorder._Block(0, size=n + 1, first=at, last=at + more) for n, at, more in wanted]
    total = recorder._arrange(blocks)
    for now in range(10):
        spans = sorted((b.offset, b.offset + b.size) for b in blocks if b.first <= now <= b.last)
        edges = [0, *(edge for span in spans for edge in span), total]
        assert edges == sorted(edges)


def step(m, x, past):
    """Two layers of a decoding step. The last key also reaches the result by itself."""
    caches = []
    for _ in range(2):
        q, k = (f(m.ln(x)).unflatten(-1, (2, 8)).transpose(1, 2) for f in (m.q, m.k))
        caches.append(keys := torch.cat([past, k], 2))
        y = F.scaled_dot_product_attention(q, keys, keys).transpose(1, 2).flatten(2)
        x = m.out(y) + x
    return x, k, *caches


@pytest.mark.parametrize("batch", [1, 3])
def test_one_tape_serves_a_cache_of_any_length(played, batch):
    model, x = network(step), randn(batch, 1, 16)
    shapes = ((None, {2: Dim.DYNAMIC}),)
    module = rewrite.optimize(
        model, (x, randn(batch, 2, 5, 8)), dynamic_shapes=shapes, freeze=True
    ).module
    calls = [(randn(batch, 1, 16), randn(batch, 2, length, 8)) for length in (3, 4, 5, 9, 300, 2)]
    results = [module(*call) for call in calls]
    assert_close(results, [model(*call) for call in calls])
    assert len(played) == len(calls) - 2 and len(set(map(id, played))) == 1
    assert len(played[0].segments) == 3


def test_a_gap_whose_result_changes_its_strides_ends_the_tape(played):
    def newest(m, x, past):
        x, _, _, keys = step(m, x, past)
        return ops.rms_norm(ops.rms_norm(keys[:, :, -1])), x

    model, x = network(newest), randn(2, 1, 16)
    shapes = ((None, {2: Dim.DYNAMIC}),)
    module = rewrite.optimize(
        model, (x, randn(2, 2, 5, 8)), dynamic_shapes=shapes, freeze=True
    ).module
    for length in (3, 4, 4, 5, 6, 7):
        past = randn(2, 2, length, 8)
        assert_close(module(x, past), model(x, past))
    assert len(played) == 1
