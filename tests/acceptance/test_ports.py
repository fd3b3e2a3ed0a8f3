"""Every pass in examples/passes does its job, in each form of graph, and passes our own tools."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rewrite
from rewrite.tools.lint.run import lint
from tests.acceptance.ports import PORTS, attempt, observe

FOLDER = Path(__file__).parents[2] / "examples" / "passes"
every_port = pytest.mark.parametrize("name", PORTS)
# These are true only with real ranks, which `verify` does not have.
NEED_RANKS = ("gather_matmuls", "gather_one_matmul", "split_all_reduce")
# `auto_functionalized` gives such a write as strides into a base, which no rule matches.
WRITE_TO_VIEWS = ("qk_norm_rope",)
# Dynamo traces through a size that depends on the data only when it may not break the graph.
SIZED_BY_DATA = ("expert_loop",)


@pytest.fixture(autouse=True)
def no_process_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_each_file_has_a_program():
    assert {path.stem for path in FOLDER.glob("*.rules")} == set(PORTS)


@every_port
def test_it_rewrites_its_programs_and_keeps_their_meaning(name):
    port, rules = PORTS[name], rewrite.load(FOLDER / f"{name}.rules")
    for build in (port.build, *port.harder.values()):
        assert attempt(port, build, rules, must_fire=True) is None
    assert not port.near_miss or attempt(port, port.near_miss, rules, must_fire=False) is None


@pytest.mark.sampled(one_in=3)
@every_port
@torch.no_grad()
def test_it_fires_under_the_back_end(name):
    port, rules = PORTS[name], rewrite.load(FOLDER / f"{name}.rules")
    model, inputs = port.build()
    torch.compiler.reset()
    rewrite.compile_reports(clear=True)
    options = {"rules": rules, "freeze": port.freeze}
    fast = torch.compile(model, backend="rewrite", fullgraph=name in SIZED_BY_DATA, options=options)
    got = observe(fast, inputs, False)
    report = rewrite.compile_reports()[-1]
    assert bool(report.applied) == (name not in WRITE_TO_VIEWS), report
    assert_close(got, observe(model, inputs, False), rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(one_in=15)
@every_port
def test_it_lints_clean_and_verifies(name):
    assert lint([FOLDER / f"{name}.rules"]) == []
    rules = rewrite.load(FOLDER / f"{name}.rules")
    if names := [rule for rule in rules.names if rule not in NEED_RANKS]:
        rewrite.verify(rules.only(*names), examples=20)
