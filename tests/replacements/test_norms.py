import pytest
import torch
from torch import randn

from .support import DTYPES, INF, NAN, assert_close, double, ops

pytestmark = pytest.mark.usefixtures("either_backend")


def rms(x, weight=None, eps=1e-6, offset=0.0):
    y = x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt()
    return y if weight is None else y * (weight + offset)


def layer(x, weight=None, bias=None, eps=1e-5):
    y = rms(x - x.mean(-1, keepdim=True), weight, eps)
    return y if bias is None else y + bias


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wide_terms", [False, True])
@pytest.mark.parametrize("shape", [(40,), (3, 40), (2, 3, 40), (4, 1), (0, 8), (3, 0)], ids=str)
def test_agree_with_their_definitions(dtype, wide_terms, shape):
    x = randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
    weight, bias = randn(2, shape[-1], dtype=torch.float32 if wide_terms else dtype)
    before = x.clone()
    for plain, fused, definition, terms, scalars in [
        (ops.rms_norm, ops.add_rms_norm, rms, [], []),
        (ops.rms_norm, ops.add_rms_norm, rms, [weight], [0.5]),
        (ops.rms_norm, ops.add_rms_norm, rms, [weight], [1e-6, 1.0]),
        (ops.layer_norm, ops.add_layer_norm, layer, [], []),
        (ops.layer_norm, ops.add_layer_norm, layer, [None, bias], []),
        (ops.layer_norm, ops.add_layer_norm, layer, [weight, bias], [0.5]),
    ]:
        got = plain(x, *terms, *scalars)
        assert got.is_contiguous()
        assert_close(got, definition(*double(x, *terms), *scalars), dtype)
        for residual in (torch.randn_like(x), randn(shape[-1], dtype=dtype)):
            got, total = fused(x, residual, *terms, *scalars)
            assert got.is_contiguous() and total.is_contiguous()
            assert torch.equal(total, x + residual)
            assert_close(got, definition(*double(total, *terms), *scalars), dtype)
    assert torch.equal(x, before)


def test_half_precision_squares_do_not_overflow():
    x = (randn(3, 64) * 5000).half()
    assert_close(ops.rms_norm(x), rms(x.double()), torch.float16)


@pytest.mark.parametrize("value", [NAN, INF, 1e30, 0.0])
def test_extreme_rows_come_out_as_in_the_chain(value):
    x = randn(3, 40)
    x[0, 1], x[1] = value, value
    assert_close(ops.rms_norm(x), rms(x))


def test_a_long_row_keeps_its_precision():
    x = torch.rand(2, 1 << 16) + 100
    assert_close(ops.rms_norm(x), rms(x.double()), torch.float32)


@pytest.mark.parametrize("name", ["add_rms_norm", "add_layer_norm"])
@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_a_weight_gets_no_gradient_from_the_sum_alone(name, input_needs_grad):
    x = torch.randn(2, 4, requires_grad=input_needs_grad)
    weight = torch.randn(4, requires_grad=True)
    add_norm = getattr(torch.ops.rewrite, name)
    assert add_norm(x, torch.randn(2, 4), weight)[1].requires_grad == x.requires_grad
    add_norm(x, torch.randn(2, 4, requires_grad=True), weight)[1].sum().backward()
    assert weight.grad is None
    assert not input_needs_grad or torch.equal(x.grad, torch.ones(2, 4))


@pytest.mark.parametrize("mode", ["auto", "library"])
def test_a_negative_variance_gives_nan_and_is_not_taken_for_an_overflow(mode, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    x = torch.rand(1, 4, 6)
    assert torch.ops.rewrite.layer_norm(x, None, None, -2.0).isnan().all()
    assert torch.ops.rewrite.group_norm(x, 2, eps=-2.0).isnan().all()
