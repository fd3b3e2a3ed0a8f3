import gc
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from rewrite.replacements.backends.aten import probes
from rewrite.replacements.operators import composites
from rewrite.weights import packing

from .support import ACTIVATIONS, DTYPES, INF, NAN, assert_close, double, kernels, need, ops

# Large enough to be packed.
ROWS, WIDTH, FEATURES = (3, 50), 136, 260


def chain(x, weight, bias, activation, factor=None, residual=None, gated=False):
    y = F.linear(x, weight, bias)
    if gated:
        gate, up = y.chunk(2, -1)
        y = ACTIVATIONS[activation](gate) * up
    else:
        y = ACTIVATIONS[activation](y)
    y = y if factor is None else y * factor
    return y if residual is None else y + residual


def layer(dtype=torch.float32):
    return (randn(FEATURES, WIDTH) / 20).to(dtype), (randn(FEATURES) / 2).to(dtype)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_agrees_with_the_chain(activation, dtype):
    for gated, frozen, strided in itertools.product([False, True], repeat=3):
        x, (weight, bias) = randn(*ROWS, WIDTH, dtype=dtype), layer(dtype)
        features = FEATURES // 2 if gated else FEATURES
        factor = torch.rand(features, dtype=dtype)
        residual = randn(ROWS[0], 1, features, dtype=dtype)
        if strided:
            x, weight = x.mT.contiguous().mT, weight.T.contiguous().T
            bias = bias.repeat_interleave(2)[::2]
        for b, *rest in ((bias, factor, residual), (None, None, None)):
            got = ops.linear(x, weight, b, activation, *rest, gated, frozen)
            want = chain(*double(x, weight, b), activation, *double(*rest), gated)
            assert got.is_contiguous()
            assert_close(got, want, dtype)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("activation", ["none", "gelu_tanh"])
def test_a_frozen_weight_serves_any_number_of_rows(activation):
    weight, bias = layer()
    for batch in [(), (1,), (2, 3, 2), (700,), (0,), (2, 0)]:
        x = randn(*batch, WIDTH)
        got = ops.linear(x, weight, bias, activation, frozen=True)
        assert_close(got, chain(x, weight, bias, activation))


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_in_its_row(activation, dtype):
    x = randn(150, WIDTH, dtype=dtype)
    x[3, 5] = NAN
    got = ops.linear(x, *layer(dtype), activation, frozen=True)
    assert got[3].isnan().all() and got.isnan().sum() == FEATURES


def test_a_product_over_nothing_leaves_the_bias():
    args = randn(3, 0), randn(4, 0), randn(4), "relu", None, randn(3, 4)
    assert_close(ops.linear(*args), chain(*args))


def test_a_frozen_weight_is_packed_once():
    need("onednn_linear")
    x, (weight, bias) = randn(150, WIDTH), layer()
    for activation in ("relu", "gelu_tanh"):
        run = partial(ops.linear, x, weight, bias, activation, frozen=True)
        assert_close(run(), chain(x, weight, bias, activation))
        assert "mkldnn::_linear_pointwise" in kernels(run)
        assert not any("reorder" in name for name in kernels(run))


@pytest.mark.usefixtures("either_backend")
def test_many_lengths_and_uses_make_one_packed_copy():
    need("onednn_linear")
    (weight, bias), before = layer(), None
    for rows, gated in ((40, False), (1, False), (17, True), (300, False), (1, True)):
        x = randn(rows, WIDTH)
        got = ops.linear(x, weight, bias, gated=gated, frozen=True)
        assert_close(got, chain(x, weight, bias, "none", gated=gated))
        (entry,) = (e for e in packing._entries.values() if e.owner() is weight)
        assert entry.copy is (before := entry.copy if before is None else before)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("shape", [(1, 1 << 15), (1 << 15, 1)], ids=str)
def test_a_packed_weight_with_one_row_or_column(shape):
    x, weight = randn(2, 3, shape[1]), randn(shape) / shape[1] ** 0.5
    got = ops.linear(x, weight, frozen=True)
    assert got.is_contiguous()
    assert_close(got, F.linear(*double(x, weight)), torch.float32)


@pytest.mark.usefixtures("either_backend")
def test_the_tanh_gelu_at_extreme_values():
    values = torch.tensor([0.0, 1e-30, 0.5, 6.0, 30.0, 1e13, 1e30, INF, NAN])
    x = torch.cat([values, -values]).repeat(500)[:, None]
    got = ops.linear(x, torch.ones(1, 1), None, "gelu_tanh")
    assert_close(got, F.gelu(x, approximate="tanh"))


@pytest.mark.usefixtures("either_backend")
def test_a_call_after_a_good_one_is_still_checked():
    x, (weight, bias) = randn(4, WIDTH), layer()
    for message, bad in {
        "weight has shape": {"x": randn(4, 5)},
        "weight is torch.float32": {"x": x.double()},
        "bias has shape": {"bias": bias[1:]},
        "no activation": {"activation": "cos"},
        "factor is on meta": {"factor": bias.to("meta")},
        "residual of shape": {"residual": randn(3, FEATURES)},
    }.items():
        good = {"x": x, "weight": weight, "bias": bias, "factor": bias, "residual": bias}
        ops.linear(**good, frozen=True)
        with pytest.raises(RuntimeError, match=message):
            ops.linear(**good | bad, frozen=True)


@pytest.mark.usefixtures("either_backend")
def test_a_weight_that_is_not_frozen_is_read_on_every_call():
    x, (weight, bias) = randn(150, WIDTH), layer()
    ops.linear(x, weight, bias)
    weight.numpy()[:] = 0  # a write that PyTorch cannot see
    assert_close(ops.linear(x, weight, bias), bias.expand(150, -1))


@pytest.mark.usefixtures("either_backend")
def test_a_frozen_weight_that_is_replaced_anyway_is_packed_again():
    x, (weight, bias) = randn(4, WIDTH), layer()
    ops.linear(x, weight, bias, frozen=True)
    weight.mul_(2)
    assert_close(ops.linear(x, weight, bias, frozen=True), F.linear(x, weight, bias))
    weight.data = layer()[0]
    assert_close(ops.linear(x, weight, bias, frozen=True), F.linear(x, weight, bias))


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["none", "gelu_tanh"])
def test_the_packed_copy_dies_with_its_weight(activation, gated):
    need("onednn_linear")
    gc.collect()
    before = len(packing._entries)
    weight, bias = layer()
    ops.linear(randn(150, WIDTH), weight, bias, activation, gated=gated, frozen=True)
    assert len(packing._entries) == before + 1
    del weight
    assert len(packing._entries) == before


@pytest.mark.usefixtures("either_backend")
def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        x, (weight, bias) = randn(4, WIDTH), layer()
        assert_close(ops.linear(x, weight, bias, frozen=True), F.linear(x, weight, bias))


def test_switching_off_onednn_switches_off_packing(monkeypatch):
    x, (weight, bias) = randn(150, WIDTH), layer()
    ops.linear(x, weight, bias, "gelu_tanh", frozen=True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    ran = kernels(lambda: ops.linear(x, weight, bias, "gelu_tanh", frozen=True))
    assert "aten::addmm" in ran
    assert not any(name.startswith("mkl") for name in ran)


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_the_probe_rejects_a_bad_kernel(fault, monkeypatch):
    def kernel(x, packed, *_):
        if fault == "missing":
            raise NotImplementedError
        return x @ packed.to_dense().T

    need("onednn_linear")
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", kernel)
    assert not probes._probe.__wrapped__("onednn_linear", torch.float32)


def test_probes_leave_the_random_generator_alone():
    state = torch.get_rng_state()
    for kernel in probes._PROBES:
        probes._probe.__wrapped__(kernel, torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_residual_may_be_overwritten_before_backward():
    x, weight, residual = randn(3, 4, requires_grad=True), randn(5, 4), randn(3, 5)
    y = ops.linear(x, weight, residual=residual)
    residual.zero_()
    y.sum().backward()
    assert_close(x.grad, weight.sum(0).expand(3, 4))


def test_a_nan_row_leaves_the_codes_of_the_other_rows_alone(monkeypatch):
    monkeypatch.setattr(composites, "may_overflow_gelu", lambda x: True)
    x, weight, scales = torch.randn(4, 64).bfloat16(), torch.randn(32, 64) * 30, torch.rand(32, 1)
    options = dict(activation="gelu", quantize="asymmetric")
    want = ops.quantized_linear(x, weight.char(), scales, **options)
    x[0, 0] = torch.nan
    got = ops.quantized_linear(x, weight.char(), scales, **options)
    assert got[0].isnan().all() and torch.equal(got[1:], want[1:])


def test_a_row_of_zeros_has_no_zero_point_without_eps():
    x, weight = torch.tensor([[0.0, 0.0], [1.5, 1.5]]), torch.ones(2, 2, dtype=torch.int8)
    got = ops.quantized_linear(x, weight, torch.ones(2, 1), quantize="asymmetric")
    assert_close(got, torch.tensor([[torch.nan] * 2, [3.0] * 2]))
