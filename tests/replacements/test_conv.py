import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from rewrite.weights import packing

from .support import ACTIVATIONS, DTYPES, NAN, assert_close, double, kernels, need, ops

SAME = ([1, 1], [1, 1], [1, 1], 1)


def plain(x, weight, bias, *geometry):
    return (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3](x, weight, bias, *geometry)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_convolutions_agree_with_the_chain(dtype):
    rng = random.Random(str(dtype))

    def tensor(*shape):
        order = rng.sample(range(len(shape)), len(shape))
        return torch.empty_permuted(shape, order, dtype=dtype).normal_()

    for _ in range(60):
        axes, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 4])
        window = [rng.choice([1, 2, 3]) for _ in range(axes)]
        count = rng.choice([1, axes])
        geometry = [[rng.choice(of) for _ in range(count)] for of in ([1, 2], [0, 1, 3], [1, 2])]
        per_group, features = rng.choice([1, 3]), groups * rng.choice([1, 5])
        weight = tensor(features, per_group, *window).div_(8)
        bias = rng.choice([None, tensor(2 * features)[::2]])
        # Two sizes in turn, since the weight is packed for the first.
        for _ in range(2):
            sizes = [2 * taps - 1 + rng.choice([0, 4]) for taps in window]
            x = tensor(rng.choice([1, 2]), groups * per_group, *sizes)
            want = plain(*double(x, weight, bias), *geometry, groups)
            residual = rng.choice([None, tensor(*want.shape), tensor(*want.shape[2:])])
            activation = rng.choice(list(ACTIVATIONS))
            got = ops.conv(x, weight, bias, *geometry, groups, residual, activation)
            assert got.movedim(1, -1).is_contiguous()
            want = ACTIVATIONS[activation](want if residual is None else want + residual)
            assert_close(got, want, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("where", ["x", "x, with a residual", "residual"])
def test_nan_survives_the_activation(activation, where):
    x, weight, residual = randn(1, 3, 6, 6), randn(16, 3, 3, 3), randn(1, 16, 6, 6)
    (residual if where == "residual" else x)[0, 0, 2, 2] = NAN
    got = ops.conv(x, weight, None, *SAME, None if where == "x" else residual, activation)
    assert got.isnan().sum() == (1 if where == "residual" else 16 * 9)


@pytest.mark.usefixtures("either_path")
def test_windows_that_see_only_padding():
    # oneDNN's channels-last kernel crashes the process on this one.
    args = randn(2, 32, 7, 1), randn(32, 32, 2, 1) / 8, randn(32), [2, 2], [3, 3], [2, 2], 1
    assert_close(ops.conv(*args), plain(*args))


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("residual", [(), (9,), (4, 1), (2, 4, 9)], ids=str)
def test_one_dimension_passes_opcheck(residual):
    x = randn(2, 3, 9, requires_grad=True)
    args = x, randn(4, 3, 3), randn(4), [1], [1], [1], 1, randn(residual), "gelu"
    assert_close(ops.conv(*args), F.gelu(plain(*args[:7]) + args[7]))
    torch.library.opcheck(ops.conv.default, args)


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("channels", "size"), [(1, 5), (8, 1)])
def test_a_residual_of_one_channel_or_one_pixel(axes, channels, size):
    x, weight = randn(2, 48, *[size] * axes), randn(channels, 48, *[1] * axes)
    args = x, weight, randn(channels), [1], [0], [1], 1
    residual = randn(2, channels, *[size] * axes)
    assert_close(ops.conv(*args, residual), plain(*args) + residual)


@pytest.mark.usefixtures("either_backend")
def test_a_large_window_that_makes_one_number_of_each_image():
    x, weight = randn(3, 4, 6, 6), randn(1, 4, 6, 6)
    assert_close(ops.conv(x, weight, None, [1, 1], [0, 0], [1, 1], 1), torch.conv2d(x, weight))


def test_an_empty_batch():
    got = ops.conv(randn(0, 3, 6, 6), randn(4, 3, 3, 3), randn(4), *SAME, None, "relu")
    assert got.shape == (0, 4, 6, 6)


def test_the_weight_is_packed_once_and_the_residual_is_fused():
    need("onednn_conv")
    args = randn(1, 3, 6, 6), randn(4, 3, 3, 3), randn(4), *SAME, randn(1, 4, 6, 6), "relu"
    ran = kernels(lambda: ops.conv(*args))
    assert "mkldnn::_convolution_pointwise" in ran
    assert not ran & {"mkldnn::_reorder_convolution_weight", "aten::add_", "aten::add"}


@pytest.mark.usefixtures("either_backend")
def test_one_weight_serves_calls_that_differ_in_one_argument():
    x, weight = randn(1, 3, 6, 6), randn(4, 3, 3, 3)
    for bias, padding, residual, activation in [
        (None, [1], None, "none"),
        (None, [1], None, "silu"),
        (None, [1], randn(1, 4, 6, 6), "silu"),
        (None, [1], randn(4, 1, 1), "silu"),
        (None, [0], randn(4, 1, 1), "silu"),
        (randn(4), [0], randn(4, 1, 1), "silu"),
    ]:
        want = plain(x, weight, bias, 1, padding[0]) + (0 if residual is None else residual)
        got = ops.conv(x, weight, bias, [1], padding, [1], 1, residual, activation)
        assert_close(got, ACTIVATIONS[activation](want))


@pytest.mark.usefixtures("either_backend")
def test_nothing_keeps_a_weight_or_an_input_alive():
    need("onednn_conv")
    gc.collect()
    before = len(packing._entries)
    x, weight = randn(1, 3, 6, 6), randn(4, 3, 3, 3)
    ops.conv(x, weight, None, *SAME)
    seen = weakref.ref(x)
    del x
    assert seen() is None and len(packing._entries) == before + 1
    del weight
    assert len(packing._entries) == before


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_nan_stays_in_its_window_with_odd_channels_in_half_precision(axes, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    x, weight = torch.randn(2, 3, *[5] * axes), torch.randn(3, 4, *[3] * axes)
    x[(0, 0, *[2] * axes)] = torch.nan
    geometry = [1] * axes, [0] * axes, [1] * axes
    got = torch.ops.rewrite.conv(
        x.bfloat16(), weight.bfloat16(), None, *geometry, 1, transposed=True
    )
    assert torch.equal(
        got.isnan(), torch.convolution(x, weight, None, *geometry, True, [0] * axes, 1).isnan()
    )


def test_an_empty_batch_under_autocast_takes_a_wider_residual():
    x, weight, residual = torch.randn(0, 2, 3), torch.randn(4, 2, 1), torch.randn(0, 4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        got = ops.conv(x, weight, None, [1], [0], [1], 1, residual)
        assert_close(got, torch.conv1d(x, weight) + residual)
