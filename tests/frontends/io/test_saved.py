"""A rewritten program survives `torch.export.save` and `load`."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import rewrite
from tests.frontends.support import WIDTH, Block, ConvNet, python, tokens


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))


class Views(nn.Module):
    """Uses its weights through views, one of them also as it is."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(WIDTH, 2 * WIDTH)) for _ in range(3))

    def forward(self, x):
        first = (x @ self.a).relu() + (self.a * x[0, 0, 0]).sum(0)
        return first, (x @ self.b).relu(), x @ self.c[:, 3:9], x[0, 0] * self.c.t()


class Masked(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.fill = fill

    def forward(self, q, hide):
        return (q @ q.mT).masked_fill(hide, self.fill).softmax(-1) @ q


class Causal(nn.Module):
    def forward(self, q):
        return (q @ q.mT + torch.full((5, 5), -torch.inf).triu(1)).softmax(-1) @ q


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("level", torch.zeros(WIDTH))

    def forward(self, x):
        self.level.add_(x.detach().mean((0, 1)))
        return self.layer(x).relu() + self.level


def hidden():
    return torch.ones(5, 5, dtype=torch.bool).triu(1)


CASES = {
    "block": lambda: (Block(), (tokens(),), "attention"),
    "tied weights": lambda: (Tied(), (torch.tensor([[1, 5, 7]]),), None),
    "views of weights": lambda: (Views(), (tokens(),), "linear"),
    "infinite fill": lambda: (Masked(-torch.inf), (tokens(), hidden()), "attention"),
    "infinite bias": lambda: (Causal(), (tokens(),), "attention"),
    "written buffer": lambda: (Counting(), (tokens(),), "linear"),
}


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("core", [False, True], ids=["export", "core"])
@pytest.mark.parametrize("freeze", [False, True], ids=["live", "frozen"])
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_saved_program_does_what_the_model_does(name, freeze, core):
    model, inputs, rule = CASES[name]()
    program = torch.export.export(model, inputs)
    program = reloaded(program.run_decompositions() if core else program)
    result = rewrite.optimize(program, freeze=freeze)
    assert rule is None or result.report.counts[rule]
    module = reloaded(result.program).module()
    for _ in range(2):
        assert_close(module(*inputs), model(*inputs))


@pytest.mark.parametrize("freeze", [False, True], ids=["live", "frozen"])
def test_tied_weights_are_stored_once(freeze):
    result = rewrite.optimize(Tied(), (torch.tensor([[1, 5]]),), freeze=freeze)
    tensors = reloaded(result.program).state_dict.values()
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1


@pytest.mark.parametrize("core", [False, True], ids=["export", "core"])
@torch.no_grad()
def test_a_saved_program_keeps_its_dynamic_shapes(core):
    model = Block()
    shapes = ({0: Dim("batch", max=8), 1: Dim("length", max=64)},)
    program = torch.export.export(model, (tokens(),), dynamic_shapes=shapes)
    program = reloaded(program.run_decompositions() if core else program)
    result = rewrite.optimize(program, freeze=True)
    assert result.report.counts["attention"] == 1
    module = reloaded(result.program).module()
    for x in (tokens(3, 9), tokens(1, 1)):
        assert_close(module(x), model(x))
    with pytest.raises((AssertionError, RuntimeError), match="8"):
        module(tokens(9, 4))


def test_a_saved_frozen_program_still_refuses_gradients():
    x = torch.randn(1, 3, 6, 6)
    module = reloaded(rewrite.optimize(ConvNet(), (x,), freeze=True).program).module()
    with pytest.raises(RuntimeError, match="freeze=True"):
        module(x).sum().backward()


LOAD = """
import sys
import rewrite
import torch

for path in sys.argv[1:]:
    program = torch.export.load(path)
    assert "rewrite.attention" in str(program.graph)
    torch.save(program.module()(*program.example_inputs[0]).detach(), path + ".out")
"""


def test_a_fresh_process_needs_only_the_import(tmp_path):
    model, x = Block(), tokens()
    paths = {freeze: tmp_path / f"{freeze}.pt2" for freeze in (False, True)}
    for freeze, path in paths.items():
        torch.export.save(rewrite.optimize(model, (x,), freeze=freeze).program, path)
    python("-c", LOAD, *paths.values(), cwd=tmp_path)
    for path in paths.values():
        assert_close(torch.load(f"{path}.out"), model(x))
