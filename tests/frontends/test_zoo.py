"""The zoo through the back end and through Inductor. `REWRITE_WHOLE_ZOO=1` runs every model."""

import os
from collections import Counter

import pytest
import torch
from torch._inductor import config

import rewrite
from tests.acceptance.check import differences
from tests.frontends.support import inductor_passes_only, total

pytest.importorskip("transformers")

from tests.acceptance import zoo

WHOLE = os.environ.get("REWRITE_WHOLE_ZOO") == "1"
# One each of the 3D form, grouped heads with a cap, two biases, and batch norms.
NAMES = list(zoo.SPECS) if WHOLE else ["xglm", "gemma2", "mpnet", "resnet"]


def check(name, compile):
    model, example, sites = zoo.build(name)
    # Other values, and padding on the left, where a causal mask hides whole rows.
    unseen = tuple(t.flip(-1) for t in zoo.build(name, seed=1).inputs)
    fast = compile(model)
    for inputs in (example, unseen):
        assert differences("output", fast(*inputs), model(*inputs), 2e-3) == []
    report = total()
    assert report.counts["attention"] == sites
    norms = {step.place.module for step in report.applied if step.rule == "conv_bn"}
    assert len(norms) == len(zoo.batch_norms(model))


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_back_end_fuses(name):
    check(name, lambda model: torch.compile(model, backend="rewrite", options={"freeze": True}))


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_inductor_pass_fuses(name):
    backend = "inductor" if WHOLE else inductor_passes_only
    with rewrite.install_inductor_pass(), config.patch(freezing=True):
        check(name, lambda model: torch.compile(model, backend=backend))


def fused_calls(run, inputs):
    run(*inputs)
    with rewrite.record_kernels() as calls:
        run(*inputs)
    # A norm is fused whether or not it takes a residual with it.
    return Counter(x.operator.removeprefix("add_") for x in calls if x.operator != "linear")


@pytest.mark.sampled(one_in=23)
@pytest.mark.parametrize("freeze", [True, False])
@pytest.mark.parametrize("name", zoo.SPECS)
@torch.no_grad()
def test_accelerate_fuses_every_attention_norm_and_convolution_that_optimize_does(name, freeze):
    model, example, _ = zoo.build(name)
    static = fused_calls(rewrite.optimize(model, example, freeze=freeze).module, example)
    assert not static - fused_calls(rewrite.accelerate(model, freeze=freeze), example)
