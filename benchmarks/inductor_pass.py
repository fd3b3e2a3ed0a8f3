"""Time Inductor on a CPU with and without the rewrite pass, on the benchmark's jobs.

    python benchmarks/inductor_pass.py [JOB ...] [--settings ...] [--out FILE.json]
    python benchmarks/inductor_pass.py --show benchmarks/results/inductor_pass.json

It needs transformers and a C++ compiler. Everything is compiled first, which takes minutes and
over 7 GB, and then timed in turns. It fails if an output differs from eager's.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timing
import torch
from model_parts.model_runs import checked_error, over
from model_parts.model_suite import JOBS, Batch
from timing import Run, interleaved, summary
from torch import nn
from torch._inductor import config

import rewrite


@dataclass(frozen=True)
class Setting:
    freezing: bool
    attention: str


SETTINGS = {
    "default": Setting(False, "eager"),
    "freezing": Setting(True, "eager"),
    "freezing+sdpa": Setting(True, "sdpa"),
}


def compiled_pair(
    model: nn.Module, batches: list[Batch], freezing: bool, graph_pass: Any
) -> dict[str, Run]:
    runs, wanted = {}, over(model, batches)()
    for name, chosen in (("without", None), ("with", graph_pass)):
        # Dynamo tells compilations apart by their options, and not by Inductor's configuration.
        options = {"freezing": freezing, "joint_custom_pre_pass": chosen}
        runs[name] = over(
            torch.compile(model, fullgraph=True, dynamic=False, options=options), batches
        )
        with config.patch(freezing=freezing):
            checked_error(name, runs[name](), wanted)
    return runs


@torch.no_grad()
def measure(models: list[str], settings: list[str], rounds: int, pause: bool) -> dict[str, Any]:
    graph_pass = rewrite.install_inductor_pass()
    graph_pass.remove()
    # Loading a model changes globals of transformers that compiled code guards on.
    loaded = {
        (name, label): JOBS[name].load(SETTINGS[label].attention)
        for name in models
        for label in settings
        if JOBS[name].has_attention or SETTINGS[label].attention == "eager"
    }
    # Every model is called through one wrapper, whose code Dynamo counts compilations by.
    torch._dynamo.config.recompile_limit = 2 * sum(len(JOBS[name].shapes) for name, _ in loaded)
    pairs = {}
    for (name, label), model in loaded.items():
        print(f"compiling {name}, {label}", file=sys.stderr, flush=True)
        batches = JOBS[name].batches()
        pairs[name, label] = compiled_pair(model, batches, SETTINGS[label].freezing, graph_pass)
    if pause:
        input("compiled; press Enter to start timing\n")
    results: dict[str, Any] = {name: {} for name in models}
    with torch.compiler.set_stance("fail_on_recompile"):
        for (name, label), runners in pairs.items():
            samples = interleaved(runners, rounds)
            results[name][label] = {key: summary(values) for key, values in samples.items()}
    return results


def render(results: dict[str, Any]) -> str:
    lines = [
        timing.describe(results["machine"]),
        "",
        "| Job | Inductor | Without, ms | With, ms | Speed-up | Spread | By round |",
        "| --- | --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    for name, settings in results["models"].items():
        for label, times in settings.items():
            before, after = times["without"]["median_ms"], times["with"]["median_ms"]
            spread = max(side["spread"] for side in times.values())
            cells = f"{before:.0f} | {after:.0f} | {before / after:.2f} | {spread:.0%}"
            rounds = zip(times["without"]["samples_ms"], times["with"]["samples_ms"], strict=True)
            low, middle, high = statistics.quantiles([a / b for a, b in rounds], method="inclusive")
            lines.append(f"| {name} | {label} | {cells} | {middle:.2f} ({low:.2f}-{high:.2f}) |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["freezing"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--pause", action="store_true", help="wait for Enter before timing")
    parser.add_argument("--out", type=Path, help="write the results as JSON")
    parser.add_argument("--show", type=Path, help="report on saved results instead of measuring")
    args = parser.parse_args()
    if unknown := set(args.models) - set(JOBS):
        parser.error(f"no job {min(unknown)}; choose from {', '.join(JOBS)}")
    if args.rounds < 2:
        parser.error("a spread needs two rounds or more")

    if args.show:
        results = json.loads(args.show.read_text())
    else:
        models = measure(args.models or list(JOBS), args.settings, args.rounds, args.pause)
        results = {"machine": timing.machine("transformers"), "models": models}
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps(results, indent=1) + "\n")
    print(render(results))


if __name__ == "__main__":
    main()
