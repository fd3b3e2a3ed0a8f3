"""The measurements that `models.py` takes of one job. Each expects a process of its own."""

from __future__ import annotations

import logging
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
from cpu_parts import limits
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import rewrite
from model_parts.model_suite import JOBS, Batch, Job
from rewrite.kernels.cpu.jit import targets

Model = Callable[..., Any]

TOLERANCE = 1e-3  # of the largest magnitude in eager's output


def _rewritten(job: Job, model: nn.Module, onnx: Path) -> Model:
    first = job.batches()[0]
    return rewrite.optimize(model, first, dynamic_shapes=job.dynamic_shapes, freeze=True).module


def _inductor(job: Job, model: nn.Module, onnx: Path) -> Model:
    from torch._inductor import config

    config.freezing = True
    return torch.compile(model, dynamic=len(job.shapes) > 1)


def _exported(job: Job, model: nn.Module, onnx: Path) -> Path:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    first = job.batches()[0]
    torch.onnx.export(model, first, onnx, dynamic_shapes=job.dynamic_shapes, verbose=False)
    return onnx


def onnx_runtime(job: Job, model: nn.Module, onnx: Path, in_int8: bool = False) -> Model:
    import onnxruntime

    _exported(job, model, onnx)
    if in_int8:
        from onnx import load
        from onnxruntime.quantization import quantize_dynamic

        plain, onnx = load(onnx), onnx.with_name("int8.onnx")
        del plain.graph.value_info[:]  # the quantiser transposes weights, and keeps the old shapes
        quantize_dynamic(plain, onnx, op_types_to_quantize=["MatMul"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(onnx, options)
    names = [given.name for given in session.get_inputs()]
    return lambda *batch: session.run(None, dict(zip(names, _arrays(batch), strict=True)))[0]


def open_vino(job: Job, model: nn.Module, onnx: Path, in_fp32: bool = True) -> Model:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # sends no usage data
    import openvino

    # Left to itself it computes in bf16 where the processor can.
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"} if in_fp32 else {}
    settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(_exported(job, model, onnx), "CPU", settings)
    return lambda *batch: compiled(_arrays(batch))[0]


def _arrays(batch: Batch) -> list[Any]:
    return [tensor.numpy() for tensor in batch]


CONTENDERS: dict[str, Callable[[Job, nn.Module, Path], Model]] = {
    "rewrite": _rewritten,
    "eager": lambda job, model, onnx: model,
    "inductor": _inductor,
    "onnxruntime": onnx_runtime,
    "openvino": open_vino,
}


def over(model: Model, batches: list[Batch]) -> Callable[[], list[Any]]:
    return lambda: [model(*batch) for batch in batches]


def checked_error(name: str, outputs: list[Any], wanted: list[Tensor]) -> float:
    """The largest difference from eager, over eager's largest magnitude."""
    errors = []
    for got, want in zip(map(torch.as_tensor, outputs), wanted, strict=True):
        if got.shape != want.shape:
            raise RuntimeError(f"{name} returns shape {got.shape}; eager returns {want.shape}")
        errors.append(float((got - want).abs_().max() / want.abs().max()))
        if not errors[-1] <= TOLERANCE:
            raise RuntimeError(f"{name} differs from eager by {errors[-1]:.1e} of its range")
    return max(errors)


def flops(job: Job) -> int:
    """PyTorch's counter does not know its fused attention on a CPU, so this counts the chain."""
    with FlopCounterMode(display=False) as counter:
        over(job.load("eager"), job.batches())()
    return counter.get_total_flops()


@torch.no_grad()
def against_peers(name: str, peers: list[str], rounds: int) -> dict[str, Any]:
    job = JOBS[name]
    count, model, batches = flops(job), job.load(), job.batches()
    wanted, runs, ready, errors = over(model, batches)(), {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["REWRITE_CACHE_DIR"] = folder
        for contender in dict.fromkeys(["rewrite", "eager", *peers]):
            start = time.perf_counter()
            runs[contender] = over(
                CONTENDERS[contender](job, model, Path(folder, "m.onnx")), batches
            )
            errors[contender] = checked_error(contender, runs[contender](), wanted)
            ready[contender] = round(time.perf_counter() - start, 1)
        with rewrite.record_kernels() as calls:
            runs["rewrite"]()
        runs["limit"], peak = limits.multiply_adds(targets.host())
        samples = timing.interleaved(runs, rounds)
    samples["limit"] = [seconds * count / peak for seconds in samples["limit"]]
    return {
        "gflop": round(count / 1e9, 2),
        "kernels": Counter(f"{call.operator}: {call.backend}" for call in calls),
        "ready_s": ready,
        "errors": errors,
        "times": {key: timing.summary(values) for key, values in samples.items()},
    }


def peak_mb(name: str, optimize: bool) -> int:
    """The process's peak after loading a model, exporting or optimizing it, and one call.

    Without the call, only `optimize` would have read the weights, which are mapped from disk.
    """
    job = JOBS[name]
    model, first = job.load(), job.batches()[0]
    if optimize:
        module = rewrite.optimize(model, first, dynamic_shapes=job.dynamic_shapes).module
    else:
        module = torch.export.export(model, first, dynamic_shapes=job.dynamic_shapes).module()
    with torch.no_grad():
        module(*first)
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)
