import pytest
import torch
from torch import randn

from .support import DTYPES, NAN, assert_close, double, ops

pytestmark = pytest.mark.usefixtures("either_backend")


def chain(x, cos, sin, interleaved):
    rotated = torch.empty_like(x)
    half = x.shape[-1] // 2
    first, second = (
        (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    )
    rotated[..., first], rotated[..., second] = -x[..., second], x[..., first]
    return x * cos + rotated * sin


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("table", [(2, 1, 5, 8), (5, 8), (8,), (5, 1), ()], ids=str)
def test_agrees_with_the_chain(dtype, interleaved, table):
    x, angles = randn(2, 5, 3, 8, dtype=dtype).transpose(1, 2), randn(table, dtype=dtype)
    x[0, 0, 0, 1] = NAN
    args = x, angles.cos(), angles.sin()
    got = ops.rotary(*args, interleaved)
    assert got.is_contiguous()
    assert_close(got, chain(*double(*args), interleaved), dtype)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty(shape):
    assert ops.rotary(randn(shape), randn(shape), randn(shape)).shape == shape
