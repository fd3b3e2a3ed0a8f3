"""A trace leaves the model as it was. Caches are served, and other Python state is not lost."""

import copy
import dataclasses
import functools
import gc
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import rewrite

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TABLES = {}


@functools.lru_cache(4)
def cached_table(size):
    return torch.arange(size).sin()


def global_table(size):
    if size not in TABLES:
        TABLES[size] = torch.arange(size).cos()
    return TABLES[size]


class Slotted:
    __slots__ = ("table",)


class Net(nn.Module):
    shared = None

    def __init__(self, function):
        super().__init__()
        self.function, self.layer, self.inner = function, nn.Linear(8, 8), nn.Identity()
        self.value, self.count, self.items, self.tables = None, 0, [], {}
        self.nested, self.slotted = types.SimpleNamespace(deep=[{}]), Slotted()
        self.plain, self.steps = torch.zeros(8), itertools.count()
        self.register_buffer("short", torch.arange(2.0))
        self.inner.register_buffer("mean", torch.zeros(8))

    @functools.cached_property
    def table(self):
        return torch.arange(8.0)

    def forward(self, x):
        return self.function(self, self.layer(x).relu())


def fills_every_cache(m, y):
    if m.count < 8:
        m.count, m.value, m.short = 8, m.layer.bias * 2, torch.arange(8.0)
        m.inner.register_buffer("late", torch.zeros(8), persistent=False)
        m.inner.late[::2] = 1
        m.items.append(torch.ones(8))
        m.slotted.table = m.nested.deep[0]["table"] = m.tables[8] = torch.full((8,), 2.0)
    if Net.shared is None:
        Net.shared = torch.arange(8.0) / 2
    held = m.value, m.short, m.inner.late, m.items[0], m.slotted.table, m.tables[8], m.table
    return (
        y + sum(held) + m.nested.deep[0]["table"] + Net.shared + cached_table(8) + global_table(8)
    )


@pytest.fixture(autouse=True)
def empty_caches():
    Net.shared = None
    TABLES.clear()
    cached_table.cache_clear()


def assert_untouched(model, items):
    assert (model.value, model.count, model.tables, model.nested.deep) == (None, 0, {}, [{}])
    assert model.items is items and not items and len(model.short) == 2
    assert not hasattr(model.inner, "late") and not hasattr(model.slotted, "table")
    assert "table" not in vars(model) and Net.shared is None
    assert not TABLES and not cached_table.cache_info().currsize


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_caches_are_served_and_left_empty(freeze):
    model, x = Net(fills_every_cache), randn(4, 8)
    items, before = model.items, x.clone()
    result = rewrite.optimize(model, (x,), freeze=freeze)
    assert_untouched(model, items)
    assert result.report.counts["linear"] == 1
    for _ in range(2):  # the model's own call fills its caches, which is no change
        assert_close(result.module(x), model(x))
    assert torch.equal(x, before)
    model.count = 9
    with pytest.warns(UserWarning, match="`count`"):
        result.module(x)


def lazy_table(m, y):
    if m.value is None:
        m.value = torch.arange(8.0)
    return y + m.value + m.tables.setdefault(8, torch.ones(8))


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_cache_that_the_user_fills_or_writes_is_followed(freeze):
    model, x = Net(lazy_table), randn(4, 8)
    module = rewrite.optimize(model, (x,), freeze=freeze).module
    for change in (
        lambda: setattr(model, "value", randn(8)),
        lambda: model.value.mul_(2),
        lambda: model.tables.update({8: randn(8)}),
    ):
        change()
        for _ in range(2):
            with pytest.warns(UserWarning, match="a cache"):
                assert_close(module(x), model(x))
        model.value, model.tables = None, {}
        for _ in range(2):  # with no warning, before and after the model fills it
            assert_close(module(x), model(x))


def test_a_failed_trace_and_explain_leave_nothing():
    model = Net(lambda m, y: y if fills_every_cache(m, y).sum() > 0 else -y)
    items = model.items
    with pytest.raises(rewrite.ExportError):
        rewrite.optimize(model, (randn(4, 8),))
    model.function = fills_every_cache
    assert rewrite.explain(model, (randn(4, 8),)).counts["linear"] == 1
    assert_untouched(model, items)


def test_a_distribution_keeps_nothing_that_the_trace_has_computed():
    model, x = Net(lambda m, y: y * m.value.probs), randn(4, 8)
    model.value = torch.distributions.Categorical(logits=randn(8), validate_args=False)
    fast = rewrite.optimize(model, (x,)).module
    assert "probs" not in vars(model.value)
    assert_close(fast(x), model(x))


def test_a_captured_tensor_that_is_only_read_is_not_written_back():
    hidden, x = (randn(8) > 0).expand(4, 8), randn(4, 8)
    assert_close(rewrite.optimize(lambda x: x * ~hidden, (x,)).module(x), x * ~hidden)


def recurrent(m, y):
    m.value = y if m.value is None else y + m.value
    return m.value


def counted(m, y):
    m.count += 1
    return y * m.count


def drawn_once(m, y):
    m.value = torch.randn(8) if m.value is None else m.value
    return y + m.value


def first_input(m, y):
    if m.value is None:
        m.value = torch.zeros(4, 8)
        m.value[:] = y
    return y - m.value


def accumulated(m, y):
    m.value = torch.zeros(4, 8) if m.value is None else m.value
    m.value[0] += 1
    return y + m.value


def set_up(m, y):
    if not m.count:
        m.count = 1
        m.inner.mean.add_(1)
    return y + m.inner.mean


@pytest.mark.parametrize(
    "function",
    [
        recurrent,
        counted,
        drawn_once,
        first_input,
        accumulated,
        set_up,
        lambda m, y: y * random.random(),
        lambda m, y: y * np.random.rand(),
        lambda m, y: y * next(m.steps),
    ],
)
def test_state_that_changes_the_second_result_is_refused(function):
    model = Net(function)
    with pytest.raises(rewrite.ExportError, match=r"keeps state in .*(value|count|random|steps)`"):
        rewrite.optimize(model, (randn(4, 8),))
    assert (model.value, model.count) == (None, 0) and not model.inner.mean.any()
    assert next(model.steps) == 0


def seeded(m, y):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return y + randn(8)


def assigns_data(m, y):
    m.inner.mean.data = m.inner.mean + 1
    return y + m.inner.mean


@pytest.mark.parametrize(("function", "what"), [(seeded, "random state"), (assigns_data, "data")])
def test_what_no_graph_can_do_is_refused(function, what):
    model, x, state = Net(function), torch.ones(4, 8), torch.get_rng_state()
    with pytest.raises(rewrite.ExportError, match=what):
        rewrite.optimize(model, (x,))
    assert torch.equal(torch.get_rng_state(), state) and not model.inner.mean.any()


def warmed_up(m, y):
    m.count += 1
    return y if m.count < 3 else -y


def recorded(m, y):
    m.value = y.mean()
    return y


def averaged(m, y):
    m.inner.mean = m.inner.mean / 2 + y.mean(0)
    return y - m.inner.mean


@pytest.mark.parametrize("function", [warmed_up, recorded, averaged])
@torch.no_grad()
def test_for_other_state_the_model_itself_runs(function):
    model, x = Net(function), randn(4, 8)
    twin, first = copy.deepcopy(model), model.inner.mean
    with pytest.warns(UserWarning, match="keeps state in"):
        fast = rewrite.optimize(model, (x,), freeze=True).module
    copied = copy.deepcopy(fast)
    wanted = [twin(x) for _ in range(4)]
    with pytest.warns(UserWarning, match="runs the model itself"):
        assert_close([fast(x) for _ in range(4)], wanted)
    assert_close((model.value, model.count), (twin.value, twin.count))
    assert not first.any()
    if function is averaged:  # the graph writes the buffer, and a copy has its own
        assert_close([copied(x) for _ in range(4)], wanted)
    else:
        with pytest.raises(RuntimeError, match="no model to run"):
            copied(x)


@torch.no_grad()
def test_state_that_is_written_in_place_stays_in_the_graph():
    def function(m, y):
        m.inner.mean += y.mean(0)
        m.plain += 1
        return y + m.inner.mean + m.plain + m.table

    model, x = Net(function), randn(4, 8)
    twin, fast = copy.deepcopy(model), rewrite.optimize(model, (x,)).module
    assert not model.plain.any()
    assert_close([fast(x) for _ in range(3)], [twin(x) for _ in range(3)])


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor

    def __post_init__(self):
        self.device = self.keys.device


torch.export.register_dataclass(Cache)


def test_an_argument_that_the_model_extends_is_extended():
    def step(x, cache):
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys.sum(0)

    cache = Cache(first := randn(2, 8))
    with pytest.warns(UserWarning, match=r"keeps state in `args\[1\]`"):
        fast = rewrite.optimize(step, (x := randn(1, 8), cache)).module
        assert cache.keys is first
        assert_close(fast(x, cache), first.sum(0) + x[0])
    assert len(cache.keys) == 3


def test_a_hook_that_records_is_called():
    model, x, seen = Net(lambda m, y: y), randn(4, 8), {}
    model.layer.register_forward_hook(lambda _, args, y: seen.update(y=y))
    with pytest.warns(UserWarning, match="hooks of layer"):
        fast = rewrite.optimize(model, (x,)).module
        assert not seen
        assert_close(fast(x), seen["y"].relu())


def test_a_random_activation_is_not_run_to_see_what_it_is():
    x, state = torch.ones(8), torch.get_rng_state()
    result = rewrite.optimize(lambda x: torch.rrelu(x * x.sigmoid() - 7, training=True), (x,))
    assert result.report.counts["silu"] and torch.equal(torch.get_rng_state(), state)


def test_a_function_is_not_placed_in_this_package():
    report = rewrite.optimize(lambda x: x * x.sigmoid(), (randn(8),)).report
    assert report.counts["silu"] and "export.py" not in str(report)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("function", "change"),
    [
        (lambda m, y: y * torch.from_numpy(m.value), lambda m: m.value.fill(2)),
        (lambda m, y: y if m.layer.bias.requires_grad else -y, lambda m: m.requires_grad_(False)),
    ],
)
def test_an_array_and_a_flag_of_a_weight_are_followed(function, change, freeze):
    model, x = Net(function), randn(4, 8)
    model.value = np.ones(8, np.float32)
    result = rewrite.optimize(model, (x,), freeze=freeze)
    assert result.report.counts["linear"]
    assert_close(result.module(x), model(x))
    change(model)
    with pytest.warns(UserWarning, match="has changed"):
        assert_close(result.module(x), model(x))


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_model():
    other = {"__name__": "other", "count": 0}  # a module that times collections, as Hypothesis does
    exec("def callback(*_):\n    global count\n    count += 1", other)

    def model(x):
        gc.collect(0)
        return x * x.sigmoid()

    gc.callbacks.append(other["callback"])
    try:
        result = rewrite.optimize(model, (x := randn(3),))
    finally:
        gc.callbacks.remove(other["callback"])
    assert other["count"] and result.report.counts == {"silu": 1}
    assert_close(result.module(x), model(x))
