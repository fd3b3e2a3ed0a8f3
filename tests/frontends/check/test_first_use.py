"""A wrong rule, fold, pass or kernel is named, and the model gives the right result without it."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from rewrite.engine.passes import cleanup
from rewrite.frontends.check import memory, trial
from rewrite.frontends.compile import inference
from rewrite.replacements.backends import cpu
from rewrite.replacements.selection import selector
from rewrite.strict import FallbackWarning, InternalError

WRONG = rewrite.parse(
    "rule wrong(x: T[*B]):\n    match: return tanh(x)\n    replace: return sin(x)"
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.squash, self.down = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)
        self.norm, self.gain = nn.RMSNorm(8), nn.Parameter(randn(8))

    def forward(self, x):
        return self.norm(self.down(self.squash(2 * self.up(x).relu()))) * self.gain.exp()


class Writing(Model):
    def forward(self, x):
        return x.add_(super().forward(x))


def optimized(model, x, **options):
    result = rewrite.optimize(model, (x,), **options)
    return result.module, result.report


def accelerated(model, x, **options):
    fast = rewrite.accelerate(copy.deepcopy(model), **options)
    fast(x.clone())
    return fast, sum(rewrite.compile_reports(clear=True), rewrite.Report())


ways = pytest.mark.parametrize("way", [optimized, accelerated])


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch, tmp_path):
    monkeypatch.delenv("REWRITE_STRICT")
    monkeypatch.setattr(inference, "source_hash", lambda: str(tmp_path))
    monkeypatch.setattr(selector, "_disabled", set())
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield
    selector.forget()


def repaired(way, blamed, model=None, **options):
    """The report, after one warning that blames something, and with right results."""
    model, x = model or Model().eval(), randn(3, 8)
    with pytest.warns(FallbackWarning, match=blamed) as said:
        fast, report = way(model, x, **options)
        for given in (x, randn(3, 8)):
            assert_close(fast(given.clone()), model(given.clone()), atol=1e-4, rtol=1e-4)
    assert [w.category for w in said].count(FallbackWarning) == 1
    return report


@ways
@pytest.mark.parametrize("kind", [Model, Writing])
def test_a_wrong_rule_is_named_with_its_place_and_the_others_stay(way, kind):
    rules = WRONG + rewrite.builtin()
    report = repaired(way, "rule `wrong` at squash", kind(), rules=rules, check=True)
    assert report.checked and report.counts["linear"] and not report.counts["wrong"]
    assert "left out: the rule `wrong` at squash" in str(report)


def test_a_wrong_rule_is_found_in_a_graph_that_records_gradients():
    with torch.enable_grad():
        assert repaired(accelerated, "rule `wrong` at squash", rules=WRONG, check=True).checked


@ways
def test_a_wrong_fold_is_named(way, monkeypatch):
    monkeypatch.setattr(cleanup, "_alone", lambda tensor: tensor + 1)
    report = repaired(way, r"folding of `exp` at test_first_use.py:\d+", freeze=True)
    assert report.counts["linear"]


@ways
def test_a_wrong_kernel_is_named_and_the_library_takes_over(way, monkeypatch):
    def prepare(call, config, right=cpu.prepare):
        plan = right(call, config)
        return (lambda *tensors: plan(*tensors) * 1.1) if "Norm" in type(call).__name__ else plan

    monkeypatch.setattr(cpu, "prepare", prepare)
    selector.forget()
    with rewrite.record_kernels() as calls:
        repaired(way, "native kernel of `rms_norm` at norm")
    assert {(c.operator, c.backend) for c in calls} == {
        ("rms_norm", "library"),
        ("linear", "native"),
    }


@ways
def test_the_verifier_finds_a_fold_of_another_shape_without_running_it(way, monkeypatch):
    monkeypatch.setattr(cleanup, "_folded", lambda n, f, right=cleanup._folded: cut(right(n, f)))

    def cut(tensor):
        return None if tensor is None or tensor.dim() > 1 else tensor[:1]

    blamed = r"takes torch.float32\[1\] on cpu in place of torch.float32\[8\].*folding of `exp`"
    assert not repaired(way, blamed, freeze=True, check=False).checked


@ways
def test_the_verifier_finds_a_pass_that_changes_a_dtype(way, monkeypatch):
    def merge_repeats(facts):
        for node in facts.graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default):
            node.target = torch.ops.aten.signbit.default

    monkeypatch.setattr(cleanup, "merge_repeats", merge_repeats)
    assert repaired(way, "gives torch.bool.*merging of repeated calls", check=False).applied


def broken(*_):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize("name", ["compile_graph", "code_of"])
def test_an_error_at_compile_time_leaves_the_original(name, monkeypatch):
    monkeypatch.setattr(inference, name, broken)
    assert "runs as it was traced" in str(repaired(accelerated, "planted"))


def test_an_error_at_a_later_call_leaves_the_original(monkeypatch):
    model, x = Model(), randn(3, 8)
    fast, _ = accelerated(model, x)
    monkeypatch.setattr(selector, "settings", broken)
    with pytest.warns(FallbackWarning, match="planted") as said:
        for _ in range(3):
            assert_close(fast(x), model(x))
    assert len(said) == 1


def test_bad_input_raises_as_in_eager_mode_and_costs_neither_the_check_nor_the_graph():
    fast = rewrite.accelerate(nn.Sequential(nn.Embedding(5, 8), Model()))
    for index in (7, 2, 7, 3):
        try:
            with rewrite.record_kernels() as calls:
                fast(torch.tensor([1, index]))
        except IndexError:
            assert index == 7
        else:
            assert index < 5 and calls
    assert [report.checked for report in rewrite.compile_reports()] == [True]


@ways
def test_under_test_a_failed_check_raises(way, monkeypatch):
    monkeypatch.setenv("REWRITE_STRICT", "1")
    with pytest.raises(InternalError, match="rule `wrong`"):
        way(Model(), randn(3, 8), rules=WRONG, check=True)


@pytest.mark.parametrize("name", ["compile_graph", "code_of"])
def test_under_test_an_error_at_compile_time_raises(name, monkeypatch):
    monkeypatch.setenv("REWRITE_STRICT", "1")
    monkeypatch.setattr(inference, name, broken)
    with pytest.raises(RuntimeError, match="planted"):
        accelerated(Model(), randn(3, 8))


@ways
def test_it_is_on_for_built_in_rules_and_on_request(way):
    model, x = Model(), randn(3, 8)
    assert "checked on its first input" in str(way(model, x, rules=rewrite.builtin())[1])
    assert not way(model, x, check=False)[1].checked
    report = way(model, x, rules=WRONG)[1]
    assert report.counts["wrong"] and "not checked: pass check=True" in str(report)
    with pytest.raises(TypeError, match="`check` must be"):
        way(model, x, check="yes")


class Stateful(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return x.mul_(2) + F.dropout(super().forward(x), 0.5)


@pytest.mark.parametrize("way", ["optimize", "accelerate"])
def test_writes_and_draws_happen_once(way):
    model, x = Stateful(), randn(3, 8)
    twin, y, seen = copy.deepcopy(model), x.clone(), []
    for each, given in ((model, x), (twin, y)):
        torch.manual_seed(1)
        if each is twin and way == "optimize":
            result = rewrite.optimize(twin, (given,))
            each, reports = result.module, lambda result=result: [result.report]
        elif each is twin:
            each, reports = rewrite.accelerate(twin), rewrite.compile_reports
        seen.append((each(given), given, torch.get_rng_state()))
    assert_close(*seen)
    assert twin.calls == 1 and sum(reports(), rewrite.Report()).checked


SEEN = []


@torch.library.custom_op("first_use::log", mutates_args=())
def log(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(x.shape)
    return x.clone()


log.register_fake(torch.empty_like)


class Logging(Model):
    def forward(self, x):
        return log(super().forward(x))


@ways
def test_a_graph_that_may_have_effects_runs_only_when_it_is_called(way):
    SEEN.clear()
    report = way(Logging(), randn(3, 8))[1]
    assert len(SEEN) == (way is accelerated) and "`first_use.log` may have effects" in str(report)


class Attention(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x


@ways
def test_a_graph_that_would_take_much_more_memory_is_not_checked(way, monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 1 << 20)
    assert way(Attention(), randn(2, 100, 8))[1].checked
    report = way(Attention(), randn(2, 1024, 8))[1]
    assert report.counts["attention"] and "would take 16 MB" in str(report)


class Sensitive(nn.Module):
    """Each layer amplifies an error, and the last step is a choice between near numbers."""

    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = F.gelu(layer(x) * 8).sin()
        return x, (x * 127).round().to(torch.int8), x.argmax(-1)


@pytest.mark.parametrize(("dtype", "depth"), [(torch.bfloat16, 8), (torch.float32, 16)])
def test_rounding_raises_no_alarm_however_much_it_grows(dtype, depth, monkeypatch):
    model, x = Sensitive(depth).to(dtype), randn(64, 32).to(dtype)
    assert optimized(model, x, freeze=True)[1].checked
    monkeypatch.setattr(trial, "NOISY_RUNS", 0)
    with pytest.warns(FallbackWarning):  # so the tolerance alone would not do
        optimized(model, x, freeze=True)


def test_a_mask_does_not_blind_the_check():
    def attend(x, keep):
        scores = x @ x.mT + (1 - keep) * torch.finfo(x.dtype).min
        return (scores.softmax(-1) @ x * 0.2).tanh()

    inputs = randn(2, 6, 8), torch.tensor([[[1.0] * 4 + [0] * 2], [[0] * 6]])
    with pytest.warns(FallbackWarning, match="rule `wrong`"):
        rewrite.optimize(attend, inputs, rules=WRONG, check=True)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="export takes no generator")
def test_a_generator_of_the_model_is_left_as_it_was():
    own = torch.Generator().manual_seed(1)
    result = rewrite.optimize(lambda x: x * x.sigmoid() + randn(8, generator=own), (randn(8),))
    assert result.report.checked and result.report.counts["silu"]
    assert_close(
        result.module(torch.zeros(8)), randn(8, generator=own.clone_state().manual_seed(1))
    )


def test_a_division_by_zero_does_not_blind_the_check():
    x = torch.tensor([0.0, 1.0, 2.0])
    with pytest.warns(FallbackWarning, match="rule `wrong`"):
        rewrite.optimize(lambda x: (1 / x, x.tanh()), (x,), rules=WRONG, check=True)


def test_results_keep_sharing_storage_where_tracing_has_other_strides_than_eager_mode():
    def divide(x, y):
        quotient = torch.floor_divide(x.mT.sin().mT, y.mT)
        return quotient.flatten()[:2], quotient

    def is_shared(function):
        part, whole = function(randn(2, 4, 4), randn(2, 4, 4))
        return part.data_ptr() == whole.data_ptr()

    with warnings.catch_warnings(action="ignore"):
        assert is_shared(torch.compile(divide, backend="rewrite", dynamic=True)) == is_shared(
            divide
        )
