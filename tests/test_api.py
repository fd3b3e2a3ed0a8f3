import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn, randn
from typer.testing import CliRunner

import rewrite
from rewrite.cli import app
from tests.engine.support import attention

ROOT = Path(__file__).parent.parent


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, x, *, context):
        return {"y": self.mix(attention(x, context, context)).relu()}


def test_the_result_is_called_like_the_model_and_reports_what_fired():
    model, x, context = Model().eval(), randn(2, 5, 8), randn(2, 7, 8)
    result = rewrite.optimize(model, (x,), {"context": context})
    assert isinstance(result.module, torch.fx.GraphModule)
    for module in (result.module.eval(), result.program.module()):
        torch.testing.assert_close(module(x, context=context), model(x, context=context))
    assert result.report.counts == {"attention": 1, "linear": 1}
    assert result.report.counts["rotary"] == 0
    assert re.search(r"^attention +1 ", str(result.report), re.MULTILINE)
    with pytest.raises(RuntimeError, match="traced in eval mode"):
        result.module.train()


def test_a_function_will_do_for_a_model():
    inputs = randn(5, 8), randn(7, 8), randn(7, 8)
    torch.testing.assert_close(
        rewrite.optimize(attention, inputs).module(*inputs), attention(*inputs)
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_example_tensor_may_stand_for_several_inputs(dynamic):
    x, shapes = randn(5, 8), torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("length")}
    result = rewrite.optimize(attention, (x, x, x), dynamic_shapes=shapes if dynamic else None)
    inputs = [randn(7 if dynamic else 5, 8) for _ in range(3)]
    torch.testing.assert_close(result.module(*inputs), attention(*inputs))
    assert result.report.counts["attention"] == 1


def test_a_tensor_of_the_model_may_be_an_example():
    model, x = nn.Linear(8, 8), randn(8, 8)
    torch.testing.assert_close(rewrite.optimize(model, (model.weight,)).module(x), model(x))


def test_a_method_keeps_the_weights_of_its_module():
    class Encoder(Model):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(randn(8))

        def encode(self, x):
            return self(x * self.gain, context=x)["y"]

    model, x = Encoder(), randn(2, 5, 8)
    result = rewrite.optimize(model.encode, (x,))
    assert result.report.counts["attention"] == 1 and model.training
    assert result.module.state_dict().keys() == model.state_dict().keys()
    outputs = result.module(x), model.encode(x)
    found = [torch.autograd.grad(y.sum(), list(model.parameters())) for y in outputs]
    torch.testing.assert_close(*found)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def test_a_backward_that_export_drops_is_named_and_the_back_end_keeps_it():
    def model(x):
        return Reversed.apply(x) * 2

    x = randn(3, requires_grad=True)
    with pytest.warns(UserWarning, match="drops the backward of Reversed") as caught:
        rewrite.optimize(model, (x,))
    assert __file__ in [warning.filename for warning in caught]
    torch.compile(model, backend="rewrite")(x).sum().backward()
    assert x.grad.tolist() == [-2] * 3


@pytest.mark.filterwarnings("error:torch.export drops")
def test_no_warning_where_no_backward_is_lost():
    x = randn(2, 5, 8, requires_grad=True)
    rewrite.optimize(lambda x: Reversed.apply(x) * 2, (x,), freeze=True)
    once = rewrite.optimize(Model(), (x,), {"context": x})
    assert not rewrite.optimize(once.module, (x,), {"context": x}).report.applied


def test_an_export_error_names_the_violated_constraint():
    shapes = {"input": {1: torch.export.Dim("width")}}
    with pytest.raises(rewrite.ExportError, match=r"width(.|\n)*constant \(8\)"):
        rewrite.optimize(nn.Linear(8, 4), (randn(2, 8),), dynamic_shapes=shapes)


def test_rules_can_be_chosen_by_name():
    rules = rewrite.builtin().without("attention")
    assert not rewrite.optimize(attention, [randn(5, 8)] * 3, rules=rules).report.applied
    with pytest.raises(ValueError, match="did you mean `attention`"):
        rewrite.builtin().only("atention")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: rewrite.optimize(Model()), TypeError, "example inputs"),
        (lambda: rewrite.optimize("model.pt2", ()), TypeError, "not str"),
        (
            lambda: rewrite.optimize(Model(), (randn(8),), rules="a.rules"),
            TypeError,
            "rewrite.load",
        ),
        (lambda: rewrite.optimize(Model, (randn(8),)), TypeError, "not the class Model"),
        (lambda: rewrite.apply(Model()), TypeError, "GraphModule"),
        (lambda: rewrite.apply(torch.fx.symbolic_trace(attention)), ValueError, "make_fx"),
    ],
)
def test_wrong_use_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_demo_prints_matches_difference_and_speed():
    run = CliRunner().invoke(app, ["demo", "--frames", "64", "--runs", "1"])
    assert run.exit_code == 0
    assert re.search(r"^attention +4 .*largest difference .*speed-up", run.output, re.M | re.S)


def test_the_engine_names_no_layer():
    text = "".join(path.read_text() for path in (ROOT / "rewrite/engine").rglob("*.py"))
    assert text and not re.search(r"(?i)attention|softmax|\bconv(?!ert)|batch_norm", text)


def test_every_built_in_rule_is_documented():
    page = (ROOT / "docs/rules.md").read_text()
    assert [name for name in rewrite.builtin().names if f"`{name}`" not in page] == []


def test_the_readme_example_runs():
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S):
        exec(example, scope)
    assert rewrite.compile_reports(clear=True)[-1].counts["attention"]
    assert scope["result"].report.counts["attention"]


@pytest.mark.pretrained
def test_pretrained_whisper_has_every_attention_site_fused():
    example = [sys.executable, ROOT / "examples/whisper.py"]
    output = subprocess.run(example, check=True, capture_output=True, text=True).stdout
    assert re.search(r"attention sites fused +12\n", output)
