"""At the ends of a dtype's range, what is finite in the original stays finite."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import rewrite
from rewrite.replacements.backends.aten.activations import IN_PLACE, ONEDNN
from rewrite.replacements.operators import composites
from rewrite.replacements.runtime import selector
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


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "dtype, size", [(torch.float32, 1e20), (torch.bfloat16, 1e30), (torch.float64, 1e200)]
)
def test_a_layer_norm_whose_variance_overflows_gives_its_bias(dtype, size):
    def program(x, r, w, b):
        centred = (total := x + r) - total.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * w + b

    x, r, w, b = (t.to(dtype) for t in (*randn(2, 6, 64), *randn(2, 64)))
    x[:3] *= size
    x[3, 5] = math.nan
    result = optimized(program, x, r, w, b)
    assert result.report.counts == {"layer_norm": 1, "add_layer_norm": 1}
    assert torch.equal(result.module(x, r, w, b)[:3], b.expand(3, 64))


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
