"""How long one call takes on its device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from rewrite.compat.kernels import keep_gpu_busy

Clock = Callable[[Callable[[], object], torch.device], float]

_REPEATS = 5
_MIN_CYCLES, _MAX_CYCLES = 1 << 21, 1 << 27  # about 1 ms, and 70 ms


def seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        return _on_host(call)
    with torch.cuda.device(device):
        return _on_gpu(call, device)


def _on_host(call: Callable[[], object]) -> float:
    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    repeats = max(1, min(100, int(0.01 / timed(1))))
    return min(timed(repeats) for _ in range(3))


def _on_gpu(call: Callable[[], object], device: torch.device) -> float:
    """The device's own time, as in a CUDA graph or in a model whose host runs ahead.

    The device is kept busy until all is queued, so that it never waits for Python. Its cache is
    overwritten before each call, since in a model the other layers would do that.
    """
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    filler = torch.empty(2 * cache_bytes, dtype=torch.uint8, device=device)
    cycles = _MIN_CYCLES
    while True:
        pairs = [(_event(), _event()) for _ in range(_REPEATS)]
        keep_gpu_busy(cycles)
        for start, end in pairs:
            filler.zero_()
            start.record()
            call()
            end.record()
        caught_up = pairs[0][0].query()
        pairs[-1][1].synchronize()
        if not caught_up or cycles >= _MAX_CYCLES:
            return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3
        cycles *= 4


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)
