"""Time nine jobs on a CPU: rewritten, eager, with Inductor, ONNX Runtime and OpenVINO.

    python benchmarks/models.py [JOB ...] [--peers ...] [--parts peers memory] [--out FILE.json]
    python benchmarks/models.py --show benchmarks/results/models.json

It needs transformers, onnxruntime, onnxscript, openvino and, for Inductor, a C++ compiler, and it
downloads about 2 GB of weights. `--out` also writes the chart, beside the JSON file. The exit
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
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timing
from model_parts import model_chart, model_report, model_runs
from model_parts.model_suite import JOBS

PARTS = ("peers", "memory")
NEEDS = {"onnxruntime": ["onnxruntime", "onnxscript"], "openvino": ["openvino", "onnxscript"]}


def alone(measure: Callable[..., Any], *args: Any) -> Any:
    """Measure in a fresh process: compile times must be cold, and a peak never comes down."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def measure(name: str, parts: list[str], peers: list[str], rounds: int) -> dict[str, Any]:
    result: dict[str, Any] = {"title": JOBS[name].title}
    if "peers" in parts:
        result["peers"] = alone(model_runs.against_peers, name, peers, rounds)
    if "memory" in parts:
        result["peak_mb"] = {
            step: alone(model_runs.peak_mb, name, step == "optimize")
            for step in ("export", "optimize")
        }
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--peers", nargs="+", choices=model_report.PEERS, default=list(model_report.PEERS)
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--out", type=Path, help="write the results as JSON, and an SVG chart")
    parser.add_argument("--show", type=Path, help="report on saved results instead of measuring")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no job {min(unknown)}; choose from {', '.join(JOBS)}")
    if args.rounds < 2:
        parser.error("a spread needs two rounds or more")
    needs = {"transformers"}.union(*(NEEDS.get(peer, []) for peer in args.peers))
    if not args.show and (missing := [name for name in sorted(needs) if not find_spec(name)]):
        parser.error(f"first run: pip install {' '.join(missing)}")

    if args.show:
        results = json.loads(args.show.read_text())
    else:
        os.environ.setdefault("PYTHONWARNINGS", "ignore")  # the exporters are talkative
        results = {"machine": timing.machine("transformers", *NEEDS), "jobs": {}}
        for name in args.jobs or JOBS:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            results["jobs"][name] = measure(name, args.parts, args.peers, args.rounds)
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
