"""Run the GPU tests, then time the kernels beside their rivals. Nothing is downloaded.

    python benchmarks/gpu.py [--out gpu.json] [--seconds 420] [--dry-run]

The exit status is 1 if a test fails or one of our kernels fails or is wrong. A missed target is
only reported. `--dry-run` goes through the same steps on a CPU, with tiny sizes and interpreted
kernels, so its times mean nothing.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

# As a share of the largest result, between two float16 computations.
LARGEST_DIFFERENCE = 0.02


def run_tests(dry_run: bool, seconds: float) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu"]
    if not dry_run and importlib.util.find_spec("xdist"):  # the time goes into compiling
        command += ["-n", str(min(6, os.cpu_count() or 1))]
    try:
        failed = subprocess.run(command, cwd=ROOT, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return "out of time"
    return "failed" if failed else "passed"


def milliseconds(call: Callable[[], object], dry_run: bool) -> float:
    """The median time on the device, with the L2 cache cleared before each call."""
    if dry_run:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3
    from triton.testing import do_bench

    return float(do_bench(call, warmup=25, rep=150, return_mode="median"))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def measure(contest: Any, dry_run: bool) -> dict[str, Any]:
    from rewrite.replacements.dispatch import record_kernels

    times, unavailable, reference = {}, {}, None
    for name, rival in contest.rivals.items():
        try:
            result = rival()
            times[name] = milliseconds(rival, dry_run)
        except Exception as error:  # not every build of PyTorch has every back end
            unavailable[name] = describe(error)
            continue
        reference = result.float() if reference is None else reference
    if reference is None:
        raise RuntimeError(f"no rival ran: {unavailable}")
    with record_kernels() as calls:
        errors = [(ours().float() - reference).abs().max() for ours in contest.ours]
    difference = max(float(error.nan_to_num(1e9)) for error in errors) / float(
        reference.abs().max()
    )
    each = [milliseconds(ours, dry_run) for ours in contest.ours]
    best = min(each)
    return {
        "milliseconds": {"ours": best} | times,
        "speedups": {name: taken / best for name, taken in times.items()},
        "targets": contest.targets,
        "tflops": contest.flops / best / 1e9,
        "difference": difference,
        "configurations": dict(zip(contest.labels, each, strict=False)),
        "kernels": sorted({f"{call.operator}: {call.backend} ({call.detail})" for call in calls}),
        "unavailable": unavailable,
    }


def table_line(row: dict[str, Any]) -> str:
    start = f"{row['suite']:10}{row['name']:34}"
    if "milliseconds" not in row:
        return start + (row.get("error") or "skipped: out of time")
    cells = [f"{name} unavailable" for name in row["unavailable"]]
    for name, speedup in row["speedups"].items():
        target = row["targets"].get(name, 0)
        cells.append(f"{speedup:.2f}x {name}" + f" (misses {target})" * (speedup < target))
    tflops = f"{row['tflops']:.0f}" if row["tflops"] else ""
    numbers = f"{row['milliseconds']['ours']:9.3f}{tflops:>8}{row['difference']:9.0e}"
    return f"{start}{numbers}  {', '.join(cells)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--seconds", type=float, default=420, help="start no row after this long")
    parser.add_argument("--dry-run", action="store_true", help="rehearse on a CPU")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    # Triton reads its mode when it is imported, so all imports of torch come after this.
    os.environ["TRITON_INTERPRET"] = str(int(args.dry_run))
    os.environ["REWRITE_KERNELS"] = "triton" if args.dry_run else "auto"
    import torch

    if not args.dry_run and not torch.cuda.is_available():
        parser.error("there is no GPU; --dry-run rehearses on a CPU")
    import triton
    from gpu_suites import contests

    from rewrite.replacements.dispatch import KernelWarning

    # Otherwise the encoder would fall back to the library path, and be timed as ours.
    warnings.simplefilter("error", KernelWarning)
    warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
    rows: list[dict[str, Any]] = []
    report = {
        "device": "CPU, interpreted" if args.dry_run else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "dry_run": args.dry_run,
        "tests": run_tests(args.dry_run, args.seconds * 0.6),
        "rows": rows,
    }
    print(f"\n{report['device']}; GPU tests: {report['tests']}")
    print(f"{'':44}{'ours, ms':>9}{'TFLOP/s':>8}{'differs':>9}  speed-up")
    torch.manual_seed(0)
    for suite, name, build in contests(args.dry_run):
        row: dict[str, Any] = {"suite": suite, "name": name}
        if time.monotonic() < deadline:
            try:
                with torch.no_grad():
                    row |= measure(build(), args.dry_run)
            except Exception as error:  # time on a GPU is dear: go on to the other rows
                row["error"] = describe(error)
        rows.append(row)
        print(table_line(row), flush=True)
        args.out.write_text(json.dumps(report, indent=1) + "\n")
    wrong = any("error" in row or row.get("difference", 0) > LARGEST_DIFFERENCE for row in rows)
    return int(wrong or report["tests"] != "passed")


if __name__ == "__main__":
    sys.exit(main())
