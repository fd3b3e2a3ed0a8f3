"""The results of `models.py` as Markdown tables, and which targets they meet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any

Results = dict[str, Any]

CONTENDERS = {
    "eager": "Eager",
    "sdpa": "HF sdpa",
    "onnxruntime": "ONNX Runtime",
    "inductor": "Inductor",
    "rewrite": "rewrite",
    "floor": "GEMM floor",
}


def having(results: Results, part: str) -> dict[str, Any]:
    """One part of the results, by model."""
    return {name: model[part] for name, model in results["models"].items() if part in model}


def speedup(run: dict[str, Any], over: str, of: str = "rewrite") -> float:
    return run["times"][over]["median_ms"] / run["times"][of]["median_ms"]


def describe_machine(results: Results) -> str:
    machine = results["machine"]
    return (
        f"{machine['cpu']} ({machine['vectors']}), {machine['threads']} threads, "
        f"torch {machine['versions']['torch']}"
    )


def _time(run: dict[str, Any], contender: str) -> str:
    time = run["times"].get(contender)
    return f"{time['median_ms']:.1f} ({time['spread']:.0%})" if time else "-"


def _setup_share(run: dict[str, Any]) -> float:
    setup = run["setup"]
    return (setup["optimize_s"] + setup["first_call_s"]) / setup["inductor_s"]


def _table(title: str, header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


def _tables(results: Results) -> Iterator[str]:
    if peers := having(results, "peers"):
        yield _table(
            "Batch 1: median ms (interquartile range over the median)",
            ["Model", *CONTENDERS.values(), "Speed over Inductor"],
            (
                [name, *(_time(run, key) for key in CONTENDERS), f"{speedup(run, 'inductor'):.2f}x"]
                for name, run in peers.items()
            ),
        )
        yield _table(
            "Seconds to the first result",
            ["Model", "`optimize`", "Its first call", "Inductor, cold", "Share"],
            (
                [name, *(f"{s:.1f}" for s in run["setup"].values()), f"{_setup_share(run):.2f}"]
                for name, run in peers.items()
            ),
        )
    if sizes := having(results, "sizes"):
        yield _table(
            "Other sizes: median ms (interquartile range over the median)",
            ["Model", "Eager", "rewrite", "Speed over eager"],
            (
                [
                    f"{name}, {label}",
                    _time(run, "eager"),
                    _time(run, "rewrite"),
                    f"{speedup(run, 'eager'):.2f}x",
                ]
                for name, runs in sizes.items()
                for label, run in runs.items()
            ),
        )
    if peaks := having(results, "peak_mb"):
        yield _table(
            "Peak memory without `freeze`, MB",
            ["Model", "Load and export", "Load and `optimize`", "Ratio"],
            (
                [name, *map(str, peak.values()), f"{peak['optimize'] / peak['export']:.2f}"]
                for name, peak in peaks.items()
            ),
        )


def _targets(results: Results) -> Iterator[tuple[str, float, str, float]]:
    """What is measured, its value, and the bound that it should keep."""
    if peers := list(having(results, "peers").values()):
        ratios = [speedup(run, "inductor") for run in peers]
        yield "speed over Inductor, geometric mean", geometric_mean(ratios), "at least", 1.0
        yield "speed over Inductor, worst model", min(ratios), "at least", 0.9
        plain = [speedup(r, key) for r in peers for key in ("eager", "sdpa") if key in r["times"]]
        yield "speed over eager and sdpa, worst", min(plain), "at least", 1.0
        yield "share of Inductor's compile time", max(map(_setup_share, peers)), "at most", 0.25
    if sizes := having(results, "sizes").values():
        worst = min(speedup(run, "eager") for runs in sizes for run in runs.values())
        yield "speed over eager at other sizes, worst", worst, "at least", 1.0
    if peaks := having(results, "peak_mb").values():
        worst = max(peak["optimize"] / peak["export"] for peak in peaks)
        yield "peak memory over export, worst", worst, "at most", 1.2


def render(results: Results) -> str:
    verdicts = []
    for label, value, side, bound in _targets(results):
        met = value >= bound if side == "at least" else value <= bound
        verdicts.append(f"{'met   ' if met else 'MISSED'} {label}: {value:.2f} ({side} {bound})")
    return "\n\n".join([describe_machine(results), *_tables(results), "\n".join(verdicts)])
