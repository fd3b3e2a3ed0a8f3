"""Time twenty architectures after `accelerate`, with and without `freeze`, beside eager mode.

    python benchmarks/architectures.py [MODEL ...] [--rounds N] [--out FILE.json]

Prints a Markdown table. It needs transformers, timm and diffusers, and downloads nothing.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
from model_parts.architecture_suite import ARCHITECTURES
from model_parts.model_runs import checked_error
from torch import Tensor, nn

import rewrite

FREEZES = {"accelerate": False, "freeze": True}


def call(model: nn.Module, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        result = model(**inputs)
        return result if isinstance(result, Tensor) else result[0]

    return run


def race(name: str, rounds: int) -> dict[str, Any]:
    model, inputs = ARCHITECTURES[name].build()
    runs = {"eager": call(model, inputs)}
    wanted, errors = runs["eager"](), {}
    for key, freeze in FREEZES.items():
        run = runs[key] = call(rewrite.accelerate(copy.deepcopy(model), freeze=freeze), inputs)
        # The first call also traces and checks. Later ones are like those that are timed.
        errors[key] = checked_error(f"{name} ({key})", [run(), run()], [wanted, wanted])
    samples = timing.interleaved(runs, rounds)
    speeds = {key: round(timing.ratio(samples["eager"], samples[key]), 2) for key in FREEZES}
    times = {key: timing.summary(values) for key, values in samples.items()}
    return {"times": times, "errors": errors, "speeds": speeds}


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(ARCHITECTURES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="write the results as JSON")
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in ARCHITECTURES]:
        parser.error(f"no model {unknown[0]}; there are: {', '.join(ARCHITECTURES)}")
    print_row("Model", "Input", "Eager, ms", "`accelerate`", "With `freeze`")
    print_row("---", "---", "---:", "---:", "---:")
    rows = {}
    for name in args.models:
        torch.compiler.reset()
        rows[name] = row = race(name, args.rounds)
        speeds = (f"{speed:.2f}x" for speed in row["speeds"].values())
        print_row(*ARCHITECTURES[name][:2], f"{row['times']['eager']['median_ms']:.0f}", *speeds)
    means = (statistics.geometric_mean(r["speeds"][key] for r in rows.values()) for key in FREEZES)
    print_row("**Geometric mean**", "", "", *(f"**{mean:.2f}x**" for mean in means))
    if args.out:
        found = {"machine": timing.machine("transformers", "timm", "diffusers"), "models": rows}
        args.out.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
