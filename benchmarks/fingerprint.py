"""What watching frozen weights costs in a decoding step.

    python benchmarks/fingerprint.py

The step is SmolLM2-135M's forward pass on one token, with `freeze`. The checks are timed where they
run, inside the step, because their cost is cache misses that a loop over them alone would not have.
"""

from __future__ import annotations

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
from transformers import AutoModelForCausalLM

import rewrite
from rewrite.weights.stamps import Stamp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP, STEPS = 5, 60
PARTS = {"samples": "_samples_of", "samples, versions and addresses": "holds"}

spent: Counter[str] = Counter()


def timed(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        start = time.perf_counter()
        result = method(*args)
        spent[part] += time.perf_counter() - start  # type: ignore[assignment]
        return result

    return call


@torch.no_grad()
def main() -> None:
    for part, name in PARTS.items():
        setattr(Stamp, name, timed(part, getattr(Stamp, name)))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    token = torch.tensor([[5]])
    module = rewrite.optimize(model, (token,), freeze=True).module
    steps = []
    for _ in range(WARM_UP + STEPS):
        spent.clear()
        seconds = timing.seconds(lambda: module(token))
        steps.append({"step_ms": seconds * 1e3} | {part: spent[part] / seconds for part in PARTS})
    found = {key: round(statistics.median(s[key] for s in steps[WARM_UP:]), 4) for key in steps[0]}
    text = json.dumps(timing.machine("transformers") | found, indent=1)
    print(text)
    (Path(__file__).parent / "results/fingerprint.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
