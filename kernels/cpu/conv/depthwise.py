"""A convolution with a window of its own for each channel. Channels lie along the lanes."""

from __future__ import annotations

import itertools
from collections import defaultdict

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import Activation
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.cpu.window import Axis

_PIXELS = 7  # that share each load of a weight; the sides of many images are multiples of it
_MAX_RUN = 9


def unrolled(taps: int) -> int:
    """The run of taps along a line that is unrolled, so that each input is loaded once for all."""
    return taps if taps <= _MAX_RUN else 1


def write(k: Builder, activation: Activation, run: int, stride: int, dilation: int) -> None:
    """For this stride and dilation along a line. The weight is `[taps, channels]`."""
    readers = defaultdict(list)  # the pixels and taps for each input
    for pixel, tap in itertools.product(range(_PIXELS), range(run)):
        readers[pixel * stride + tap * dilation].append((pixel, tap))
    image, weight, out = k.tensors("x weight out")
    bias, scale, shift, residual = k.tensors("bias? scale? shift? residual?")
    ys, xs, (channels,) = Axis(k, 0), Axis(k, 1), k.integers("channels")
    nothing, results = k.scratch(k.lanes), k.scratch(_PIXELS * k.lanes)
    nothing.store(0, k.vector(0.0))
    with k.tasks() as line, k.loop(0, xs.out, _PIXELS) as left:
        n, y = divmod(line, ys.out)
        is_inner = (xs.source(left, 0) >= 0) & (
            xs.source(left + _PIXELS - 1, xs.taps - 1) < xs.size
        )

        def convolve(c: Int, count: Int | None, checked: bool) -> None:
            start = bias.vector(c, count) if bias else k.vector(0.0)
            sums = [k.cell(start) for _ in range(_PIXELS)]
            with k.loop(0, ys.taps) as tap_y:
                at_y = ys.source(y, tap_y)
                source = image + ((n * ys.size + at_y) * xs.size * channels + c)
                with k.when(at_y.is_index_of(ys.size)), k.loop(0, xs.taps, run) as first:
                    line_of_taps = weight + ((tap_y * xs.taps + first) * channels + c)
                    factors = [line_of_taps.vector(channels * i, count) for i in range(run)]
                    for offset, pairs in sorted(readers.items()):
                        at_x = xs.source(left, first) + offset
                        place = source + at_x * channels
                        if checked:
                            place = place.unless(~at_x.is_index_of(xs.size), nothing)
                        value = place.vector(0, count)
                        for pixel, tap in pairs:
                            sums[pixel].set(value.fma(factors[tap], sums[pixel].get()))
            for pixel, total in enumerate(sums):
                results.store(pixel * k.lanes, total.get())
            with k.loop(0, (xs.out - left).min(_PIXELS)) as i:
                at, result = (line * xs.out + left + i) * channels + c, results.vector(i * k.lanes)
                if scale:
                    result = result.fma(scale.vector(c, count), shift.vector(c, count))
                if residual:
                    result += residual.vector(at, count)
                out.store(at, activation(result), count)

        whole = channels - channels % k.lanes
        for checked in (False, True):
            with k.when(~is_inner if checked else is_inner), k.loop(0, whole, k.lanes) as c:
                convolve(c, None, checked)
        with k.when(whole < channels):
            convolve(whole, channels - whole, True)
