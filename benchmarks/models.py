"""Time five pretrained models on a CPU: rewritten, eager, with sdpa, Inductor and ONNX Runtime.

    python benchmarks/models.py [MODEL ...] [--parts peers sizes memory] [--out FILE.json]
    python benchmarks/models.py --show benchmarks/results/models.json

It needs transformers, onnxruntime, onnx, onnxscript and, for Inductor, a C++ compiler, and it
downloads about 1.5 GB of weights. `--out` also writes the chart, beside the JSON file. The exit
status is 1 if a contender's output differs from eager's. A missed target is only reported.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import model_chart
import model_report
import model_runs
import torch
from model_suite import WORKLOADS

PARTS = ("peers", "sizes", "memory")
PACKAGES = ("torch", "transformers", "onnxruntime")
LARGE_BATCH = 8
FEW_TOKENS = 16


def alone(measure: Callable[..., Any], *args: Any) -> Any:
    """Measure in a fresh process: compile times must be cold, and a peak never comes down."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def measure(name: str, parts: list[str], rounds: int, batch_rounds: int) -> dict[str, Any]:
    result: dict[str, Any] = {"size": WORKLOADS[name].size}
    if "peers" in parts:
        result["peers"] = alone(model_runs.against_peers, name, rounds)
    if "sizes" in parts:
        cases: dict[str, tuple[int, int, int | None]] = {
            f"batch {LARGE_BATCH}": (batch_rounds, LARGE_BATCH, None)
        }
        if WORKLOADS[name].takes_tokens:
            cases[f"{FEW_TOKENS} tokens"] = (rounds, 1, FEW_TOKENS)
        result["sizes"] = {
            label: alone(model_runs.against_eager, name, *case) for label, case in cases.items()
        }
    if "memory" in parts:
        result["peak_mb"] = {
            step: alone(model_runs.peak_mb, name, step == "optimize")
            for step in ("export", "optimize")
        }
    return result


def machine() -> dict[str, Any]:
    describe = getattr(torch.cpu, "get_capabilities", None)
    return {
        "cpu": describe().get("cpu_name", "CPU") if describe else "CPU",
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in PACKAGES if find_spec(name)},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--batch-rounds", type=int, default=3, help=f"at batch {LARGE_BATCH}")
    parser.add_argument("--out", type=Path, help="write the results as JSON, and an SVG chart")
    parser.add_argument("--show", type=Path, help="report on saved results instead of measuring")
    args = parser.parse_args()
    if unknown := set(args.models) - set(WORKLOADS):
        parser.error(f"no model {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    if min(args.rounds, args.batch_rounds) < 2:
        parser.error("a spread needs two rounds or more")
    needs = ["transformers", *(["onnxruntime", "onnxscript"] if "peers" in args.parts else [])]
    if not args.show and (missing := [name for name in needs if not find_spec(name)]):
        parser.error(f"first run: pip install {' '.join(missing)}")

    if args.show:
        results = json.loads(args.show.read_text())
    else:
        os.environ.setdefault("PYTHONWARNINGS", "ignore")  # the exporters are talkative
        results = {"machine": machine(), "models": {}}
        for name in args.models or WORKLOADS:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            results["models"][name] = measure(name, args.parts, args.rounds, args.batch_rounds)
            save(results, args.out)
    save(results, args.out)
    print(model_report.render(results))
    return 0


def save(results: dict[str, Any], path: Path | None) -> None:
    if path is None:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
    if model_report.having(results, "peers"):
        path.with_suffix(".svg").write_text(model_chart.render(results))


if __name__ == "__main__":
    sys.exit(main())
