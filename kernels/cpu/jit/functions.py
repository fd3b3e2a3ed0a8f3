"""Elementary functions and shuffles on vectors. Each function turns NaN into NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rewrite.kernels.cpu.jit.values import Real

LOG2_E = math.log2(math.e)
ABREAST = 4
"""Vectors that are worth taking through a function together."""

# Minimax fits, lowest power first. The first is 2**x on [-0.5, 0.5], within 1e-7 of its value.
_EXP2 = (1.0, 0.6931469776, 0.2402224208, 0.0555073374, 0.0096715132, 0.0013264729)
# log2 of the normal distribution's tail, for a GELU within 2e-7. At `_NO_TAIL` it gives 0.
_TAIL = (-1.0, -1.151121844, -0.459041523, -0.053027655, 0.007823497, -6.8933907e-4, 2.3861347e-5)
_NO_TAIL = 14.0
# Adding this rounds to a whole number, and leaves a float's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


def _polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def exp2(x: Real) -> Real:
    """2**x for x up to 128. Below -126.5 it is exactly 0."""
    x = x.at_least(-127.0)
    shifted = x + _ROUNDER
    return _polynomial(x - (shifted - _ROUNDER), _EXP2) * x.of_bits(shifted.bits() * 2**23)


def exp(x: Real) -> Real:
    """e**x for x up to 0."""
    return exp2(x * LOG2_E)


def tanh(x: Real) -> Real:
    size = abs(x)
    small = exp2(size * (-2 * LOG2_E))
    far = (1.0 - small) / (small + 1.0)
    near = _polynomial(x * x, (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)) * x
    return (size < 0.25).choose(near, (x < 0.0).choose(-far, far))


def _times_sigmoid(x: Real, minus_log2_odds: Real) -> Real:
    return x / (exp2(minus_log2_odds.at_most(128.0)) + 1.0)


def _gelu(x: Real) -> Real:
    tail = exp2(_polynomial(abs(x).at_most(_NO_TAIL), _TAIL))
    return x * (x > 0.0).choose(1.0 - tail, tail)


def _gelu_tanh(x: Real) -> Real:
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return _times_sigmoid(x, (x * x).fma(slope * 0.044715, slope) * x)


def _ramp(x: Real) -> Real:
    return (x + 3.0).at_least(0.0).at_most(6.0) * (1 / 6)


_ACTIVATIONS: dict[str, Callable[[Real], Real]] = {
    "none": lambda x: x,
    "relu": lambda x: x.at_least(0.0),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _times_sigmoid(x, x * -LOG2_E),
    "hardswish": lambda x: x * _ramp(x),
    "hardsigmoid": _ramp,
    "relu6": lambda x: x.at_least(0.0).at_most(6.0),
    "quick_gelu": lambda x: _times_sigmoid(x, x * (-1.702 * LOG2_E)),
    "sigmoid": lambda x: _times_sigmoid(x.like(1.0), x * -LOG2_E),
    "tanh": tanh,
}


@dataclass(frozen=True)
class Activation:
    """One of those functions, or "leaky_relu" with its slope."""

    name: str
    slope: float

    def __call__(self, x: Real) -> Real:
        if self.name == "leaky_relu":
            return (x < 0.0).choose(x * self.slope, x)
        return _ACTIVATIONS[self.name](x)


def abreast(function: Callable[[Real], Real], vectors: Sequence[Real], lanes: int) -> list[Real]:
    """`function` of 1, 2 or 4 vectors, with their instructions interleaved.

    A polynomial is one long chain, and a processor does not look far enough ahead to overlap
    several by itself. LLVM splits a vector that is too wide into such chains, side by side.
    """
    joined, size = list(vectors), lanes
    while len(joined) > 1:
        size *= 2
        joined = [
            a.shuffled(b, range(size)) for a, b in zip(joined[::2], joined[1::2], strict=True)
        ]
    result = function(joined[0])
    return [result.shuffled(result, range(at, at + lanes)) for at in range(0, size, lanes)]


def _exchanged(a: Real, b: Real, lanes: int, run: int) -> tuple[Real, Real]:
    """Swap the odd runs of lanes in `a` with the even ones in `b`."""
    low = [i - run + lanes if i & run else i for i in range(lanes)]
    return a.shuffled(b, low), a.shuffled(b, [i + run for i in low])


def transposed(rows: Sequence[Real]) -> list[Real]:
    """The columns of a square of vectors."""
    vectors, lanes = list(rows), len(rows)
    run = lanes
    while run := run // 2:
        for i in range(lanes):
            if not i & run:
                vectors[i], vectors[i + run] = _exchanged(vectors[i], vectors[i + run], lanes, run)
    return vectors


def row_sums(rows: Sequence[Real]) -> Real:
    """The sum of each row of a square of vectors, in the lane of that row."""
    vectors, lanes = list(rows), len(rows)
    while run := len(vectors) // 2:
        pairs = (_exchanged(vectors[i], vectors[i + run], lanes, run) for i in range(run))
        vectors = [a + b for a, b in pairs]
    return vectors[0]
