"""RMSNorm and LayerNorm, with the addition before them. A row comes from memory once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.kernels.cpu.elementwise import as_rows, as_vectors
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory, rounded
from rewrite.kernels.cpu.jit.values import Int, Real
from rewrite.kernels.cpu.live import Rows, blocking
from rewrite.kernels.options import SHRINK, TINY

_CHAINS = 4  # sums kept apart, so that an addition need not wait for the one before


class Specialization(NamedTuple):
    """All that one build is specialised on. No size is part of it."""

    dtype: torch.dtype
    centred: bool
    residual: bool
    weight: torch.dtype | None
    bias: torch.dtype | None
    live: bool = False


def _sum(k: Builder, width: Int, term: Callable[[Int, Int | None], Real]) -> Real:
    """The sum of `term(column, count)` along a row."""
    sums = [k.cell(k.vector(0.0)) for _ in range(_CHAINS)]
    whole = width - width % (_CHAINS * k.lanes)
    with k.loop(0, whole, _CHAINS * k.lanes) as i:
        for chain, total in enumerate(sums):
            total.set(total.get() + term(i + chain * k.lanes, None))
    with k.loop(whole, width, k.lanes) as i:
        live = (width - i).lanes_below(k.lanes)
        sums[0].set(sums[0].get() + live.choose(term(i, width - i), 0.0))
    return sum((total.get() for total in sums[1:]), sums[0].get()).across(Real.__add__)


def write(k: Builder, spec: Specialization) -> None:
    xs, residuals = k.tensor(spec.dtype), k.tensor(spec.dtype)
    weight, bias = (k.tensor(dtype or spec.dtype) for dtype in (spec.weight, spec.bias))
    outs, totals = k.tensor(spec.dtype), k.tensor(spec.dtype)
    rows, (x_stride, residual_stride) = Rows(k, spec.live), k.integers("x_stride residual_stride")
    width, results = rows.width, (outs, totals)[: 1 + spec.residual]
    eps, offset, size = k.reals("eps offset size")
    with k.tasks() as task, rows.each(task, *results) as row:
        given, residual = xs + row * x_stride, residuals + row * residual_stride
        x, out = totals + row * width if spec.residual else given, outs + row * width

        def first_look(i: Int, count: Int | None) -> Real:
            value = given.vector(i, count)
            if spec.residual:
                value = rounded(value + residual.vector(i, count), spec.dtype)
                x.store(i, value, count)
            return value if spec.centred else value * value

        def normalize(x: Memory, mean: Real | None, variance: Real) -> None:
            scale = 1.0 / variance.sqrt()

            def store(i: Int, count: Int | None) -> None:
                y = (x.vector(i, count) if mean is None else x.vector(i, count) - mean) * scale
                if spec.weight:
                    gain = weight.vector(i, count)
                    y *= gain if spec.centred else gain + offset
                out.store(i, y + bias.vector(i, count) if spec.bias else y, count)

            k.along(width, store)

        first = _sum(k, width, first_look) / size
        if not spec.centred:
            return normalize(x, None, first + eps)

        # A row whose variance overflows goes round once more, from a shrunken copy in `out`.
        guess, is_due = k.cell(first), k.cell(k.test(True))
        with k.loop(0, 2) as turn, k.when(is_due.get()):
            source, mean = x.unless(turn > 0, out), guess.get()

            def centred(i: Int, count: Int | None) -> Real:
                return source.vector(i, count) - mean

            def shrunken(i: Int, count: Int | None) -> Real:
                out.store(i, value := x.vector(i, count) * SHRINK, count)
                return value

            # In a row of equal elements, a small `eps` would magnify the mean's last bit to 1.
            mean += _sum(k, width, centred) / size
            variance = _sum(k, width, lambda i, n: centred(i, n) * centred(i, n)) / size
            is_due.set(~(variance < math.inf) & turn.equals(0))
            with k.when(is_due.get()):
                guess.set(_sum(k, width, shrunken) / size)
            with k.when(~is_due.get()):
                normalize(source, mean, variance + turn.equals(0).choose(eps, TINY))


def launch(
    planner: Planner,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    live: Tensor | None,
    *,
    centred: bool,
    **numbers: float,
) -> Tensor | tuple[Tensor, Tensor]:
    """The norm, and the sum if there is a residual. The numbers are `eps` and `offset`."""
    gain, shift = (None if term is None else term.dtype for term in (weight, bias))
    spec = Specialization(x.dtype, centred, residual is not None, gain, shift, live is not None)
    x, numbers["x_stride"] = as_rows(planner, x)
    residual, numbers["residual_stride"] = as_rows(planner, residual, x.shape)
    out = planner.empty(x.shape, x.dtype)
    total = None if residual is None else planner.empty(x.shape, x.dtype)
    flags, sizes = blocking(planner, live, x.shape)
    tensors = x, residual, *as_vectors(planner, weight, bias), out, total, flags
    planner.launch(write, spec, *tensors, **numbers, **sizes, size=x.shape[-1])
    return out if total is None else (out, total)
