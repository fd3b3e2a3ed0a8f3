"""How many attention sites of each small model are fused, here and by Inductor.

    python benchmarks/coverage.py [MODEL ...]

Prints a Markdown table. It needs transformers, and neither a download nor a C++ compiler.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx

import rewrite

sys.path.insert(0, str(Path(__file__).parent.parent))  # the models are those of the tests

from tests.acceptance import zoo


def fused_by_inductor(case: zoo.Case) -> int:
    """Run Inductor's graph passes, and stop short of generating code."""

    def uncompiled(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        def run(inputs: list[Any]) -> Any:
            return module(*inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        return compile_fx(module, inputs, inner_compile=uncompiled)

    torch._dynamo.reset()
    counters.clear()
    with config.patch(force_disable_caches=True):
        torch.compile(case.module, backend=backend)(*case.inputs)
    return counters["inductor"]["fuse_attention"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(zoo.SPECS))
    names = parser.parse_args().models
    if unknown := [name for name in names if name not in zoo.SPECS]:
        parser.error(f"no model {unknown[0]}; there are: {', '.join(zoo.SPECS)}")
    warnings.simplefilter("ignore")
    print("| Model | Attention sites | Export IR | Core ATen | Inductor | Other rules that fire |")
    print("| --- | --- | --- | --- | --- | --- |")
    totals = [0, 0, 0, 0]
    for name in names:
        case = zoo.build(name)
        program = torch.export.export(case.module, case.inputs)
        counts, core = (
            rewrite.optimize(form, freeze=True).report.counts
            for form in (program, program.run_decompositions())
        )
        row = [
            case.attention_sites,
            counts["attention"],
            core["attention"],
            fused_by_inductor(case),
        ]
        totals = [total + count for total, count in zip(totals, row, strict=True)]
        others = ", ".join(sorted(set(counts) - {"attention"}))
        print(f"| {name} | {' | '.join(map(str, row))} | {others} |", flush=True)
    print(f"| **all** | {' | '.join(f'**{total}**' for total in totals)} | |")


if __name__ == "__main__":
    main()
