"""RMSNorm and LayerNorm, with the addition before them. A row comes from memory once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rewrite.kernels.cpu.elementwise import as_column, as_rows, dense
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory, rounded
from rewrite.kernels.cpu.jit.values import Int, Real
from rewrite.kernels.cpu.live import Rows, blocking
from rewrite.kernels.options import SHRINK, TINY

_CHAINS = 4  # sums kept apart, so that an addition need not wait for the one before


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


def write(k: Builder, is_centred: bool) -> None:
    xs, residuals = k.tensors("x residual?", rank=2)
    weight, bias, outs, totals = k.tensors("weight? bias? out total?")
    rows, (eps, offset) = Rows(k), k.reals("eps offset")
    width, size = rows.width, rows.width.real()
    with k.tasks() as task, rows.each(task, *filter(None, (outs, totals))) as row:
        given, residual = xs.row(row), residuals.row(row)
        x, out = totals + row * width if residual else given, outs + row * width

        def first_look(i: Int, count: Int | None) -> Real:
            value = given.vector(i, count)
            if residual:
                value = rounded(value + residual.vector(i, count), xs.dtype)
                x.store(i, value, count)
            return value if is_centred else value * value

        def normalize(x: Memory, mean: Real | None, variance: Real) -> None:
            scale = 1.0 / variance.sqrt()
            for i, count in k.along(width):
                y = (x.vector(i, count) if mean is None else x.vector(i, count) - mean) * scale
                if weight:
                    gain = weight.vector(i, count)
                    y *= gain if is_centred else gain + offset
                out.store(i, y + bias.vector(i, count) if bias else y, count)

        first = _sum(k, width, first_look) / size
        if not is_centred:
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
    planner: Planner, x: Tensor, centred: bool, eps: float, offset: float, **given: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """The norm, and the sum if there is a residual. `given` are the operator's other tensors."""
    tensors = {name: dense(planner, given.get(name)) for name in ("weight", "bias")}
    tensors |= {"x": as_rows(planner, x), "live": as_column(planner, given["live"], x.shape)}
    residual = as_rows(planner, given.get("residual"), x.shape)
    out = planner.empty(x.shape, x.dtype)
    total = None if residual is None else planner.empty(x.shape, x.dtype)
    run = planner.kernel(write, centred, **tensors, residual=residual, out=out, total=total)
    run(eps=eps, offset=offset, **blocking(x.shape))
    return out if total is None else (out, total)
