"""`Result.portable()`: the same program, in operators that PyTorch has by itself."""

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from rewrite.frontends.export import portable
from rewrite.frontends.subgraphs import all_nodes
from rewrite.replacements.operators import OPERATORS
from tests.acceptance.cases import Plain
from tests.frontends.support import RELU_TO_TANH, Block, ConvNet, attend, python, tokens


def ours(program):
    targets = (str(node.target) for node in all_nodes(program.graph_module))
    return [target for target in targets if target.startswith("rewrite.")]


@pytest.mark.parametrize("name", OPERATORS)
def test_every_fused_operator_has_a_portable_form(name):
    call = OPERATORS[name].sample(randn, 2, 5)
    tensors = {key: arg for key, arg in call._asdict().items() if isinstance(arg, torch.Tensor)}

    def fused(*given):
        return getattr(torch.ops.rewrite, name)(
            *call._replace(**dict(zip(tensors, given, strict=True)))
        )

    given = tuple(tensors.values())
    program = portable.in_standard_operators(torch.export.export(Plain(fused), given))
    assert not ours(program)
    assert_close(program.module()(*given), fused(*given), atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("freeze", [False, True])
def test_sizes_stay_dynamic_and_the_result_is_unchanged(freeze):
    model = Block().eval()
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    result = rewrite.optimize(model, (tokens(),), dynamic_shapes=shapes, freeze=freeze)
    program, longer = result.portable(), torch.cat([tokens()] * 2, 1)
    assert ours(result.program) and not ours(program)
    for form in (program, program.run_decompositions()):
        assert_close(form.module()(longer), model(longer))


def test_own_rewrites_and_control_flow_are_kept():
    def branches(x):
        return torch.cond(x.sum() > 0, lambda x: attend(x, x, x, 0.5), lambda x: x.relu(), (x,))

    rules, x = rewrite.parse(RELU_TO_TANH) + rewrite.builtin(), tokens().abs()
    result = rewrite.optimize(branches, (x,), rules=rules)
    program = result.portable()
    assert ours(result.program) and not ours(program)
    assert_close([program.module()(x), program.module()(-x)], [branches(x), (-x).tanh()])


def test_it_keeps_its_folds_and_loads_without_the_package(tmp_path):
    model, x = ConvNet().eval(), randn(2, 3, 6, 6)
    program = rewrite.optimize(model, (x,), freeze=True).portable()
    assert any(isinstance(part, nn.BatchNorm2d) for part in model.modules())
    assert "batch_norm" not in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "example.pt")
    python(
        "-c",
        f"""
import sys, torch
sys.modules["rewrite"] = None
x, want = torch.load({str(tmp_path / "example.pt")!r})
torch.testing.assert_close(torch.export.load({str(tmp_path / "model.pt2")!r}).module()(x), want)
""",
    )
