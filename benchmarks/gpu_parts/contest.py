"""Check and time the rows of `rows.py`, and run the GPU tests."""

from __future__ import annotations

import importlib.util
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from triton.testing import do_bench

from benchmarks import timing
from benchmarks.gpu_parts.rows import Contest, Run, contests
from rewrite.replacements.selection.records import record_kernels
from rewrite.values import tensors_in

ROUNDS, MIN_SPEEDUP, TESTS = 5, 0.95, "tests"
SOUND_REASONS = ("faster", "no kernel on cuda", "no triton kernel")
LARGEST_DIFFERENCES = {torch.float16: 0.02, torch.bfloat16: 0.05, torch.float32: 1e-4}
"""As a share of the largest result, between two computations in that dtype."""


def milliseconds(run: Run, contest: Contest, rehearses: bool) -> float:
    if rehearses:
        return timing.seconds(run) * 1e3
    if not contest.is_model:  # the device's time, with its cache cleared before each call
        return float(do_bench(run, warmup=5, rep=30, return_mode="median"))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(20):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / 20 * 1e3


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def measure(contest: Contest, rehearses: bool) -> dict[str, Any]:
    runs, results, unavailable = {"ours": contest.ours}, [], {}
    for name, rival in contest.rivals.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                results.append(tensors_in(rival())[0].float())
            runs[name] = rival
        except Exception as error:  # no back end of SDPA takes every call
            unavailable[name] = describe(error)
    if not results:
        raise RuntimeError(f"no rival ran: {unavailable}")
    contest.ours()  # the first call tunes
    with record_kernels() as calls:
        got = tensors_in(contest.ours())[0]
    # A faulty kernel gives way to the library path, which must not be timed as ours.
    for call in calls:
        if call.backend == "library" and call.detail not in SOUND_REASONS:
            raise RuntimeError(f"{call.operator} has no kernel: {call.detail}")
    difference = float((got - results[0]).abs().nan_to_num(1e9).max() / results[0].abs().max())
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 if rehearses else ROUNDS):
        for name, run in runs.items():
            samples[name].append(milliseconds(run, contest, rehearses))
    ours = statistics.median(samples["ours"])
    return {
        "milliseconds": {name: statistics.median(times) for name, times in samples.items()},
        "speedups": {name: timing.ratio(samples[name], samples["ours"]) for name in list(runs)[1:]},
        "targets": dict.fromkeys(contest.rivals, MIN_SPEEDUP) | contest.targets,
        "tflops": contest.flops / ours / 1e9,
        "difference": difference,
        "wrong": not difference <= LARGEST_DIFFERENCES[got.dtype],
        "kernels": sorted({f"{call.operator}: {call.backend} ({call.detail})" for call in calls}),
        "unavailable": unavailable,
    }


def run_tests(rehearses: bool) -> dict[str, Any]:
    # The other tests' set-up needs Hypothesis, which these do without.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--confcutdir=tests/gpu"]
    if not rehearses and importlib.util.find_spec("xdist"):  # the time goes into compiling
        command += ["-n", str(min(8, os.cpu_count() or 1))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([*command, "tests/gpu"], cwd=Path(__file__).parents[2], env=environment)
    return {"error": "a test failed"} if done.returncode else {"passed": True}


def table_line(name: str, row: dict[str, Any]) -> str:
    if "milliseconds" not in row:
        return f"{name:58}{row.get('error', 'passed')}"
    cells = ["WRONG"] * row["wrong"]
    for rival, speedup in row["speedups"].items():
        target = row["targets"][rival]
        cells.append(f"{speedup:.2f}x {rival}" + f" (misses {target})" * (speedup < target))
    tflops = f"{row['tflops']:.0f}" if row["tflops"] else ""
    numbers = f"{row['milliseconds']['ours']:9.3f}{tflops:>8}{row['difference']:9.0e}"
    return f"{name:58}{numbers}  {', '.join(cells)}"


def run(
    report: dict[str, Any], save: Callable[[], None], rehearses: bool, words: list[str], end: float
) -> list[str]:
    """Fills in `report` with the rows whose names hold a word, and returns those that failed."""
    builders = contests(rehearses)
    names = [name for name in (*builders, TESTS) if any(word in name for word in words)]
    rows: dict[str, Any] = {name: {"error": "skipped: out of time"} for name in names}
    device = "CPU, interpreted" if rehearses else torch.cuda.get_device_name()
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    report |= {"device": device, **versions, "dry_run": rehearses, "rows": rows}
    print(f"{device}, torch {torch.__version__}, triton {triton.__version__}")
    print(f"{'':58}{'ours, ms':>9}{'TFLOP/s':>8}{'differs':>9}  speed-up", flush=True)
    for name in names:
        save()
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                if time.monotonic() < end:
                    is_row = name in builders
                    rows[name] = (
                        measure(builders[name](), rehearses) if is_row else run_tests(rehearses)
                    )
        except Exception as error:  # time on a GPU is dear: go on to the other rows
            rows[name] = {"error": describe(error)}
        print(table_line(name, rows[name]), flush=True)
    save()
    failed = [name for name, row in rows.items() if "error" in row or row.get("wrong")]
    return failed if names else ["no row matches"]
