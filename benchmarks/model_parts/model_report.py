"""The results of `models.py` as Markdown tables, and which targets they meet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any

import timing

Results = dict[str, Any]

PEERS = {
    "eager": "Eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
CONTENDERS = {**PEERS, "rewrite": "rewrite", "limit": "Limit"}


def having(results: Results, part: str) -> dict[str, Any]:
    """One part of the results, by job."""
    return {name: job[part] for name, job in results["jobs"].items() if part in job}


def speedup(run: dict[str, Any], over: str, of: str = "rewrite") -> float:
    return timing.ratio(*(run["times"][name]["samples_ms"] for name in (over, of)))


def over_fastest(run: dict[str, Any]) -> float:
    return min(speedup(run, peer) for peer in PEERS if peer in run["times"])


def _time(run: dict[str, Any], contender: str) -> str:
    time = run["times"].get(contender)
    return f"{time['median_ms']:.1f} ({time['spread']:.0%})" if time else "-"


def _table(title: str, header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


def _tables(results: Results) -> Iterator[str]:
    if peers := having(results, "peers"):
        yield _table(
            "Median ms (interquartile range over the median)",
            ["Job", *CONTENDERS.values(), "Over the fastest peer"],
            (
                [name, *(_time(run, key) for key in CONTENDERS), f"{over_fastest(run):.2f}x"]
                for name, run in peers.items()
            ),
        )
        compiled = [key for key in CONTENDERS if key not in ("eager", "limit")]
        yield _table(
            "Seconds to the first result",
            ["Job", *(CONTENDERS[key] for key in compiled)],
            (
                [name, *(str(run["ready_s"].get(key, "-")) for key in compiled)]
                for name, run in peers.items()
            ),
        )
    if peaks := having(results, "peak_mb"):
        yield _table(
            "Peak memory up to the first result, without `freeze`, MB",
            ["Job", "`torch.export`", "`optimize`", "Ratio"],
            (
                [name, *map(str, peak.values()), f"{peak['optimize'] / peak['export']:.2f}"]
                for name, peak in peaks.items()
            ),
        )


def _targets(results: Results) -> Iterator[tuple[str, float, str, float]]:
    """What is measured, its value, and the bound that it should keep."""
    if ratios := [over_fastest(run) for run in having(results, "peers").values()]:
        yield "speed over the fastest peer, geometric mean", geometric_mean(ratios), "at least", 1.1
        yield "speed over the fastest peer, worst job", min(ratios), "at least", 0.85
    if peaks := having(results, "peak_mb").values():
        worst = max(peak["optimize"] / peak["export"] for peak in peaks)
        yield "peak memory over export, worst", worst, "at most", 1.2


def render(results: Results) -> str:
    verdicts = []
    for label, value, side, bound in _targets(results):
        met = value >= bound if side == "at least" else value <= bound
        verdicts.append(f"{'met   ' if met else 'MISSED'} {label}: {value:.2f} ({side} {bound})")
    heading = timing.describe(results["machine"])
    return "\n\n".join([heading, *_tables(results), "\n".join(verdicts)])
