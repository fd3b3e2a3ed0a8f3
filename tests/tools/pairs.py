"""Pairs of functions, as people write them for `register_replacement` or `replace_pattern`.

`inputs(m, k, n)` makes arguments for any three sizes.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn


@torch.library.custom_op("drafts::soft_cap", mutates_args=())
def soft_cap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap


@torch.library.custom_op("drafts::add_relu", mutates_args=())
def add_relu(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x + y, (x + y).relu()


@torch.library.custom_op("drafts::square_into", mutates_args=("out",))
def square_into(out: Tensor, x: Tensor) -> None:
    out.copy_(x * x)


soft_cap.register_fake(lambda x, cap: torch.empty_like(x))
add_relu.register_fake(lambda x, y: (x + y, x + y))


class Pair(NamedTuple):
    before: Callable
    after: Callable
    inputs: Callable
    shows: str  # a part of the rule's text


def residual(x, y):
    total = x + y
    return total, total.relu()


def squared(x):
    out = torch.empty_like(x)
    square_into(out, x)
    return out


def gated(x):
    a, b = x.chunk(2, dim=-1)
    return a * torch.sigmoid(b)


def scores(q, k):
    return q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])


def upcast(x, weight):
    return weight * x.float().square().to(x.dtype)


def in_place(x, y):
    z = x * 2
    z += y
    return z.relu_()


def update(total, x):
    total.add_(-x)


def subtract(total, x):
    total -= x


def halves(x):
    half = x.shape[-1] // 2
    return torch.cat([x[..., half:], x[..., :half]], -1)


def heads(x, count):
    return x.view(x.shape[0], count, -1).sum(1)


class Doubled(nn.Module):
    def forward(self, hidden):
        return hidden + hidden


def one(m, k, n):
    return (randn(m, k),)


def two(m, k, n):
    return randn(m, k), randn(m, k)


def number(value):
    return lambda m, k, n: (randn(m, k), value * m / 3)


PAIRS = {
    "silu": Pair(lambda x: x * torch.sigmoid(x), F.silu, one, "silu(x)"),
    "addmm": Pair(
        lambda b, x, w: torch.mm(x, w) + b,
        torch.addmm,
        lambda m, k, n: (randn(n), randn(m, k), randn(k, n)),
        "addmm(b, x, w)",
    ),
    "linear": Pair(
        lambda x, w: x @ w.t(), F.linear, lambda m, k, n: (randn(m, k), randn(n, k)), "*B"
    ),
    "custom with a scalar": Pair(
        lambda x, cap: torch.tanh(x / cap) * cap, soft_cap, number(30.0), "cap: Scalar"
    ),
    "custom with two results": Pair(residual, add_relu, two, "drafts.add_relu(x, y)"),
    "custom that writes": Pair(squared, torch.square, one, "drafts.square_into(out, x)"),
    "custom taken apart": Pair(
        torch.ops.drafts.add_relu.default, residual, two, "return total, relu(total)"
    ),
    "both ends": Pair(
        lambda x: (x.amin(-1), x.amax(-1)), lambda x: torch.aminmax(x, dim=-1), one, "aminmax"
    ),
    "glu": Pair(gated, F.glu, lambda m, k, n: (randn(m, 2 * k),), "a, b = chunk("),
    "scale from a size": Pair(
        scores,
        lambda q, k: (q @ k.mT) * q.shape[-1] ** -0.5,
        lambda m, k, n: (randn(2, m, k), randn(2, n, k)),
        "/ sqrt(",
    ),
    "mean": Pair(lambda x: x.sum(-1) / x.shape[-1], lambda x: x.mean(-1), one, "/ N"),
    "casts": Pair(upcast, lambda x, weight: weight * (x * x), two, ".to(T)"),
    "in place inside": Pair(in_place, lambda x, y: torch.add(y, x, alpha=2).relu(), two, "z + y"),
    "in place outside": Pair(update, subtract, two, "sub_("),
    "slices": Pair(halves, lambda x: x.roll(-(x.shape[-1] // 2), -1), one, "N // 2"),
    "a size as an argument": Pair(
        heads,
        lambda x, count: x.unflatten(1, (count, -1)).mean(1) * count,
        lambda m, k, n: (randn(m, k * n), k),
        "count: Int",
    ),
    "an axis as an argument": Pair(
        lambda x, dim: x.neg().amax(dim),
        lambda x, dim: -x.amin(dim),
        lambda m, k, n: (randn(m, k), m % 2),
        "dim: Int",
    ),
    "a positive scalar": Pair(
        lambda x, s: (x * s).relu(), lambda x, s: x.relu() * s, number(2.0), "require s"
    ),
    "a computed scalar": Pair(
        lambda x, t: x * (1 / t), lambda x, t: x / t, number(0.7), "`c` is `1 / t`"
    ),
    "two scalars": Pair(
        lambda x, low, high: x.clamp(min=low).clamp(max=high),
        lambda x, low, high: x.clamp(low, high),
        lambda m, k, n: (randn(m, k), -m / 8, m / 8),
        "low: Scalar, high: Scalar",
    ),
    "infinity": Pair(
        lambda x, mask: torch.where(mask, -math.inf, x),
        lambda x, mask: x.masked_fill(mask, float("-inf")),
        lambda m, k, n: (randn(m, k), randn(m, k) > 0),
        "-inf",
    ),
    "a list": Pair(
        lambda xs: torch.cat([x.relu() for x in xs]),
        lambda xs: torch.cat(xs).relu(),
        lambda m, k, n: ([randn(m, k), randn(n, k)],),
        "cat([xs_0, xs_1])",
    ),
    "a module and a partial": Pair(
        Doubled(), functools.partial(torch.mul, other=2), one, "hidden + hidden"
    ),
    "integers": Pair(
        lambda i, j: i - (-j),
        lambda i, j: i + j,
        lambda m, k, n: (torch.arange(m), torch.arange(m) * k),
        "[int32, int64]",
    ),
    "a tensor of rank 0": Pair(
        lambda x: torch.maximum(x, torch.tensor(1.0)), lambda x: x.clamp(min=1.0), one, "1.0"
    ),
    "a new tensor": Pair(
        lambda x: torch.ones(x.shape, dtype=x.dtype, device=x.device) - x,
        lambda x: 1 - x,
        one,
        "dtype=T",
    ),
    "reserved names": Pair(
        lambda pi, sum, out: pi * sum + out,
        lambda a, b, c: torch.addcmul(c, a, b),
        lambda m, k, n: (randn(m, k), randn(m, k), randn(k)),
        "pi_ * sum + out",
    ),
}
