"""Small Hugging Face models with random weights.

Each model is tried in export IR and in one of the other forms, in turn; `make test` takes a sample.
Set REWRITE_TEST_ZOO=all to try every model in every form, which takes about ten minutes.
"""

import copy
import os

import pytest
import torch
import transformers
from torch.export import Dim

import rewrite
from tests.acceptance import more_models, zoo
from tests.acceptance.check import compare, count_ops

SPECS = zoo.SPECS | more_models.SPECS
OTHER_FORMS = ["core", "bfloat16", "dynamic", "core float16", "unfrozen", "core bfloat16"]
EVERY = os.environ.get("REWRITE_TEST_ZOO") == "all"
RUNS = [
    (name, form)
    for at, name in enumerate(SPECS)
    for form in ["export", *(OTHER_FORMS if EVERY else [OTHER_FORMS[at % len(OTHER_FORMS)]])]
]
# Unfused attention, written-out norms and GELUs, and batch norms each have one of these.
UNFUSED = ["softmax", "rsqrt", "erf", "tanh", "batch_norm"]


@pytest.fixture(autouse=True)
def every_model(monkeypatch):
    monkeypatch.setattr(zoo, "SPECS", SPECS)


@pytest.mark.sampled(one_in=9)
@pytest.mark.parametrize("name, form", RUNS)
@torch.no_grad()
def test_a_model_fuses_and_keeps_its_output(name, form):
    exact, example, sites = zoo.build(name)
    dtype = getattr(torch, form.split()[-1], torch.float32) if "float" in form else torch.float32
    model = copy.deepcopy(exact).to(dtype)
    # Other values, and padding on the left, where a causal mask hides whole rows.
    batches = [example, tuple(t.flip(-1) for t in zoo.build(name, seed=1).inputs)]

    def cast(inputs):
        return tuple(t.to(dtype) if t.is_floating_point() else t for t in inputs)

    shapes = None
    if form == "dynamic":
        shapes = (
            tuple({0: Dim.AUTO, 1: Dim.AUTO} if t.dim() == 2 else {0: Dim.AUTO} for t in example),
        )
        batches.append(tuple(torch.cat([t, t[:1]]) for t in example))
        if SPECS[name].kind in ("text", "seq2seq"):
            batches.append(tuple(t[:, :-2].contiguous() for t in example))
    program = torch.export.export(copy.deepcopy(model), cast(example), dynamic_shapes=shapes)
    program = program.run_decompositions() if "core" in form else program
    result = rewrite.optimize(program, freeze=form != "unfrozen")

    assert result.report.counts["attention"] == sites
    for word in UNFUSED:
        needs_freeze = (
            form == "unfrozen" and word in ("batch_norm", "rsqrt") and zoo.batch_norms(model)
        )
        assert needs_freeze or not count_ops(result.module, word), word
    for inputs in batches:
        if dtype == torch.float32:
            assert compare(model, result.module, inputs, 2e-3) == []
        else:
            assert_no_further_from_float32(model, result.module, exact, inputs, cast(inputs))


def assert_no_further_from_float32(model, rewritten, exact, inputs, narrow):
    """Deep models amplify rounding, so both versions are held to the same weights in fp32."""
    exact.load_state_dict(model.state_dict())
    truth = exact(*(b.to(a.dtype) for a, b in zip(inputs, narrow, strict=True)))
    want, got = model(*narrow), rewritten(*narrow)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert torch.equal(got.isnan(), want.isnan())
    theirs, ours = ((y.float() - truth).nan_to_num().norm() for y in (want, got))
    assert ours <= 1.5 * theirs


class DecodingStep(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, token, mask, keys, values):
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(keys, values, strict=True)):
            cache.update(*pair, layer)
        out = self.model(token, attention_mask=mask, past_key_values=cache, use_cache=True)
        return out.last_hidden_state, [(layer.keys, layer.values) for layer in cache.layers]


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("core", [False, True])
@pytest.mark.parametrize("name, heads", [("llama", 2), ("gpt2", 4)])
@torch.no_grad()
def test_a_decoding_step_with_a_growing_cache_fuses(name, heads, core):
    def inputs(past):
        keys, values = torch.randn(2, 2, 2, heads, past, 16)
        mask = torch.ones(2, past + 1, dtype=torch.long)
        mask[1, :2] = 0
        return torch.randint(3, zoo.VOCAB, (2, 1)), mask, keys.clone(), values.clone()

    step = DecodingStep(zoo.build(name).module.model).eval()
    shapes = None, {1: Dim.DYNAMIC}, {3: Dim.DYNAMIC}, {3: Dim.DYNAMIC}
    program = torch.export.export(step, inputs(6), dynamic_shapes=shapes)
    result = rewrite.optimize(program.run_decompositions() if core else program, freeze=True)
    attention = torch.ops.rewrite.attention.default
    sites = result.program.graph.find_nodes(op="call_function", target=attention)
    assert [site.args[1].meta["val"].shape[1] for site in sites] == [heads, heads]
    for past in (6, 11):
        assert compare(step, result.module, inputs(past), 2e-3) == []
