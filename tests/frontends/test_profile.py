"""`profile` says what ran where and why, and leaves all as it was. No test looks at a speed."""

import random
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close
from typer.testing import CliRunner

import rewrite
from rewrite.cli import app
from rewrite.compat.modules import compiled_call
from rewrite.frontends.profile import timeline
from rewrite.tools.profile import tables
from tests.frontends.support import RELU_TO_TANH, Block, tokens, total


@pytest.fixture(autouse=True)
def every_row(monkeypatch):
    monkeypatch.setattr(tables, "LEAST_SHARE", 0)


@pytest.fixture
def costliest(monkeypatch):
    """Choose the operator that takes the time."""

    def choose(operator):
        def samples(*args):
            found = measured(*args)
            return [s._replace(seconds=1.0 if s.operator == operator else 1e-6) for s in found]

        measured = timeline.samples
        monkeypatch.setattr(timeline, "samples", samples)

    return choose


def profile(*args, **kwargs):
    return rewrite.profile(*args, repeats=1, **kwargs)


def calls(row):
    return row.calls_before, row.calls_after


def line_of(function, offset):
    return f"test_profile.py:{function.__code__.co_firstlineno + offset}"


@pytest.mark.parametrize("depth", [2, 6])  # six are rewritten once
def test_calls_are_counted_by_module_and_operator(depth):
    model = nn.ModuleDict({"layers": nn.Sequential(*(Block() for _ in range(depth)))}).eval()
    model.forward = lambda x: model.layers(x)
    for _ in range(2):  # the second time, Dynamo and the cache could serve
        result = profile(model, tokens(), freeze=True)
        assert calls(result.operators["fused.attention"]) == (0, depth)
        assert calls(result.operators["aten.linear"]) == (6 * depth, 0)
        assert calls(result.modules["layers.*.down"]) == (depth, depth)
        assert result.report.counts["attention"] == depth
        assert len(result.traces) == 1 and not result.breaks
    assert sum(row.before for row in result.kinds.values()) == pytest.approx(result.before)
    assert sum(row.after for row in result.kinds.values()) == pytest.approx(result.after)
    assert result.modules["layers.*"].fused == pytest.approx(result.kinds["fused operators"].after)


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.up(x).relu()
        if x.sum() >= 0:
            x = x * 2
        print(end="")
        return self.down(x)


def test_each_graph_break_has_its_line_even_if_the_model_is_warm(monkeypatch):
    model, x = rewrite.accelerate(nn.Sequential(Breaks(), Breaks())), randn(2, 8)
    with torch.no_grad():
        want = model(x)
    before = [compiled_call(module) for module in model.modules()]
    assert total().counts
    for _ in range(2):
        result = profile(model, x)
        assert [b.source for b in result.breaks] == [line_of(Breaks.forward, n) for n in (2, 4)]
        assert "branching" in result.breaks[0].reason and "`print`" in result.breaks[1].reason
        assert "`forward` goes on after a break" in str(result)
        assert calls(result.modules["*.down"]) == (2, 2)
    assert [compiled_call(module) for module in model.modules()] == before
    with torch.no_grad(), rewrite.tracing("all"), rewrite.record_kernels() as kernels:
        assert_close(model(x), want)
    assert kernels and not rewrite.compile_reports()  # it has kept its graphs


def halving(x):
    x = x / x.max().item()
    while x.norm() > 1:
        x = x / 2
    return x.softmax(-1) @ x.mT


def test_the_rest_of_a_function_keeps_its_name():
    reasons = {trace.reason for trace in profile(halving, randn(4, 4)).traces}
    assert reasons == {"the first call of `halving`", "`halving` goes on after a break"}


def test_other_threads_keep_their_mode_of_tracing():
    served = rewrite.accelerate(nn.Linear(8, 8))

    @torch.compiler.disable
    def serve():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: served(randn(2, 8))).result()

    with rewrite.tracing("none"):
        assert profile(lambda x: (serve(), x.softmax(-1) @ x)[1], randn(4, 4)).traces
    assert not rewrite.compile_reports()


def test_a_nan_is_not_taken_for_a_write():
    assert profile(torch.relu, torch.tensor([torch.nan]).expand(4)).operators


def guarded(x):
    try:
        return torch.linalg.cholesky(x)
    except RuntimeError:
        return x


def test_a_function_that_the_back_end_leaves_to_python():
    result = profile(guarded, torch.eye(4))
    assert [b.source for b in result.breaks] == [line_of(guarded, 0)]
    assert calls(result.kinds["operators outside graphs"]) == (1, 1)
    assert "outside the rewritten graphs" in result.costliest.reason


class Steps(nn.Module):
    def forward(self, x, is_last):
        return x.sin() if is_last else x.cos()

    def run(self, x):
        return self(self(x, False), True)


def test_a_new_trace_names_its_guard():
    first, second = profile(Steps().run, randn(4)).traces
    assert first.reason == "the first call"
    assert "args[1] == False" in second.reason
    assert "\n" not in second.reason


def wrong_axis(q, k, v):
    return (q @ k.mT / 8).softmax(-2) @ v


def test_the_nearest_rule_of_the_costliest_call(costliest):
    costliest("aten.bmm")
    left = profile(wrong_axis, *randn(3, 2, 16, 16)).costliest
    assert (left.operator, left.rule) == ("aten.bmm", "attention")
    assert left.place.source == line_of(wrong_axis, 1)
    assert "wants softmax over the last axis" in left.reason


def test_a_rule_that_needs_freeze_says_so(costliest):
    costliest("aten.addmm")
    result = profile(nn.Linear(8, 8), randn(2, 8), rules=rewrite.builtin().only("pack_linear"))
    assert result.costliest.rule == "pack_linear"
    assert "freeze" in result.costliest.reason


def test_a_call_that_no_rule_is_near(costliest):
    costliest("aten.cumsum")
    result = profile(lambda x: x.relu().cumsum(0), x=randn(4), rules=rewrite.parse(RELU_TO_TANH))
    assert calls(result.operators["aten.tanh"]) == (0, 1)
    assert (result.costliest.operator, result.costliest.rule) == ("aten.cumsum", "")


class Cache:
    def __init__(self):
        self.keys, self.static = [], torch.zeros(2, 8)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.steps = nn.BatchNorm1d(8), 0

    def forward(self, x, cache):
        assert self.steps == len(cache.keys) == 0, "each call starts from the same state"
        self.steps += 1
        cache.keys.append(x)
        cache.static += 1
        return self.norm(x.mul_(2) + torch.rand(8)) + random.random()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_state_is_left_as_it_was(mode):
    model = Stateful()
    with mode():
        x, cache = randn(2, 8), Cache()

        def state():
            return x, cache.static, model.state_dict(), torch.get_rng_state()

        before, python = torch.utils._pytree.tree_map(torch.clone, state()), random.getstate()
        profile(model, x, cache=cache)
    assert_close(state(), before, rtol=0, atol=0)
    assert (model.steps, cache.keys, random.getstate()) == (0, [], python)
    assert not any(map(compiled_call, model.modules()))


def test_a_model_that_raises_is_left_as_it_was():
    model, cache = rewrite.accelerate(Stateful()), Cache()
    call = compiled_call(model)
    with pytest.raises(RuntimeError, match="size of tensor"):
        profile(model, randn(2, 3), cache)
    assert (compiled_call(model), model.steps, cache.static.sum()) == (call, 0, 0)


def test_names_stay_text():
    name = "[red]<b>&amp;:smile:\x1b\n"
    model = nn.Sequential()
    model.add_module(name, nn.Softmax(0))
    result, shown = profile(model, randn(4)), r"[red]<b>&amp;:smile:\x1b\n"
    assert result.modules[name].calls_before == 1
    assert f"  {shown} " in str(result) and "\x1b" not in str(result)
    assert shown in [part.text for part in ElementTree.fromstring(result.svg())]


def test_a_model_with_no_operator():
    result = profile(nn.Identity(), randn(4))
    assert result.costliest is None and not result.operators
    assert "between operators" in result.svg()


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (nn.Linear, {}, TypeError, "not the class Linear"),
        ("model.pt2", {}, TypeError, "not str"),
        (nn.LazyLinear(2), {}, ValueError, "call it once"),
        (torch.compile(nn.ReLU(), backend="eager"), {}, TypeError, "compiled already"),
        (nn.ReLU(), {"rules": "mine.rules"}, TypeError, "must be a RuleSet"),
        (nn.ReLU(), {"freeze": "yes"}, TypeError, "True or False"),
        (nn.ReLU(), {"repeats": 0}, ValueError, "above 0"),
    ],
)
def test_bad_input(model, options, error, message):
    with pytest.raises(error, match=message):
        rewrite.profile(model, randn(4), **options)


def does_not_export():
    return Breaks(), randn(2, 8)


def bad_example():
    return Breaks(), randn(2, 3)


def command(*arguments):
    return CliRunner().invoke(app, ["profile", "--repeats", "1", *map(str, arguments)])


def test_the_command_draws_a_model_that_does_not_export(tmp_path):
    done = command(f"{__name__}:does_not_export", "--freeze", "--svg", tmp_path / "out.svg")
    assert done.exit_code == 0, done.output
    for text in done.output, (tmp_path / "out.svg").read_text():
        assert "graph breaks: 2" in text and "fused.linear" in text


def test_the_command_takes_a_saved_program_and_does_not_draw_over_it(tmp_path):
    torch.export.save(torch.export.export(Block(), (tokens(),)), file := tmp_path / "model.pt2")
    assert "fused.attention" in command(file).output
    assert "would overwrite" in command(file, "--svg", file).output


@pytest.mark.parametrize("source", ["missing.pt2", f"{__name__}:bad_example"])
def test_the_command_fails_in_one_line(source):
    done = command(source)
    assert (done.exit_code, len(done.output.splitlines())) == (2, 1)
