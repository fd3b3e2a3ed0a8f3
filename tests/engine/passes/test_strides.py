"""What later calls can tell of a layout, beyond the strides that address elements."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.acceptance.cases import Net, conv_bn
from tests.engine.support import calls, optimized, refusals, rule


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels, window", [(1, 1), (4, 4), (4, (1, 4))])
def test_axes_of_size_one_do_not_change_the_layout_of_what_follows(channels, window, layout):
    def program(m, x):
        a, b, c, d = (m.conv(x + shift) for shift in range(4))
        larger = F.interpolate(a, scale_factor=2.0)
        return larger, m.up(b), torch.cat([c, c], 1), F.pad(d, (1, 1, 1, 1))

    model = Net(program, conv=nn.Conv2d(3, channels, window), up=nn.ConvTranspose2d(channels, 4, 2))
    x = randn(2, 3, 4, 4).to(memory_format=layout)
    assert optimized(model.to(memory_format=layout), x, freeze=True).report.counts["conv"] == 4


def test_a_folded_channels_last_weight_of_one_tap_keeps_the_layout():
    model = conv_bn(nn.ConvTranspose2d(4, 4, 1), nn.BatchNorm2d(4))
    result = optimized(model.to(memory_format=torch.channels_last), randn(2, 4, 3, 3), freeze=True)
    assert result.report.counts["conv_transpose_bn"] == 1


@pytest.mark.parametrize("part, offset", [(slice(2, None), 1), (slice(3), None)])
def test_a_constant_view_keeps_the_storage_that_as_strided_reads(part, offset):
    def program(m, x):
        return x + m.fc.bias[part].as_strided((3, 3), (1, 1), offset)

    result = optimized(Net(program, fc=nn.Linear(2, 12)), randn(3, 3), freeze=True)
    assert calls(result.module) == ["slice", "as_strided", "add", "no_gradient"]
    control = Net(lambda m, x: x + m.fc.bias[part].sum(), fc=nn.Linear(2, 12))
    assert calls(optimized(control, randn(3, 3), freeze=True).module) == ["add", "no_gradient"]


def test_a_result_keeps_the_storage_that_as_strided_reads():
    rules = rule("slice(x + 1, 0, 0, 2)", "slice(x, 0, 0, 2) + 1")
    result = optimized(lambda x: (x + 1)[:2].as_strided((3,), (1,)), randn(5), rules=rules)
    assert refusals(result.report) == {"alias"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_of_a_batch_of_one_has_the_layout_that_eager_mode_gives_it(dynamic):
    def program(m, x):
        maps = m.first(x)
        tokens = maps.flatten(2).transpose(1, 2).contiguous().tanh()
        return m.last(tokens.transpose(1, 2).view(maps.shape)) + maps

    model = Net(program, first=nn.Conv2d(3, 8, 3, 1, 1), last=nn.Conv2d(8, 8, 3, 1, 1))
    sizes = {"args": ({2: torch.export.Dim.DYNAMIC},)} if dynamic else None
    result = optimized(model, randn(1, 3, 6, 6), freeze=True, dynamic_shapes=sizes)
    assert result.report.counts["conv"] == 2


@pytest.mark.parametrize(
    "program, x",
    [
        (lambda m, x: m.volume(x), randn(2, 5, 5, 5, 4).movedim(-1, 1)),
        (lambda m, x: m.bn(x) * m.line(x), randn(2, 5, 4).mT),
        (lambda m, x: F.max_pool1d(x, 1) + m.line(x), randn(2, 5, 4).mT),
    ],
)
def test_a_kernel_that_picks_its_own_layout_is_followed(program, x):
    layers = dict(volume=nn.Conv3d(4, 4, 3), line=nn.Conv1d(4, 4, 1), bn=nn.BatchNorm1d(4))
    assert optimized(Net(program, **layers), x, freeze=True).report.counts["conv"] == 1
