"""What is rewritten only in inference on a CPU, under `accelerate`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from tests.acceptance.cases import Net, trained


def accelerated(model, *inputs, freeze=False):
    """The reports for these inputs, on each of which the result is eager mode's."""
    torch.compiler.reset()
    rewrite.compile_reports(clear=True)
    fast = rewrite.accelerate(copy.deepcopy(model.eval()), freeze=freeze)
    with torch.no_grad():
        for x in inputs:
            assert_close(fast(x), model(x), equal_nan=True)
    return rewrite.compile_reports()


def operators(report):
    (program,) = report.programs
    return [step.target.__name__.partition(".")[0] for step in program.steps]


@pytest.mark.parametrize("factor, count", [(1, 2), (1.0, 2), (1.5, 0)])
def test_a_factor_of_one_does_not_part_a_layer_from_its_residual(factor, count):
    model = Net(lambda m, x: factor * m.layer(x) / factor + x, layer=nn.Linear(8, 8))
    (report,) = accelerated(model, randn(3, 8))
    assert report.counts["unit_scale"] == count
    assert ("add" in operators(report)) == (not count)


def test_an_input_times_one_is_still_another_tensor():
    model, x = rewrite.accelerate(Net(lambda m, x: (x * 1, x.int() / 1))), randn(3, 8)
    with torch.no_grad():
        same, whole = model(x)
    assert torch.equal(same, x) and same.data_ptr() != x.data_ptr() and whole.dtype == x.dtype


@pytest.mark.parametrize(
    "norm, count",
    [
        (lambda x: x.norm(dim=(1, 2), keepdim=True), 1),
        (lambda x: F.normalize(x.transpose(1, 2), dim=-1), 1),
        (lambda x: x.norm(dim=-1), 0),
        (lambda x: x.norm(1, dim=1), 0),
        (lambda x: x[:, :1].norm(dim=1), 0),
    ],
)
def test_a_strided_norm_becomes_a_sum_of_squares(norm, count):
    x = randn(5, 3, 4, 6)
    x[:4, 0, 0, 0] = torch.tensor([math.inf, math.nan, 1e30, 1e-30])
    (report,) = accelerated(Net(lambda m, x: norm(x)), x)
    assert report.counts["vector_norm"] == count


def test_an_idle_dropout_before_a_norm_copies_nothing():
    model = Net(lambda m, x: F.dropout(m.layer(x), 0.1, False).norm(dim=-1), layer=nn.Linear(8, 8))
    (report,) = accelerated(model, randn(3, 8))
    assert operators(report) == ["linear", "linalg_vector_norm"]


def test_a_reshape_copies_if_the_trace_had_other_strides():
    """A trace takes a padded tensor for row-major, and padding by nothing keeps its layout."""

    def program(m, x):
        return F.pad(x.transpose(0, 1), (0, 0, 0, -len(x) % 4)).reshape(-1, x.shape[-1]) * 2

    (report,) = accelerated(Net(program), randn(8, 3, 5))
    assert "reshape" in operators(report)


def test_an_exported_view_that_is_written_is_never_a_copy():
    model = Net(lambda m, x: (x.view(-1).add_(1), m.layer(x).relu()), layer=nn.Linear(4, 4))
    with torch.no_grad():
        fast = rewrite.optimize(model.eval(), (randn(4, 4),)).module
        with pytest.raises(RuntimeError, match="view size is not compatible"):
            fast(randn(4, 4).T)


class SamePadded(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 3, 2), trained(nn.BatchNorm2d(4)))

    def forward(self, x):
        pad = max(2 * math.ceil(x.shape[-1] / 2) + 1 - x.shape[-1], 0)
        return super().forward(F.pad(x, [pad // 2, pad - pad // 2] * 2))


def test_a_size_that_is_rounded_up_can_be_computed_without_the_layer():
    model = nn.Sequential(SamePadded(), SamePadded())
    (report,) = accelerated(model, randn(2, 4, 19, 19), randn(3, 4, 24, 24), freeze=True)
    assert report.counts["conv_bn"] == 2


@pytest.mark.parametrize("layers, is_fixed", [(2, False), (6, True)])
def test_only_a_size_whose_formula_grows_with_each_layer_is_fixed(layers, is_fixed):
    model = nn.Sequential(*(SamePadded() for _ in range(layers)))
    (report,) = accelerated(model, randn(2, 4, 150, 150), randn(3, 4, 150, 150))
    assert report.counts["plain_conv"] == layers
    batch, *_, side = report.programs[0].steps[-1].type[1]
    assert not isinstance(batch, int) and isinstance(side, int) == is_fixed
