"""Repeated layers are rewritten once, and another process need not rewrite them at all."""

import copy
import gc
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from rewrite import cache
from rewrite.compat.tracers import aot
from rewrite.frontends import pipeline
from rewrite.frontends.compile import inference, partition
from rewrite.weights import packing, sharing
from tests.frontends.support import RELU_TO_TANH


@pytest.fixture(autouse=True)
def work(monkeypatch, tmp_path):
    """Counts the traces and the runs of the engine, with a cache of the test's own for graphs."""
    counts = dict(traced=0, rewrite_graph=0)

    def counted(name, function):
        return lambda *a: counts.update({name: counts[name] + 1}) or function(*a)

    for owner, name in ((aot, "traced"), (pipeline, "rewrite_graph")):
        monkeypatch.setattr(owner, name, counted(name, getattr(owner, name)))
    monkeypatch.setattr(inference, "source_hash", lambda: str(tmp_path))
    monkeypatch.setattr(inference, "MIN_CACHED", 1)
    monkeypatch.setattr(partition, "MIN_CALLS", 3)
    with torch.no_grad():
        yield counts


class Layer(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x)) * 0.5


def stack(kind=Layer):
    return nn.Sequential(*(kind() for _ in range(partition.MIN_REPEATS))).eval()


def afresh(model, x, **options):
    """As in a new process, which has only the cache."""
    torch.compiler.reset()
    return rewrite.accelerate(copy.deepcopy(model), **options)(x)


def test_layers_share_one_rewrite_and_keep_their_own_weights_and_names(work):
    model = stack()
    fast = rewrite.accelerate(copy.deepcopy(model), freeze=True)
    for x in (randn(2, 3, 8), randn(5, 4, 8)):
        assert_close(fast(x), model(x))
    assert work == dict(traced=1, rewrite_graph=1)
    (report,) = rewrite.compile_reports()
    places = [done.place.module for done in report.applied if done.rule == "gated_unit"]
    assert places == [str(at) for at in range(len(model))]
    numbers = sorted(done.number for done in report.applied)
    assert numbers == list(range(1, len({done.place.node for done in report.applied}) + 1))
    for each in (model, fast):
        each[3].up.weight.mul_(3)
    assert_close(fast(x), model(x))
    assert work["rewrite_graph"] == 1


def test_a_layer_whose_values_decide_otherwise_gets_its_own_rewrite(work):
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)
            self.register_buffer("scale", torch.tensor(0.5))

        def forward(self, x):
            return (self.linear(x) * self.scale).relu() + x

    model, x = stack(Normed), randn(2, 3, 8)
    model[2].scale.fill_(-2)
    assert_close(afresh(model, x, freeze=True), model(x))
    assert work["rewrite_graph"] == 2
    model[4].scale.fill_(3)
    assert_close(afresh(model, x, freeze=True), model(x))
    assert work == dict(traced=2, rewrite_graph=3)


def test_a_fold_that_would_overflow_in_one_layer_is_not_made_there():
    model, x = stack(), randn(2, 3, 8)
    for layer in model:
        layer.forward = lambda x, layer=layer: (layer.up(x * 1e-9) * 1e3).tanh()
    model[3].up.weight.fill_(1e36)
    want = model(x)
    assert_close(rewrite.accelerate(model, freeze=True)(x), want)
    assert rewrite.compile_reports()[-1].counts["linear_scale"] == len(model) - 1


def test_a_layer_that_writes_to_its_input_is_not_cut_out():
    class Writing(Layer):
        def forward(self, x):
            return x.add_(super().forward(x))

    model, x = nn.Sequential(nn.Tanh(), *stack(Writing)), randn(2, 3, 8)
    assert_close(afresh(model, x, freeze=True), model(x))
    assert rewrite.compile_reports()[-1].counts["gated_unit"] == len(model) - 1


def test_the_cache_saves_all_the_work_and_gives_the_same_report(work):
    model, other, x = Layer(), Layer(), randn(2, 3, 8)
    assert_close([afresh(m, x, freeze=True) for m in (model, other)], [model(x), other(x)])
    assert work == dict(traced=1, rewrite_graph=1)
    first, second = rewrite.compile_reports()
    assert first == second and first.applied


def test_the_cache_knows_rules_freezing_dtypes_and_strides_apart(work):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), randn(3, 8)
    assert_close(afresh(model, x), model(x))
    for name in ("tanh", "sigmoid"):
        rules = rewrite.parse(RELU_TO_TANH.replace("tanh", name))
        assert_close(afresh(model, x, rules=rules), getattr(model[0](x), name)())
    assert_close(afresh(model, x, freeze=True), model(x))
    assert_close(afresh(model, x.T.contiguous().T), model(x))
    assert_close(afresh(model.double(), x.double()), model(x.double()))
    assert work["rewrite_graph"] == 6


def test_a_guard_that_tracing_added_comes_back_from_the_cache(monkeypatch, work):
    """A decomposition may branch on a size where Dynamo's own trace did not."""
    op = torch.ops.aten.sin.default
    branching = {op: lambda x: x + 1 if len(x.shape) and x.shape[0] > 4 else x - 1}
    monkeypatch.setattr(inference.decompositions, "DECOMPOSITIONS", branching)
    for traces, sizes in ((1, [6]), (2, [7, 3]), (3, [8])):
        torch.compiler.reset()
        fast = torch.compile(
            lambda x: x.sin(), backend="rewrite", dynamic=True, options={"check": False}
        )
        for size in sizes:
            assert fast(torch.zeros(size)).tolist() == [1 if size > 4 else -1] * size
        assert work["traced"] <= traces
        assert traces != 2 or work["traced"] == 2


def test_a_joined_weight_is_freed_once_it_is_packed(monkeypatch):
    model, x = Layer(64), randn(3, 64)
    fast = rewrite.accelerate(copy.deepcopy(model), freeze=True)
    assert_close([fast(x), fast(x[None])[0]], [model(x)] * 2)
    gc.collect()
    held = [x._held if type(x) is packing.Constant else x for x in sharing._known.values()]
    assert [x.dim() for x in held if x.numel() == 128 * 64] == [3]  # as panels, and only so
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    assert_close(fast(x), model(x))
    with torch.profiler.profile():
        assert_close(fast(x), model(x))


@pytest.mark.parametrize("damage", [lambda b: b[:-3], lambda b: b[:40] + b"\xff" + b[41:], bytes])
def test_a_damaged_entry_is_ignored(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    cache.store("key", list(range(99)))
    (path,) = (tmp_path / "built").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("key") == (list(range(99)) if damage is bytes else None)


def test_the_cache_is_bounded_and_drops_what_is_least_used(monkeypatch, tmp_path):
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    for number in range(20):
        cache.store(str(number), bytes(150))
        time.sleep(0.01)
        assert cache.load("0") == bytes(150)
    assert sum(path.stat().st_size for path in (tmp_path / "built").iterdir()) <= 1000
    assert cache.load("19") and not cache.load("1")


def test_a_cache_that_cannot_be_written_costs_only_time(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path / "file"))
    model, x = Layer(), randn(2, 8)
    assert_close(afresh(model, x, freeze=True), model(x))
    assert rewrite.compile_reports()[-1].applied


def test_constants_that_are_equal_for_one_set_of_weights_stay_apart_for_another():
    class Heads(nn.ModuleList):
        def forward(self, x):
            q, k, v = (head(x) for head in self)
            return q * k.sin() - v.cos()

    def head():
        return nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))

    model, x = Heads(head() for _ in range(3)).eval(), randn(3, 8)
    assert_close(afresh(model, x, freeze=True), model(x))
    for _, norm in model:
        norm.bias.normal_()
    assert_close(afresh(model, x, freeze=True), model(x))
    assert {"merge_qkv", "merge_pair"} & set(rewrite.compile_reports()[-1].counts)
