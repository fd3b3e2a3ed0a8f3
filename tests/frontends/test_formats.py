"""Files that an earlier release wrote. They are never written again: a release adds its own.

`python -m tests.frontends.test_formats FILE.pt2` writes one. Run it on the oldest supported torch.
"""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import rewrite
from tests.frontends.support import ConvNet

FIXTURES = Path(__file__).parent / "fixtures"
OPERATORS = {
    *("attention", "linear", "conv", "rotary", "no_gradient"),
    *("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"),
}


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class EveryOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.up = ConvNet(), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, image, angle, hide):
        x = rms_norm(self.stem(image).flatten(2).transpose(1, 2))
        q = x * angle.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angle.sin()
        x = rms_norm(x + (q @ q.mT / 2).masked_fill(hide, -torch.inf).softmax(-1) @ x)
        y = F.layer_norm(x + x.tanh(), [4])
        y = F.silu(self.gate(y)) * self.up(y)
        y = y - y.mean(-1, keepdim=True) * 0.5
        centered = y - y.mean(-1, keepdim=True)
        return centered * torch.rsqrt(centered.pow(2).mean(-1, keepdim=True) + 1e-5)


@torch.no_grad()
def write_program(path):
    torch.manual_seed(0)
    model = EveryOperator()
    inputs = torch.randn(1, 3, 4, 4), torch.randn(4, 4), torch.ones(4, 4).triu(1).bool()
    program = rewrite.optimize(model, inputs, freeze=True).program
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds local paths
    torch.export.save(program, path, extra_files={"eager": json.dumps(model(*inputs).tolist())})


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.pt2")), ids=lambda path: path.name)
def test_a_program_saved_by_an_earlier_release_gives_its_outputs(path):
    extra = {"eager": ""}
    program = torch.export.load(path, extra_files=extra)
    targets = (str(node.target).split(".") for node in program.graph.nodes)
    assert {parts[1] for parts in targets if parts[0] == "rewrite"} == OPERATORS
    output = program.module()(*program.example_inputs[0])
    assert_close(output, torch.tensor(json.loads(extra["eager"])), atol=1e-4, rtol=1e-4)


def test_a_rule_file_of_an_earlier_release_still_fires():
    class Model(nn.Linear):
        def forward(self, a, b):
            return (F.linear((a * a + b**2).sqrt(), self.weight) / 4 + self.bias).relu()

    model, inputs = Model(3, 5), tuple(torch.randn(2, 4, 3))
    rules = rewrite.load(FIXTURES / "0.1.rules")
    result = rewrite.optimize(model, inputs, rules=rules, freeze=True)
    assert result.report.counts == {"length": 1, "scaled_layer": 1}
    assert_close(result.module(*inputs), model(*inputs))


if __name__ == "__main__":
    write_program(sys.argv[1])
