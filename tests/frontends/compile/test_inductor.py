"""The Inductor pass. Only the tests of `generated_code` need a C++ compiler."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import rewrite
from rewrite.frontends import inductor
from tests.frontends.support import (
    Block,
    ConvNet,
    attend,
    gradients,
    inductor_passes_only,
    tokens,
    total,
)

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")

SWAP = """
rule swap(a: T[M, M], b: T[M, M]):
    match: return mm(a, b)
    replace: return fused.linear({})
"""


class Keyed(CustomGraphPass):
    def __init__(self, key="mine"):
        self.key, self.seen = key, []

    def __call__(self, graph):
        self.seen.append(str(graph))

    def uuid(self):
        return self.key


def key(rules=None):
    with rewrite.install_inductor_pass(rules) as installed:
        return installed.uuid()


@pytest.mark.sampled(one_in=2)
@needs_compiler
@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_generated_code_calls_the_fused_operators(freezing):
    model, x = Block(), tokens()
    caches = torch._functorch.config.patch(enable_autograd_cache=False)
    with rewrite.install_inductor_pass(), config.patch(freezing=freezing), caches:
        got, (code,) = run_and_get_code(torch.compile(model), x)
    assert_close(got, model(x))
    assert "torch.ops.rewrite.attention" in code and "cpp_fused" in code
    assert total().counts["merge_qkv"] == freezing


@needs_compiler
@torch.no_grad()
def test_generated_code_is_cached_but_never_stale():
    a, b = torch.randn(2, 4, 4)

    def run(arguments):
        with rewrite.install_inductor_pass(rewrite.parse(SWAP.format(arguments))):
            return torch.compile(lambda a, b: a @ b)(a, b)

    assert_close(run("a, b"), a @ b.mT)
    assert_close(run("b, a"), b @ a.mT)
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    assert_close(run("a, b"), a @ b.mT)
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1


@needs_compiler
@pytest.mark.parametrize("dynamic", [False, True])
def test_generated_code_takes_calls_that_inductor_decomposes(dynamic):
    def model(x):
        return nn.functional.gelu(x) + x * x.sigmoid()

    x = tokens()
    caches = torch._functorch.config.patch(enable_autograd_cache=False)
    with rewrite.install_inductor_pass(), caches:
        assert_close(torch.compile(model, dynamic=dynamic)(x), model(x))
    assert total().counts == {"gelu": 1, "silu": 1}


def test_the_key_covers_rules_options_code_and_earlier_passes(monkeypatch):
    text = SWAP.format("a, b")
    assert key(rewrite.parse(text)) == key(rewrite.parse(f"# a comment\n{text}"))
    texts = (text, SWAP.format("b, a"), f"@stage(1){text}")
    keys = [key(), *(key(rewrite.parse(text)) for text in texts)]
    for options in (
        {"freezing": True},
        {"joint_custom_pre_pass": Keyed("one")},
        {"joint_custom_pre_pass": Keyed("other")},
    ):
        with config.patch(options):
            keys.append(key())
    monkeypatch.setattr(inductor, "source_hash", lambda: "another release")
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_an_earlier_pass_without_a_key_turns_the_cache_off():
    for earlier in (Keyed(None), lambda graph: None):
        with config.patch(joint_custom_pre_pass=earlier):
            assert key() is None


@torch.no_grad()
def test_it_runs_after_the_users_pass_and_puts_it_back():
    model, x, mine = Block(), tokens(), Keyed()
    with config.patch(joint_custom_pre_pass=mine):
        rewrite.install_inductor_pass(rewrite.RuleSet())
        with rewrite.install_inductor_pass():
            assert_close(torch.compile(model, backend=inductor_passes_only)(x), model(x))
        assert config.joint_custom_pre_pass is mine
    assert len(mine.seen) == 1 and "rewrite.attention" not in mine.seen[0]
    assert [report.counts["attention"] for report in rewrite.compile_reports()] == [1]


def test_it_reaches_every_thread_and_leaves_every_thread():
    model, x = Block(), tokens()

    @torch.no_grad()
    def fused():
        assert_close(torch.compile(model, backend=inductor_passes_only)(x), model(x))
        return [report.counts["attention"] for report in rewrite.compile_reports(clear=True)]

    with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as newer:
        older.submit(setattr, config, "joint_custom_pre_pass", None).result()
        installed = rewrite.install_inductor_pass()
        try:
            assert older.submit(fused).result() == [1]
            assert newer.submit(getattr, config, "joint_custom_pre_pass").result() is installed
        finally:
            newer.submit(installed.remove).result()
        assert older.submit(fused).result() == [] and config.joint_custom_pre_pass is None


def test_training_is_not_frozen_even_after_frozen_inference():
    model, x = ConvNet(), torch.randn(2, 3, 6, 6)
    with rewrite.install_inductor_pass(), config.patch(freezing=True):
        fast = torch.compile(model, backend=inductor_passes_only)
        with torch.no_grad():
            assert_close(fast(x), model(x))
        assert total().counts["conv_bn"] > 0
        assert_close(gradients(fast, model, x), gradients(model, model, x), atol=1e-4, rtol=1e-4)
        assert total().counts["conv_bn"] == 0


def test_gradients_are_right_when_rules_fire_in_a_joint_graph():
    model, x = Block(), tokens()
    with rewrite.install_inductor_pass():
        fast = torch.compile(model, backend=inductor_passes_only)
        assert_close(gradients(fast, model, x), gradients(model, model, x))
    assert total().applied


@torch.no_grad()
def test_dynamic_shapes_and_floats():
    model = Block()
    with rewrite.install_inductor_pass():
        fast = torch.compile(model, backend=inductor_passes_only, dynamic=True)
        for x in (tokens(2, 5), tokens(3, 7), tokens(6, 11)):
            assert_close(fast(x), model(x))
    assert [report.counts["attention"] for report in rewrite.compile_reports()] == [1]


@torch.no_grad()
def test_the_inputs_of_a_branch_are_not_taken_for_weights():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            y = self.layer(x)
            return torch.cond(y.sum() > 0, lambda y: attend(y, y, y, 2) * 2, lambda y: -y, (y,))

    model = Branching()
    with rewrite.install_inductor_pass(), config.patch(freezing=True):
        fast = torch.compile(model, backend=inductor_passes_only)
        for x in (torch.randn(4, 4) + shift for shift in (5, -5)):
            assert_close(fast(x), model(x))
    assert total().counts["attention"] == 1
