"""At the ends of a dtype's range, what is finite in the original stays finite."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import rewrite
from rewrite.replacements.backends.aten.activations import IN_PLACE, ONEDNN
from rewrite.replacements.operators import composites
from rewrite.replacements.selection import selector
from tests.acceptance.cases import Net, Plain
from tests.engine.support import optimized
from tests.patterns.test_layers import SPELLINGS

DTYPES = torch.float32, torch.bfloat16, torch.float16
WRITTEN = [(rule, spelling) for rule, spelling in SPELLINGS if rule != "add_layer_norm"]


@pytest.fixture(params=["auto", "library"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", request.param)


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


@pytest.mark.parametrize("rule, spelling", WRITTEN)
@pytest.mark.parametrize("dtype", DTYPES)
@torch.no_grad()
def test_a_written_out_layer_over_the_whole_range(rule, spelling, dtype, monkeypatch):
    top = torch.finfo(dtype).max
    x = torch.stack([randn(8).double() * top**power / 40 for power in (0.4, 0.55, 0.6, 0.8, 1)])
    x = torch.cat([x, randn(4, 8).double()])
    x[-4:, 3] = torch.tensor([top, -top, math.inf, math.nan], dtype=torch.float64)
    inputs = tuple(t.to(dtype) for t in (x, torch.rand(8) - 0.5, torch.rand(8) - 0.5))
    result, wanted = rewrite.optimize(Plain(spelling), inputs), spelling(*inputs)
    assert result.report.counts[rule] == 1
    exact = spelling(*(t.double() for t in inputs))
    for mode in ("auto", "library"):
        monkeypatch.setenv("REWRITE_KERNELS", mode)
        found = result.module(*inputs)
        assert found[wanted.isfinite()].isfinite().all()
        assert found[wanted.isnan() & exact.isnan()].isnan().all()


def huge_rows(dtype, width):
    """Rows whose variance or mean overflows, others that must not notice, and their norms."""
    top, x = torch.finfo(dtype).max, randn(7, width).clamp(-3, 3).to(dtype)
    x[2], x[3], x[4, 5], x[5, 1] = x[2].abs(), 1, math.nan, math.inf
    sizes = torch.tensor([top**0.5, top / 4, top / 4, top / 4, 1, 1, 1], dtype=torch.float64)
    sizes = sizes.log2().floor().exp2()[:, None]
    centred = x.double() - x.double().mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True) + (1 / sizes / sizes).clamp(min=1e-300)
    return (x.double() * sizes).to(dtype), centred / variance.sqrt()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_centred_norm_whose_variance_overflows_is_exact(dtype):
    (x, exact), (w, b), ops = huge_rows(dtype, 60), randn(2, 60).to(dtype), torch.ops.rewrite
    image = x.view(1, 7 * 3, 4, 5)
    for found, wanted in (
        (ops.add_layer_norm(x / 2, x / 2, w, b, 1.0)[0], exact * w + b),
        (ops.group_norm(image, 7, eps=1.0), exact),
        (ops.group_norm(image, 7, eps=1.0, channels_last=True), exact),
    ):
        bound = 0.04 if dtype == torch.bfloat16 else 1e-5
        found = found.reshape(7, 60).double()
        torch.testing.assert_close(found, wanted, atol=bound, rtol=0, equal_nan=True)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_an_rms_norm_whose_squares_overflow_gives_what_pytorch_s_does(dtype):
    x = huge_rows(dtype, 60)[0]
    found, wanted = torch.ops.rewrite.rms_norm(x, eps=1e-5), F.rms_norm(x, [60], eps=1e-5)
    torch.testing.assert_close(found, wanted, equal_nan=True)


@torch.no_grad()
def test_a_frozen_layer_norm_that_overflows_on_its_example_is_no_false_alarm():
    model, (x, exact) = nn.LayerNorm(60, eps=1.0), huge_rows(torch.float32, 60)
    result = rewrite.optimize(model, (x[:3],), freeze=True)
    assert result.report.counts["frozen_layer_norm"] == 1
    torch.testing.assert_close(result.module(x[:3]), exact[:3].float())


@pytest.mark.parametrize("root, count", [(math.sqrt(2 / math.pi), 1), (0.7979, 0)])
def test_gelu_in_float64_takes_only_the_exact_constants(root, count):
    def program(x):
        by_tanh = 0.5 * x * (1 + (root * (x + 0.044715 * x**3)).tanh())
        return by_tanh, x * 0.5 * (1 + torch.erf(x * (root * math.sqrt(math.pi) / 2)))

    result = optimized(program, x := randn(64).double())
    assert [result.report.counts[rule] for rule in ("gelu", "gelu_tanh")] == [count] * 2
    torch.testing.assert_close(result.module(x), program(x), atol=1e-14, rtol=0)


@pytest.mark.parametrize("scale, size, count", [(1e7, 1e-4, 0), (1e-8, 1e4, 0), (8.0, 1.0, 1)])
@torch.no_grad()
def test_a_folded_weight_stays_in_the_range_of_autocast(scale, size, count):
    model = Net(lambda m, x: m.layer(x) * scale, layer=nn.Linear(8, 8, bias=False))
    result = optimized(model, x := randn(4, 8) * size, freeze=True)
    assert result.report.counts["linear_bn"] == count
    with torch.autocast("cpu", torch.float16):
        found, wanted = result.module(x), model(x)
    torch.testing.assert_close(found, wanted, atol=scale * size * 3e-3, rtol=0)


@pytest.fixture
def overflowing_gelu(monkeypatch):
    """PyTorch's GELU as it is with AVX-512, where infinity gives NaN."""

    def faulty(x, real=F.gelu, **options):
        y = real(x, **options)
        return y if x.dtype == torch.float64 else y.masked_fill(x == math.inf, math.nan)

    monkeypatch.setattr(F, "gelu", faulty)
    monkeypatch.setitem(IN_PLACE, "gelu", faulty)
    monkeypatch.delitem(ONEDNN, "gelu")
    composites.gelu_overflows.cache_clear()
    selector.forget()
    yield
    composites.gelu_overflows.cache_clear()
    selector.forget()


@pytest.mark.usefixtures("kernels", "overflowing_gelu")
@pytest.mark.parametrize(
    "layer", [nn.Identity, lambda: nn.Linear(8, 8), lambda: nn.Conv1d(4, 4, 1)]
)
def test_gelu_of_infinity_is_infinite_on_any_processor(layer):
    model, x = Net(lambda m, x: gelu(m.layer(x)).clamp(max=6.0), layer=layer()), randn(2, 4, 8)
    x[1, 2, 3] = math.inf
    assert optimized(model, x, freeze=True).report.counts["gelu"] == 1


SCALED = [
    lambda q, k, v, t: (q @ k.mT / t).softmax(-1) @ v,
    lambda q, k, v, t: (q @ k.mT * 0.5 * t.reciprocal()).softmax(-1) @ v,
]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("program", SCALED)
@pytest.mark.parametrize("shape", [(), (3, 1, 1), (2, 3, 5, 1)])
@pytest.mark.parametrize(
    "dtype, size, temperature",
    [
        (torch.float16, 400, 1e-2),
        (torch.float16, 1e-3, 3e4),
        (torch.bfloat16, 1e30, 1e-10),
        (torch.float32, 1e25, 1e-15),
    ],
)
def test_a_tensor_scale_does_not_take_the_queries_out_of_range(
    program, shape, dtype, size, temperature
):
    q, k = randn(2, 3, 5, 8) * size, randn(2, 3, 7, 8) * min(temperature / size / 4, 1e4)
    t = (torch.rand(shape) + 1) * temperature
    inputs = (x.to(dtype) for x in (q, k, randn(2, 3, 7, 8), t))
    assert optimized(program, *inputs).report.counts["attention"] == 1


def test_a_tensor_scale_under_autocast_and_its_gradient():
    q, k, v = randn(2, 5, 8) * 400, randn(2, 7, 8) / 40000, randn(2, 7, 8)
    t = torch.tensor(0.01, requires_grad=True)
    result = optimized(SCALED[0], q, k, v, t)
    assert result.report.counts["attention"] == 1
    with torch.autocast("cpu", torch.float16):
        found, wanted = result.module(q, k, v, t), SCALED[0](q, k, v, t)
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0.02)
    gradients = [torch.autograd.grad(y.square().sum(), t) for y in (found, wanted)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0.05)


def test_a_nan_query_spoils_only_its_row_under_a_tensor_scale():
    q, k, v = randn(3, 2, 5, 8).half()
    q[0, 1, 2] = math.nan
    assert optimized(SCALED[0], q, k, v, torch.tensor(2.0).half()).report.counts["attention"] == 1


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    "size, a, b", [(1e25, 1e-25, 1.0), (1e19, 0.02, 1.0), (1e30, 1e-30, 1e-30), (1e-30, 1e30, 1e30)]
)
def test_scales_that_keep_a_product_in_range_still_do(queries, size, a, b):
    def program(q, k, v):
        return ((q * a) @ (k * b).mT).softmax(-1) @ v

    inputs = randn(2, queries, 8) * size, randn(2, 9, 8) * size, randn(2, 9, 8)
    assert program(*inputs).isfinite().all()
    assert optimized(program, *inputs).report.counts["attention"] == 1
