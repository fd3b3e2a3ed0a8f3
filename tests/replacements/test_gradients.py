"""The backward pass computes no product twice, and gives the chain's gradients for any data."""

from collections import Counter

import pytest
import torch
from torch import nn, randn
from torch.utils._python_dispatch import TorchDispatchMode

import rewrite
from rewrite.replacements.operators import attention

from .support import INF, ops

LOWEST = torch.finfo(torch.float32).min
SEEN = torch.ones(9, 9, dtype=torch.bool).tril()
PADDED = SEEN & (torch.arange(9) >= torch.tensor([0, 3])[:, None, None, None])


def added(keep, number):
    return torch.zeros(keep.shape).masked_fill(~keep, number)


MASKS = {
    "none": {},
    "causal": dict(causal=True),
    "causal bias": dict(causal_bias=-1e4),
    "added": dict(bias=added(SEEN, LOWEST)),
    "slopes": dict(bias=randn(4, 9, 9)),
    "left padding, added": dict(bias=added(PADDED, LOWEST)),
    "left padding, mildly added": dict(bias=added(PADDED, -1e4)),
    "left padding, filled": dict(keep=PADDED, fill=LOWEST),
    "left padding, safe": dict(keep=PADDED, safe=True),
    "left padding, to NaN": dict(bias=added(PADDED, -INF)),
    "sdpa": dict(keep=SEEN, sdpa=True),
    "sdpa, left padding": dict(keep=PADDED, sdpa=True),
    "a small fill": dict(keep=SEEN, fill=-3.0),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("data", ["plain", "a NaN key", "bfloat16"])
def test_attention_has_the_gradients_of_the_chain(mask, data):
    dtype = torch.bfloat16 if data == "bfloat16" else torch.float32
    q, k, v, grad = (randn(2, 9, n, 8).to(dtype).transpose(1, 2) for n in (4, 2, 2, 4))
    if data == "a NaN key":
        k[0, 0, 7, 0] = torch.nan
    given = [x.requires_grad_() for x in (q, k, v)]
    call = attention.Attention(*given, scale=0.3, token_major=True, **MASKS[mask])
    got, want = ([y, *torch.autograd.grad(y, given, grad)] for y in both(call))
    tolerance = dict(atol=0.04, rtol=0.03) if data == "bfloat16" else dict(atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    assert got[0].stride() == want[0].stride()


def both(call):
    return ops.attention(*call), attention.reference(call)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.__name__.split(".")[0]] += 1
        return op(*args, **kwargs or {})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = nn.functional.gelu(self.up(x)).chunk(3, -1)
        return self.down((q @ k.mT * 0.3).softmax(-1) @ v) + x


@pytest.mark.parametrize("way", ["optimize", "back end", "checkpoint"])
def test_no_product_is_computed_twice(way):
    model, x = Block(), randn(2, 9, 8, requires_grad=True)
    torch.compiler.reset()
    if way == "optimize":
        fast = rewrite.optimize(model, (x,)).module
    elif way == "back end":
        fast = torch.compile(model, backend="rewrite")
    else:
        checkpoint = torch.utils.checkpoint.checkpoint
        fast = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend="rewrite")
    given, y = [x, *model.parameters()], fast(x)
    with Calls() as calls:
        got = torch.autograd.grad(y.square().sum(), given)
    torch.testing.assert_close(got, torch.autograd.grad(model(x).square().sum(), given))
    products = {name: calls.counts[name] for name in ("mm", "bmm", "addmm", "_attention_backward")}
    assert products == dict(mm=4, bmm=0, addmm=0, _attention_backward=1)
    assert calls.counts["_attention_forward"] == calls.counts["linear"] == (way == "checkpoint")
