"""A convolution with a window of its own for each channel. Channels lie along the lanes."""

from __future__ import annotations

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import activation
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.cpu.product import Specialization, epilogue
from rewrite.kernels.cpu.window import Axis

_PIXELS = 7  # that share each load of a weight; the sides of many images are multiples of it


def write(k: Builder, spec: Specialization) -> None:
    """The weight is `[taps, channels]`."""
    image, weight = k.tensor(spec.dtype), k.tensor(spec.dtype)
    bias, scale, residual, out = epilogue(k, spec)
    ys, xs, (channels,) = Axis(k, "y"), Axis(k, "x"), k.integers("channels")
    nothing, results = k.scratch(k.lanes), k.scratch(_PIXELS * k.lanes)
    nothing.store(0, k.vector(0.0))
    with k.tasks() as line, k.loop(0, xs.out, _PIXELS) as left:
        n, y = divmod(line, ys.out)
        is_inner = (xs.source(left, 0) >= 0) & (
            xs.source(left + _PIXELS - 1, xs.taps - 1) < xs.size
        )

        def convolve(c: Int, count: Int | None, checked: bool) -> None:
            start = bias.vector(c, count) if spec.bias else k.vector(0.0)
            sums = [k.cell(start) for _ in range(_PIXELS)]
            with k.loop(0, ys.taps) as tap_y:
                at_y = ys.source(y, tap_y)
                source = image + ((n * ys.size + at_y) * xs.size * channels + c)
                with k.when(at_y.is_index_of(ys.size)), k.loop(0, xs.taps) as tap_x:
                    factor = weight.vector((tap_y * xs.taps + tap_x) * channels + c, count)
                    for pixel, total in enumerate(sums):
                        at_x = xs.source(left, tap_x) + xs.stride * pixel
                        place = source + at_x * channels
                        if checked:
                            place = place.unless(~at_x.is_index_of(xs.size), nothing)
                        total.set(place.vector(0, count).fma(factor, total.get()))
            for pixel, total in enumerate(sums):
                results.store(pixel * k.lanes, total.get())
            with k.loop(0, (xs.out - left).min(_PIXELS)) as i:
                at, result = (line * xs.out + left + i) * channels + c, results.vector(i * k.lanes)
                if spec.normalized:
                    result = result.fma(scale.vector(c, count), bias.vector(c, count))
                if spec.residual:
                    result += residual.vector(at, count)
                out.store(at, activation(spec.activation, spec.slope)(result), count)

        whole = channels - channels % k.lanes
        for checked in (False, True):
            with k.when(~is_inner if checked else is_inner), k.loop(0, whole, k.lanes) as c:
                convolve(c, None, checked)
        with k.when(whole < channels):
            convolve(whole, channels - whole, True)
