"""Peak memory of `rewrite::attention` on a CPU, above that of its inputs.

    python benchmarks/attention_memory.py [--heads 8] [--tokens 8192] [--limit 500]

Each variant runs in a fresh process, since a process's peak never comes down. The exit status is
1 if a variant peaks above the limit, in MB. Needs Linux or macOS.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

WIDTH = 64
VARIANTS = ("plain", "causal", "capped", "narrow values", "left padding", "NaN key")


def peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(variant: str, heads: int, tokens: int) -> float:
    import torch

    from rewrite.replacements.operators.attention import Attention, reference

    torch.manual_seed(0)
    q, k = torch.randn(1, heads, tokens, WIDTH), torch.randn(1, heads, tokens, WIDTH)
    v = torch.randn(1, heads, tokens, WIDTH // 2 if variant == "narrow values" else WIDTH)
    options: dict[str, Any] = {"scale": WIDTH**-0.5}
    if variant == "causal":
        options.update(causal=True)
    elif variant == "capped":
        options.update(cap=30.0)
    elif variant == "left padding":
        options.update(causal=True, keep=torch.arange(tokens) >= tokens // 4, fill=-1e9)
    elif variant == "NaN key":
        k[:, :, -1] = torch.nan
        options.update(keep=torch.arange(tokens) < tokens - 1)

    before = peak_mb()
    out = torch.ops.rewrite.attention(q, k, v, **options)
    used = peak_mb() - before
    # The first rows are the only ones that the plain chain can afford to check.
    want = reference(Attention(q[:, :, :64], k, v, **options))
    torch.testing.assert_close(out[:, :, :64], want)
    return used


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure the peak memory of fused attention.")
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--limit", type=float, default=500, help="in MB")
    args = parser.parse_args()

    scores = args.heads * args.tokens**2 * 4 / 1e6
    print(f"{args.heads} heads, {args.tokens} tokens, fp32: the scores alone are {scores:.0f} MB")
    worst = 0.0
    for variant in VARIANTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            used = pool.submit(measure, variant, args.heads, args.tokens).result()
        print(f"{variant:15}{used:6.0f} MB", flush=True)
        worst = max(worst, used)
    return int(worst > args.limit)


if __name__ == "__main__":
    sys.exit(main())
