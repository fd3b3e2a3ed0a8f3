"""Time encoders in bf16 and with int8 layers, beside eager mode, ONNX Runtime and OpenVINO.

    python benchmarks/precision.py [--rounds N] [--out FILE.json]

It needs what `models.py` does, and torchao. PyTorch's contenders get the model in bf16, or with
torchao's dynamic int8 layers. OpenVINO takes its own default, which is bf16 where the processor has
it. ONNX Runtime has no bf16 and runs fp32 there; for int8 it takes its own dynamic quantiser.
"""

from __future__ import annotations

import argparse
import copy
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import timing
import torch
from model_parts import model_runs
from model_parts.model_suite import JOBS
from torch import nn
from torchao import quantization

import rewrite

ROWS = [(job, precision) for precision in ("bf16", "int8") for job in ("bert", "embed")]


def lowered(model: nn.Module, precision: str) -> nn.Module:
    model = copy.deepcopy(model)
    if precision == "bf16":
        return model.bfloat16()
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    return model


def race(name: str, precision: str, rounds: int) -> dict[str, Any]:
    job = JOBS[name]
    model, batches = job.load(), job.batches()
    with tempfile.TemporaryDirectory() as folder:
        given = job, model, Path(folder, "m.onnx")
        models = {
            "rewrite": rewrite.accelerate(lowered(model, precision), freeze=True),
            "eager": lowered(model, precision),
            "onnxruntime": model_runs.onnx_runtime(*given, in_int8=precision == "int8"),
            "openvino": model_runs.open_vino(*given, in_fp32=False),
        }
    runs = {key: model_runs.over(contender, batches) for key, contender in models.items()}
    wanted, errors = model_runs.over(model, batches)(), {}
    for key, run in runs.items():
        pairs = zip(map(torch.as_tensor, run()), wanted, strict=True)
        errors[key] = round(max(float((a.float() - b).norm() / b.norm()) for a, b in pairs), 4)
    if errors["rewrite"] > 1.5 * errors["eager"]:
        raise SystemExit(f"{name} in {precision} is further from fp32 than eager is: {errors}")
    samples = timing.interleaved(runs, rounds)
    speed = min(timing.ratio(samples[peer], samples["rewrite"]) for peer in list(runs)[1:])
    times = {key: timing.summary(values) for key, values in samples.items()}
    return {"times": times, "errors": errors, "speed": round(speed, 2)}


@torch.no_grad()
def main() -> None:
    rewrite.tracing("all")  # so that no trace waits for a timed round
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, help="write the results as JSON")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # the exporters are talkative
    found = {"machine": timing.machine("transformers", "torchao", "onnxruntime", "openvino")}
    for name, precision in ROWS:
        torch.compiler.reset()
        found[title := f"{name}, {precision}"] = row = race(name, precision, args.rounds)
        cells = (
            f"{row['times'][key]['median_ms']:.1f} ({row['errors'][key]:.3f})"
            for key in ("eager", "onnxruntime", "openvino", "rewrite")
        )
        print(f"| {title} | {' | '.join(cells)} | {row['speed']:.2f}x |", flush=True)
    if args.out:
        args.out.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
