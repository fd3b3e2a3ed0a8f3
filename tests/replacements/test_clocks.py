"""The tuner's clocks, on simulated time."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from rewrite.replacements.selection import clocks


def test_the_host_s_clock_gives_seconds_for_one_call(monkeypatch):
    ticks = []
    monkeypatch.setattr(clocks, "time", SimpleNamespace(perf_counter=lambda: len(ticks) * 0.002))
    seconds = clocks.seconds_per_call(lambda: ticks.append(None), torch.device("cpu"))
    assert seconds == pytest.approx(0.002) and len(ticks) > 10


class Stream:
    """A device that starts each piece of work once the host has queued it, and the last is done."""

    def __init__(self):
        self.host = self.device = 0.0

    def launch(self, on_host, on_device):
        self.host += on_host
        self.device = max(self.device, self.host) + on_device

    def event(self):
        event = SimpleNamespace()

        def record():
            self.launch(0, 0)
            event.time = self.device

        event.record, event.query = record, lambda: event.time <= self.host
        event.synchronize = lambda: setattr(self, "host", max(self.host, event.time))
        event.elapsed_time = lambda end: (end.time - event.time) * 1e3
        return event


@pytest.mark.parametrize("on_host", [1e-6, 1e-4, 3e-3])
def test_a_gpu_s_clock_leaves_out_the_host_s_time(monkeypatch, on_host):
    stream, empty = Stream(), torch.empty
    monkeypatch.setattr(clocks, "_event", stream.event)
    monkeypatch.setattr(clocks, "keep_gpu_busy", lambda cycles: stream.launch(0, cycles / 2e9))
    monkeypatch.setattr(torch, "empty", lambda size, **named: empty(size))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    properties = SimpleNamespace(L2_cache_size=8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    seconds = clocks.seconds_per_call(lambda: stream.launch(on_host, 5e-6), torch.device("cuda"))
    assert seconds == pytest.approx(5e-6)
