"""What `rewrite show` prints, with a replacement added, is a rule that fires at that place."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import rewrite
from rewrite.diagnostics import Source
from rewrite.dsl.formatter import format_source
from rewrite.frontends.forms import in_form
from rewrite.tools.show.listing import PLACEHOLDER, listing
from tests.acceptance import zoo
from tests.tools import pairs

MODEL = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.up(self.norm(x))
        y = (y @ y.mT).softmax(-1) @ y
        return y.tanh()


def build():
    return nn.Sequential(Block(), nn.ReLU(), Block()).eval(), (torch.randn(2, 5, 8),)
"""

ZOO = {
    "bert": "encoder.layer.{}.attention.self",
    "gpt2": "h.{}.attn",
    "llama": "layers.{}.self_attn",
    "qwen2": "layers.{}.mlp",
    "gpt_neox": "layers.{}.attention",
    "falcon": "h.{}.self_attention",
    "opt": "decoder.layers.{}.self_attn",
    "dinov2": "encoder.layer.{}.mlp",
    "clip_vision_model": "encoder.layers.{}.self_attn",
    "distilbert": "transformer.layer.{}.ffn",
}


def pasted(text):
    """A rule that puts a tensor of halves in the place of the one result."""
    result = re.search(r"^ +return (\w+)$", text, re.M)[1]
    shape = re.search(rf"^ +{result}: \w+(\[.*?\]) =", text, re.M)[1]
    return rewrite.parse(text.replace(PLACEHOLDER, f"replace: return full({shape}, 0.5)"))


def halves(module, args, result):
    is_tuple = isinstance(result, tuple)
    first = torch.full_like(result[0] if is_tuple else result, 0.5)
    return (first, *result[1:]) if is_tuple else first


def remarks(text):
    return re.findall(r"^# .*", text, re.M)


def shown(function, *args, **options):
    module = type("Model", (nn.Module,), {"forward": staticmethod(function)})()
    return listing(torch.export.export(module, args), **options)


@pytest.fixture
def model(saved, monkeypatch, tmp_path):
    saved(MODEL.lstrip(), "shown_model.py")
    monkeypatch.syspath_prepend(tmp_path)
    return "shown_model:build"


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", ZOO)
@torch.no_grad()
def test_a_module_of_a_zoo_model_pasted_into_a_rule_matches_at_that_place(name):
    model, inputs, _ = zoo.build(name)
    program = torch.export.export(model, inputs)
    text = listing(program, ZOO[name].format(1))
    assert text.count("rule ") == 1 and "modeling_" in text and not remarks(text)

    result = rewrite.optimize(program, rules=pasted(text))
    paths = [f"model.{ZOO[name].format(layer)}" for layer in (0, 1)]
    places = [rewritten.place.module for rewritten in result.report.applied]
    assert len(places) == 2 and all(map(str.startswith, places, paths))
    for path in paths:
        model.get_submodule(path).register_forward_hook(halves)
    torch.testing.assert_close(result.module(*inputs), model(*inputs))


def test_the_text_has_types_modules_and_source_lines_and_is_formatted(command, model):
    text = command("show", model, "--module", "2").stdout
    assert text.startswith(
        "rule module_2(\n    relu: float32[2, 5, 8],\n    norm_weight: float32[8],"
    )
    assert "# 2, shown_model.py:12: y = (y @ y.mT).softmax(-1) @ y\n" in text
    assert "softmax_1: float32[2, 5, 5] = softmax(matmul_2, -1)\n" in text
    whole = text.replace(PLACEHOLDER, "replace: return relu")
    assert format_source(Source("shown", whole)) == whole


def test_at_takes_a_step_or_a_line(command, model):
    def steps(*options):
        return re.findall(r"^ +(\w+): .* = ", command("show", model, *options).stdout, re.M)

    assert steps("--at", "softmax", "--depth", 1) == ["matmul", "softmax", "matmul_1"]
    assert steps("--at", "shown_model.py:13", "--depth", 0) == ["tanh"]
    assert steps("--at", "shown_model.py:13", "--depth", 0, "--module", "2") == ["tanh_1"]


@pytest.mark.parametrize(
    "options, message",
    [
        (["--module", "0.nrom"], "no module `0.nrom` makes a call; did you mean `0.norm`?"),
        (["--module", "up"], "`up` may be any of 0.up, 2.up"),
        (["--at", "sofmax"], "no call `sofmax`; did you mean `softmax`?"),
        (["--at", "shown_model.py:15"], "the nearest is line 13"),
        (["--depth", 2], "--depth goes with --at"),
    ],
)
def test_a_place_that_is_not_there_is_an_error_with_a_hint(command, model, options, message):
    result = command("show", model, *options)
    assert result.exit_code == 2 and message in result.stderr and not result.stdout


@pytest.mark.parametrize("form", ["backend", "inductor"])
@torch.no_grad()
def test_a_form_is_the_graph_that_torch_compile_gives(command, model, form):
    from shown_model import build

    rules = pasted(command("show", model, "--module", "2", "--form", form).stdout)
    seen = []

    class Stop(Exception):
        pass

    def look(graph):
        seen.append(rewrite.apply(graph.owning_module, rules))
        raise Stop  # before Inductor generates code

    module, inputs = build()
    torch.compiler.reset()
    if form == "backend":
        result = torch.compile(module, backend="rewrite", options={"rules": rules})(*inputs)
        assert (result == 0.5).all()
        seen.append(rewrite.compile_reports(clear=True)[-1])
    else:
        options = {"joint_custom_pre_pass": look, "force_disable_caches": True}
        with pytest.raises(Exception, match="Stop"), torch._inductor.config.patch(options):
            torch.compile(module)(*inputs)
    assert seen[0].counts["module_2"] == 1


def test_explain_takes_the_same_forms(command, model, saved):
    text = command("show", model, "--at", "addmm_1", "--depth", 0, "--form", "core").stdout
    saved(text.replace(PLACEHOLDER, "replace: return zeros([10, 8])"))
    options = ["--rules", "mine.rules", "--expect", "addmm_1=1"]
    assert command("explain", model, *options, "--form", "core").exit_code == 0
    assert command("explain", model, *options).exit_code == 1


def test_dynamic_sizes_get_names_and_the_rule_fires_for_them():
    class Flat(nn.Module):
        def forward(self, x):
            return x.reshape(x.shape[0] * x.shape[1], 4).exp() * x.shape[1] ** -0.5

    sizes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    program = torch.export.export(Flat(), (torch.randn(2, 3, 4),), dynamic_shapes=sizes)
    text = listing(program)
    assert "x: float32[B, L, 4]" in text and "x.reshape(B * L, 4)" in text
    result = rewrite.optimize(program, rules=pasted(text)).module(torch.randn(5, 7, 4))
    assert torch.equal(result, torch.full((35, 4), 0.5))


def test_a_call_that_no_rule_can_match_is_named_and_parts_the_graph():
    def function(x):
        y = x.exp()
        y[0] = 1.0
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)).tanh() + x

    text = shown(function, torch.randn(3, 4))
    assert [re.search("`(.*)`", remark)[1] for remark in remarks(text)] == ["fill_", "cond"]
    assert all(f"{call}(" in text for call in ("exp", "sin", "cos", "tanh"))


def test_a_write_to_a_cast_is_an_ordinary_step():
    def function(x):
        y = x.sin()
        return y.double().add_(1) + y

    text = shown(function, torch.randn(3))
    assert text.count("rule ") == 1 and "= to + 1\n" in text and not remarks(text)


@pytest.mark.parametrize("form", ["export", "backend"])
def test_a_call_that_writes_is_a_statement(form):
    class Model(nn.Module):
        def forward(self, x):
            return pairs.squared(x) + float("inf")

    program = torch.export.export(Model(), (torch.randn(3),))
    program = program if form == "export" else in_form(program, form)
    text = listing(program)
    assert "        drafts.square_into(empty_like, x)\n" in text and "+ inf" in text
    assert rewrite.optimize(program, rules=pasted(text)).report.counts["graph"] == 1


def test_each_call_of_a_module_is_a_rule_with_all_its_results():
    class Both(nn.Module):
        def forward(self, x):
            y = x.sin()
            return y, y.cos()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = Both()

        def forward(self, x):
            a, b = self.both(x)
            return a, *self.both(b)

    text = listing(torch.export.export(Model(), (torch.randn(3),)), "both")
    assert re.findall(r"^ +return (.*)", text, re.M) == ["cos, sin", "cos_1, sin_1"]
    assert not remarks(text)
