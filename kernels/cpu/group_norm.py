"""GroupNorm and its activation, on rows of pixels or on rows of channels.

A task takes some groups of one image. It sums each of their channels, joins those sums by group,
and then writes the result, so that little has left the cache in between.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from torch import Tensor

from rewrite.kernels.cpu.elementwise import dense
from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import Activation
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int, Real
from rewrite.kernels.options import SHRINK, TINY
from rewrite.kernels.unsupported import Unwritten

MAX_CHANNELS = 2048
"""In one task, and so in one group."""
_ROOM = MAX_CHANNELS + 16  # for a vector past the end
_RUN = 256  # terms that are summed apart, so that a long sum loses little


def write(k: Builder, activate: Activation, channels_last: bool) -> None:
    xs, weight, bias, outs = k.tensors("x weight? bias? out")
    channels, pixels, members, step = k.integers("channels pixels members step")
    eps, size = k.reals("eps size")
    sums, part, means, scales, shifts, factors = (k.scratch(_ROOM) for _ in range(6))
    with k.tasks() as task:
        image, first = divmod(task, channels.ceil_div(step))
        first *= step
        count = (channels - first).min(step)
        start = image * channels * pixels + (first if channels_last else first * pixels)
        given, out = xs + start, outs + start

        def fill(table: Memory, value: float) -> None:
            for c, _ in k.along(count):
                table.store(c, k.vector(value))

        def sum_across(term: Callable[[Real], Real]) -> None:
            fill(sums, 0.0)
            with k.loop(0, pixels, _RUN) as top:
                fill(part, 0.0)
                with k.loop(top, (top + _RUN).min(pixels)) as p:
                    for c, rest in k.along(count):
                        centred = (x + p * channels).vector(c, rest) - means.vector(c)
                        part.store(c, part.vector(c) + term(centred))
                for c, _ in k.along(count):
                    sums.store(c, sums.vector(c) + part.vector(c))

        def sum_along(term: Callable[[Real], Real]) -> None:
            with k.loop(0, count) as c:
                total, mean = k.cell(k.vector(0.0)), means.scalar(c)
                with k.loop(0, pixels, _RUN * k.lanes) as left:
                    run, row = k.cell(k.vector(0.0)), x + (c * pixels + left)
                    for p, rest in k.along((pixels - left).min(_RUN * k.lanes)):
                        value = term(row.vector(p, rest) - mean)
                        if rest is not None:
                            value = rest.lanes_below(k.lanes).choose(value, 0.0)
                        run.set(run.get() + value)
                    total.set(total.get() + run.get())
                sums.store(c, total.get().across(Real.__add__))

        def averages(term: Callable[[Real], Real]) -> Iterator[tuple[Int, Real]]:
            """A loop over the channels, each with its group's mean of `term(x - mean)`."""
            (sum_across if channels_last else sum_along)(term)
            with k.loop(0, count, members) as group:
                total = k.cell(size.like(0.0))
                with k.loop(group, group + members) as c:
                    total.set(total.get() + sums.scalar(c))
                with k.loop(group, group + members) as c:
                    yield c, total.get() / size

        def keep_scale(c: Int, variance: Real) -> None:
            scale = 1.0 / (variance + (factors.scalar(c) < 1.0).choose(eps.like(TINY), eps)).sqrt()
            fits = variance < math.inf
            factors.store(c, fits.choose(size.like(1.0), SHRINK))
            is_due.set(is_due.get() | (~fits & turn.equals(0)))
            scale = scale * weight.scalar(first + c) if weight else scale
            shift, mean = bias.scalar(first + c) if bias else size.like(0.0), means.scalar(c)
            # PyTorch scales before it takes the mean off, which shows if the scale is infinite.
            is_finite = abs(scale) < math.inf
            scales.store(c, scale)
            shifts.store(c, is_finite.choose(shift, shift - mean * scale))
            means.store(c, is_finite.choose(mean, 0.0))

        def store(result: Callable[..., Real], *tables: Memory) -> None:
            """`result` takes some of `x`, and what each table has for their channels."""
            pitch, length = (channels, count) if channels_last else (pixels, pixels)
            with k.loop(0, pixels if channels_last else count) as row:
                for i, rest in k.along(length):
                    value = (x + row * pitch).vector(i, rest)
                    terms = (t.vector(i) if channels_last else t.scalar(row) for t in tables)
                    (out + row * pitch).store(i, result(value, *terms), rest)

        # If a variance overflows, the task goes round once more, from a copy in `out` in which
        # that group has shrunk.
        fill(factors, 1.0)
        is_due = k.cell(k.test(True))
        with k.loop(0, 2) as turn, k.when(is_due.get()):
            x = given.unless(turn > 0, out)
            is_due.set(k.test(False))
            fill(means, 0.0)
            # Twice: in a group of equal elements, a small `eps` would magnify the mean's last bit.
            with k.loop(0, 2):
                for c, mean in averages(lambda d: d):
                    means.store(c, means.scalar(c) + mean)
            for c, variance in averages(lambda d: d * d):
                keep_scale(c, variance)
            with k.when(is_due.get()):
                store(Real.__mul__, factors)
            with k.when(~is_due.get()):
                store(lambda y, mean, *rest: activate((y - mean).fma(*rest)), means, scales, shifts)


def launch(
    planner: Planner,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    groups: int,
    eps: float,
    activation: Activation,
    channels_last: bool,
) -> Tensor:
    batch, channels, *sizes = x.shape
    members, pixels = channels // groups, math.prod(sizes)
    if members > MAX_CHANNELS:
        raise Unwritten(f"a group may have up to {MAX_CHANNELS} channels")
    order = (0, *range(2, x.dim()), 1) if channels_last else tuple(range(x.dim()))
    team = threads.team(8 * x.numel())
    # Rows of channels are read best when they are long, so they are cut only to occupy the threads.
    together = -(-groups // -(-team // batch)) if channels_last else 1
    step = members * min(together, MAX_CHANNELS // members)
    x, out = dense(planner, x, order), planner.empty(x.shape, x.dtype, order)
    terms = dict(weight=dense(planner, weight), bias=dense(planner, bias))
    run = planner.kernel(write, activation, channels_last, x=x, out=out, **terms)
    numbers = dict(channels=channels, pixels=pixels, members=members, size=members * pixels)
    run(**numbers, step=step, eps=eps, tasks=batch * -(-channels // step), threads=team)
    return out
