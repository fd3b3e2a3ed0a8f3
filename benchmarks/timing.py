"""Interleaved timing on a CPU, and the description of the machine that goes with it."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch

Run = Callable[[], Any]

SAMPLE_SECONDS = 0.3
# Idle threads spin for a while, and would take a core from the next contender.
SETTLE_SECONDS = 0.1


def seconds(run: Run, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def interleaved(
    runs: dict[str, Run], rounds: int, span: float = SAMPLE_SECONDS, settle: float = SETTLE_SECONDS
) -> dict[str, list[float]]:
    """Seconds a call, once a round for each contender. Each round starts one further on."""
    calls = {name: math.ceil(span / min(seconds(r), seconds(r))) for name, r in runs.items()}
    names = list(runs)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            time.sleep(settle)
            samples[name].append(seconds(runs[name], calls[name]))
        names.append(names.pop(0))
    return samples


def summary(samples: list[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return {
        "median_ms": round(median * 1e3, 2),
        "spread": round((high - low) / median, 4),
        "samples_ms": [round(sample * 1e3, 3) for sample in samples],
    }


def ratio(over: Iterable[float], under: Iterable[float]) -> float:
    """The median of the ratios within rounds, which a drift of the machine's speed leaves alone."""
    return statistics.median(a / b for a, b in zip(over, under, strict=True))


def machine(*packages: str) -> dict[str, Any]:
    name = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "CPU").strip()
    if find_spec("llvmlite"):
        from rewrite.kernels.cpu.jit import targets

        name += f" ({targets.host().processor}, {targets.host()})"
    return {
        "cpu": name,
        "threads": torch.get_num_threads(),
        "versions": {n: version(n) for n in ("torch", "llvmlite", *packages) if find_spec(n)},
    }


def describe(found: dict[str, Any]) -> str:
    return f"{found['cpu']}, {found['threads']} threads, torch {found['versions']['torch']}"
