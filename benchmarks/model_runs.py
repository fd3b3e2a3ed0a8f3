"""The measurements that `models.py` takes of one model. Each expects a process of its own."""

from __future__ import annotations

import contextlib
import io
import logging
import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from model_suite import WORKLOADS
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import rewrite

Runner = Callable[[Tensor], Tensor]

TOLERANCE = 1e-3  # of the largest magnitude in eager's output
GEMM_SIZE = 2048
SAMPLE_SECONDS = 0.2
# Idle threads spin for a while, and would take a core from the next contender.
SETTLE_SECONDS = 0.02


def rewritten(model: nn.Module, x: Tensor) -> Runner:
    return rewrite.optimize(model, (x,), freeze=True).module


def inductor(model: nn.Module) -> Runner:
    from torch._inductor import config

    config.freezing = True
    return torch.compile(model, fullgraph=True, dynamic=False)


def onnx_runtime(model: nn.Module, x: Tensor, folder: str) -> Runner:
    import onnxruntime  # type: ignore[import-untyped]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    path = Path(folder, "model.onnx")
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, (x,), path, input_names=["x"], opset_version=23, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def checked_errors(runners: dict[str, Runner], x: Tensor) -> dict[str, float]:
    """Each contender's largest difference from eager, over eager's largest magnitude."""
    want = runners["eager"](x)
    errors = {}
    for name, run in runners.items():
        got = run(x)
        if got.shape != want.shape:
            raise RuntimeError(f"{name} returns shape {got.shape}; eager returns {want.shape}")
        errors[name] = float((got - want).abs_().max() / want.abs().max())
        if not errors[name] <= TOLERANCE:
            raise RuntimeError(f"{name} differs from eager by {errors[name]:.1e} of its range")
    return errors


def seconds(run: Runner, x: Tensor, calls: int = 1) -> float:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    for _ in range(calls):
        run(x)
    return (time.perf_counter() - start) / calls


def interleaved(runners: dict[str, Runner], x: Tensor, rounds: int) -> dict[str, list[float]]:
    """Seconds a call, once a round for each contender. Each round starts one further on."""
    calls = {name: math.ceil(SAMPLE_SECONDS / seconds(run, x)) for name, run in runners.items()}
    names = list(runners)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            samples[name].append(seconds(runners[name], x, calls[name]))
        names.append(names.pop(0))
    return samples


def summary(samples: list[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return {
        "median_ms": round(median * 1e3, 2),
        "spread": round((high - low) / median, 4),
        "samples_ms": [round(sample * 1e3, 2) for sample in samples],
    }


def flops(model: nn.Module, x: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


@torch.no_grad()
def against_peers(name: str, rounds: int) -> dict[str, Any]:
    """Every contender at batch 1, and how long `rewrite` and Inductor take to get ready."""
    workload = WORKLOADS[name]
    model, x = workload.load(), workload.example()
    # The peers start from the attention that is already fused, which is the faster for them.
    fused = workload.load("sdpa") if workload.has_attention else model
    runners: dict[str, Runner] = {"eager": model}
    if workload.has_attention:
        runners["sdpa"] = fused

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        start = time.perf_counter()
        runners["rewrite"] = rewritten(model, x)
        setup = {"optimize_s": time.perf_counter() - start}
        setup["first_call_s"] = seconds(runners["rewrite"], x)
        runners["inductor"] = inductor(fused)
        setup["inductor_s"] = seconds(runners["inductor"], x)
        runners["onnxruntime"] = onnx_runtime(fused, x, folder)

        errors = checked_errors(runners, x)
        square = torch.randn(GEMM_SIZE, GEMM_SIZE)
        samples = interleaved({**runners, "floor": lambda _: square @ square}, x, rounds)

    count = flops(model, x)
    samples["floor"] = [gemm * count / (2 * GEMM_SIZE**3) for gemm in samples["floor"]]
    return {
        "gflop": round(count / 1e9, 2),
        "setup": {key: round(value, 2) for key, value in setup.items()},
        "errors": errors,
        "times": {key: summary(values) for key, values in samples.items()},
    }


@torch.no_grad()
def against_eager(name: str, rounds: int, batch: int, tokens: int | None) -> dict[str, Any]:
    workload = WORKLOADS[name]
    model, x = workload.load(), workload.example(batch, tokens)
    runners: dict[str, Runner] = {"eager": model, "rewrite": rewritten(model, x)}
    errors = checked_errors(runners, x)
    samples = interleaved(runners, x, rounds)
    return {"errors": errors, "times": {key: summary(values) for key, values in samples.items()}}


def peak_mb(name: str, optimize: bool) -> int:
    """The process's peak after loading a model and either exporting it or optimizing it."""
    workload = WORKLOADS[name]
    model, x = workload.load(), workload.example()
    if optimize:
        _ = rewrite.optimize(model, (x,)).module
    else:
        torch.export.export(model, (x,))
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)
