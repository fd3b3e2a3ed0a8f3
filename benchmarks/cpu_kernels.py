"""Time the native kernels against the processor's two limits, and against PyTorch.

    python benchmarks/cpu_kernels.py [--rounds N] [--out FILE.json]

It needs an idle machine, and downloads nothing. It fails if a result differs from PyTorch's.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timing
import torch
import torch.nn.functional as F
from cpu_parts import limits
from timing import Run

import rewrite
from rewrite.kernels.cpu.jit import dots, targets

ops = torch.ops.rewrite
BEYOND_THE_CACHES = 512  # megabytes


@dataclass(frozen=True)
class Case:
    name: str
    ours: Run
    eager: Run
    limit: str | None = None
    work: float = 0.0
    """In the limit's unit: FLOPs or bytes."""


def linear_with_gelu(rows: int, depth: int, features: int) -> Case:
    x, (weight, bias) = torch.randn(rows, depth), torch.nn.Linear(depth, features).parameters()
    return Case(
        f"linear + GELU, {rows} x {depth} x {features}",
        lambda: ops.linear(x, weight, bias, "gelu", frozen=True),
        lambda: F.gelu(F.linear(x, weight, bias)),
        "multiply-adds",
        2 * rows * depth * features,
    )


def in_bf16(size: int) -> Case:
    x, weight = (torch.randn(size, size).mul_(size**-0.25).bfloat16() for _ in range(2))
    ours, name = partial(ops.linear, x, weight, frozen=True), f"linear, {size} x {size} x {size}"
    return Case(f"{name}, bfloat16", ours, partial(F.linear, x, weight), "bf16", 2 * size**3)


def in_int8(size: int) -> Case:
    """From floats to floats, with a scale for each row of either side."""
    x, scales = torch.randn(size, size), torch.full((size, 1), size**-0.5 / 64)
    codes = torch.randint(-128, 128, (size, size), dtype=torch.int8)

    def eager() -> torch.Tensor:
        steps = x.abs().amax(1, keepdim=True) / 127
        return torch._int_mm((x / steps).round().to(torch.int8), codes.T) * steps * scales.T

    options = dict(frozen=True, quantize="symmetric", low=-127, divide=True)
    ours = partial(ops.quantized_linear, x, codes, scales, **options)
    return Case(f"quantized_linear, {size} x {size} x {size}", ours, eager, "int8", 2 * size**3)


def attention(heads: int, queries: int, keys: int, width: int) -> Case:
    q, k, v = (torch.randn(1, heads, length, width) for length in (queries, keys, keys))
    limit = ("multiply-adds", 4 * q.numel() * keys) if queries > 1 else ("memory", 2 * k.nbytes)
    return Case(
        f"attention, {heads} heads x {queries} x {keys} x {width}",
        lambda: ops.attention(q, k, v, scale=width**-0.5, sdpa=True),
        lambda: F.scaled_dot_product_attention(q, k, v),
        *limit,
    )


def one_row(dtype: torch.dtype, frozen: bool, size: int = 4096) -> Case:
    """Each weight is read once before the first comes again, as in a decoding step."""
    x, weight = torch.randn(1, size).to(dtype), (torch.randn(size, size) / size**0.5).to(dtype)
    weights = [weight.clone() for _ in range((BEYOND_THE_CACHES << 20) // weight.nbytes)]
    return Case(
        f"linear, 1 x {size} x {size}, {str(dtype)[6:]}{', frozen' * frozen}",
        lambda: [ops.linear(x, w, frozen=frozen) for w in weights],
        lambda: [F.linear(x, w) for w in weights],
        "memory",
        len(weights) * weight.nbytes,
    )


def tiny_module() -> Case:
    layer, x = torch.nn.Linear(64, 64), torch.randn(4, 64)
    module = rewrite.optimize(layer, (x,), freeze=True).module
    return Case("a whole module, nn.Linear 4 x 64 x 64", partial(module, x), partial(layer, x))


def cases() -> Iterator[Case]:
    yield linear_with_gelu(1024, 1024, 4096)
    yield linear_with_gelu(384, 768, 3072)
    yield linear_with_gelu(1500, 384, 1536)
    # Without an instruction, there is no peak to hold these to.
    for dtype, case in ((torch.bfloat16, in_bf16), (torch.int8, in_int8)):
        if (dot := dots.for_dtype(targets.host(), dtype)).element == dtype and dot.parts == 1:
            yield from map(case, (2048, 4096))
    yield attention(6, 1500, 1500, 64)
    yield attention(32, 1, 16384, 128)
    yield one_row(torch.float32, frozen=True)
    yield one_row(torch.bfloat16, frozen=True)
    yield one_row(torch.float32, frozen=False)
    yield tiny_module()


def measure(case: Case, bounds: dict[str, tuple[Callable[[], None], int]], rounds: int) -> Any:
    with rewrite.record_kernels() as calls:
        torch.testing.assert_close(case.ours(), case.eager(), atol=2e-2, rtol=2e-2)
    runs = {"ours": case.ours, "eager": case.eager}
    if case.limit:
        runs["limit"], work = bounds[case.limit]
    # All run on PyTorch's threads, so none need wait for another's to fall asleep.
    samples = timing.interleaved(runs, rounds, span=0.05, settle=0.0)
    row = {
        "name": case.name,
        "ran": sorted({call.backend for call in calls}),
        "ms": round(statistics.median(samples["ours"]) * 1e3, 4),
        "over_eager": round(timing.ratio(samples["eager"], samples["ours"]), 2),
    }
    if case.limit:
        share = timing.ratio(samples["limit"], samples["ours"]) * case.work / work
        rate = work / statistics.median(samples["limit"]) / 1e9
        row |= {"limit": case.limit, "limit_rate": round(rate, 1), "share": round(share, 3)}
    return row


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--out", type=Path, help="write the results as JSON")
    args = parser.parse_args()
    bounds = {
        "multiply-adds": limits.multiply_adds(targets.host()),
        "bf16": limits.multiply_adds(targets.host(), torch.bfloat16),
        "int8": limits.multiply_adds(targets.host(), torch.int8),
        "memory": limits.reads(targets.host(), BEYOND_THE_CACHES),
    }
    units = {"multiply-adds": "GFLOP/s", "bf16": "GFLOP/s", "int8": "GOP/s", "memory": "GB/s"}
    results: dict[str, Any] = {"machine": timing.machine(), "rows": []}
    print(timing.describe(results["machine"]), end="\n\n")
    print("| Call | Ran | ms | Speed over eager | Share of the limit |")
    print("| --- | --- | ---: | ---: | --- |")
    for case in cases():
        results["rows"].append(row := measure(case, bounds, args.rounds))
        share = ""
        if case.limit:
            share = f"{row['share']:.0%} of {row['limit_rate']:.0f} {units[case.limit]}"
        cells = case.name, ", ".join(row["ran"]), f"{row['ms']:.3g}", f"{row['over_eager']}x", share
        print(f"| {' | '.join(cells)} |", flush=True)
    if args.out:
        args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
