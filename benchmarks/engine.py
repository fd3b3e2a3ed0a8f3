"""How long the engine takes, beside Inductor's pattern matcher and fx.subgraph_rewriter.

    python benchmarks/engine.py [--runs 3] [--skip-model]

Figures are medians of the ratios of CPU times within interleaved rounds. Each result is checked.
Writes benchmarks/results/engine.json.
"""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
from torch import Tensor
from torch._inductor import pattern_matcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, subgraph_rewriter

import rewrite

aten = torch.ops.aten
WIDTH, EPS = 16, 1e-6
MODEL = "HuggingFaceTB/SmolLM2-135M"

RMS_NORM = """
rule rms_norm(x: T[*B, D], w: T[D], eps: Scalar):
    match: return x * rsqrt(mean(x ** 2, [-1], keepdim=True) + eps) * w
    replace: return fused.rms_norm(x, w, eps)
"""

# A job prepares its input, and returns the work to time and a check to run after it.
Job = Callable[[], tuple[Callable[[], Any], Callable[[], None]]]


def written_out(x: Tensor, w: Tensor) -> Tensor:
    mean = aten.mean.dim(aten.pow.Tensor_Scalar(x, 2), [-1], True)
    scaled = aten.mul.Tensor(x, aten.rsqrt.default(aten.add.Tensor(mean, EPS)))
    return aten.mul.Tensor(scaled, w)


def fused(x: Tensor, w: Tensor) -> Tensor:
    return torch.ops.rewrite.rms_norm.default(x, w, EPS)


def chain(nodes: int) -> GraphModule:
    """A graph with an RMSNorm, of six calls, in every ten nodes."""
    graph, mode = Graph(), FakeTensorMode()

    def typed(node: torch.fx.Node, *shape: int) -> torch.fx.Node:
        meta = torch.empty(shape, device="meta")
        node.meta["val"] = mode.fake_tensor_converter.from_meta_and_device(
            mode, meta, torch.device("cpu")
        )
        return node

    def call(op: Any, *args: Any, width: int = WIDTH) -> torch.fx.Node:
        return typed(graph.call_function(op, args), 4, width)

    x, w = typed(graph.placeholder("x"), 4, WIDTH), typed(graph.placeholder("w"), WIDTH)
    for _ in range(nodes // 10):
        mean = call(aten.mean.dim, call(aten.pow.Tensor_Scalar, x, 2), [-1], True, width=1)
        root = call(aten.rsqrt.default, call(aten.add.Tensor, mean, EPS, width=1), width=1)
        y = call(aten.mul.Tensor, call(aten.mul.Tensor, x, root), w)
        y = call(aten.mul.Tensor, call(aten.tanh.default, y), 0.5)
        x = call(aten.sin.default, call(aten.add.Tensor, y, x))
    graph.output(x)
    return GraphModule(torch.nn.Module(), graph)


def idle_rules(count: int) -> rewrite.RuleSet:
    """Distinct rules that start at the graph's own operators, and match nowhere."""
    unary = ["tanh", "sin", "rsqrt", "cos", "exp", "relu", "sigmoid", "neg", "erf", "abs"]
    texts = []
    for at in range(count):
        a, b, c = (unary[at // 10**place % 10] for place in range(3))
        body = [f"{a}({b}({c}(x))) * y", f"{a}({b}(x) * {at}.5) + y"][at % 2]
        texts.append(f"rule idle{at}(x, y):\n    match: return {body}\n    replace: return x + y")
    return rewrite.parse("\n".join(texts))


def on_chain(nodes: int, work: Callable[[GraphModule], Any]) -> Job:
    def prepare() -> tuple[Callable[[], Any], Callable[[], None]]:
        module = chain(nodes)
        x, w = torch.randn(4, WIDTH), torch.randn(WIDTH)
        want = module(x, w)

        def check() -> None:
            norms = (torch.ops.rewrite.rms_norm.default, torch.ops.rewrite.add_rms_norm.default)
            assert sum(node.target in norms for node in module.graph.nodes) == nodes // 10
            torch.testing.assert_close(module(x, w), want, rtol=1e-3, atol=1e-3)

        return lambda: work(module), check

    return prepare


def inductor_pass() -> Callable[[GraphModule], None]:
    patterns = pattern_matcher.PatternMatcherPass()
    example = [torch.empty(4, WIDTH), torch.empty(WIDTH)]
    pattern_matcher.register_replacement(
        written_out, fused, example, pattern_matcher.fwd_only, patterns
    )

    def run(module: GraphModule) -> None:
        mode = next(iter(module.graph.nodes)).meta["val"].fake_mode
        with torch._inductor.virtualized.V.set_fake_mode(mode):
            patterns.apply(module)
        module.recompile()

    return run


def model_jobs() -> dict[str, Job]:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager", dtype=torch.float32)
    inputs = {"input_ids": torch.randint(100, (1, 512)), "use_cache": False}

    def export() -> torch.export.ExportedProgram:
        with torch.no_grad():
            return torch.export.export(model, (), inputs)

    def apply() -> tuple[Callable[[], Any], Callable[[], None]]:
        module, reports = export().graph_module, []

        def check() -> None:
            assert reports[0].counts["attention"] == model.config.num_hidden_layers

        return lambda: reports.append(rewrite.apply(module)), check

    return {"export SmolLM2": lambda: (export, lambda: None), "library on SmolLM2": apply}


def measure(jobs: dict[str, Job], runs: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(runs):
        for name, prepare in jobs.items():
            work, check = prepare()
            gc.collect()
            start = time.process_time()
            work()
            seconds[name].append(time.process_time() - start)
            check()
            del work, check
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--skip-model", action="store_true", help="download nothing")
    parser.add_argument("--json", type=Path, default=Path(__file__).parent / "results/engine.json")
    options = parser.parse_args()
    one = rewrite.parse(RMS_NORM)
    many = idle_rules(1000) + one
    assert len(many) == 1001
    jobs = {
        "one rule": on_chain(10_000, lambda module: rewrite.apply(module, one)),
        "1,000 idle rules": on_chain(10_000, lambda module: rewrite.apply(module, many)),
        "library": on_chain(10_000, rewrite.apply),
        "library, 100,000 nodes": on_chain(100_000, rewrite.apply),
        "subgraph_rewriter": on_chain(
            10_000, lambda module: subgraph_rewriter.replace_pattern(module, written_out, fused)
        ),
        "Inductor": on_chain(10_000, inductor_pass()),
    }
    pairs = [
        ("subgraph_rewriter", "one rule"),
        ("subgraph_rewriter", "library"),
        ("Inductor", "one rule"),
        ("1,000 idle rules", "one rule"),
        ("library, 100,000 nodes", "library"),
    ]
    if not options.skip_model:
        jobs |= model_jobs()
        pairs.append(("library on SmolLM2", "export SmolLM2"))
    rewrite.apply(chain(10))  # the rules are loaded once in a process
    seconds = measure(jobs, options.runs)
    ratios = {f"{a} / {b}": timing.ratio(seconds[a], seconds[b]) for a, b in pairs}
    machine = timing.machine()
    print(timing.describe(machine))
    for name, times in seconds.items():
        print(
            f"{name:<24} {statistics.median(times):6.2f} s  ({min(times):.2f} to {max(times):.2f})"
        )
    for name, ratio in ratios.items():
        print(f"{name:<40} {ratio:6.2f}")
    options.json.parent.mkdir(exist_ok=True)
    found = machine | {"seconds": seconds, "ratios": ratios}
    options.json.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
