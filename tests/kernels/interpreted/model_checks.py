"""Whole programs, rewritten and then run on the kernels, with every address checked."""

import pytest
import torch

import rewrite
from rewrite.replacements.selection.records import record_kernels
from tests.acceptance.cases import CASES
from tests.acceptance.check import check_case, compare, count_ops


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "triton")
    with torch.no_grad():
        yield


def attention_launches(memory):
    return sum(name == "attend" for name, _, _ in memory.launches)


@pytest.mark.sampled(one_in=16)
@pytest.mark.parametrize("name", CASES)
def test_an_acceptance_case_passes_on_the_kernels(memory, name):
    memory.forget()
    with record_kernels() as calls:
        assert check_case(name) == []
    calls = [call for call in calls if call.operator != "conv"]
    assert all(call.backend == "triton" for call in calls)
    assert len(memory.launches) >= len(calls)
    if CASES[name].gone in ("softmax", "exp"):
        assert attention_launches(memory) > 0


def test_whisper_gives_the_same_output_on_the_kernels(memory):
    pytest.importorskip("transformers")
    from tests.acceptance import zoo

    original, example, sites = zoo.build("whisper")
    rewritten = rewrite.optimize(zoo.build("whisper").module, example, freeze=True).module
    memory.forget()
    with record_kernels() as calls:
        assert compare(original, rewritten, zoo.build("whisper", seed=1).inputs) == []
    assert count_ops(rewritten, "softmax") == 0
    assert attention_launches(memory) == sites
    names = "attention", "linear", "layer_norm", "add_layer_norm"
    on_triton = {(name, "triton") for name in names}
    assert {(call.operator, call.backend) for call in calls} == {*on_triton, ("conv", "library")}
