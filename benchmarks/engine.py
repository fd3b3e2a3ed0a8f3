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
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import pattern_matcher
from torch.fx import Graph, GraphModule, subgraph_rewriter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import rewrite

aten = torch.ops.aten
NORMS, WIDTH, EPS = 1000, 16, 1e-6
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


# What lies between two norms. It takes the norm's result, its input, and a square matrix.
Between = Callable[[Tensor, Tensor, Tensor], Tensor]
GRAPHS: dict[str, Between] = {
    "products": lambda y, x, m: (y.sin() * y + y).tanh(),
    "residual": lambda y, x, m: (y.tanh() * 0.5 + x).sin(),
    "views": lambda y, x, m: torch.cat(y.view(4, 2, 8).transpose(0, 1).cumsum(0).unbind(), 1).cos(),
    "masks": lambda y, x, m: (y.masked_fill(x > 1, 0).abs().cummax(0).values - x.flip(1)).sin(),
    "layers": lambda y, x, m: (F.gelu(y @ m) + x).sin(),
}


def inputs() -> tuple[Tensor, Tensor, Tensor]:
    return torch.randn(4, WIDTH), torch.rand(WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH


def chain(between: Between, norms: int) -> GraphModule:
    """RMSNorms of six calls each. One block is traced and then copied, since tracing is slow."""
    block = make_fx(lambda x, w, m: between(written_out(x, w), x, m), tracing_mode="fake")
    source, graph = block(*inputs()).graph, Graph()
    taken = source.find_nodes(op="placeholder")
    x, *weights = map(graph.node_copy, taken)
    for _ in range(norms):
        x = graph.graph_copy(source, dict(zip(taken, (x, *weights), strict=True)))
    graph.output(x)
    module = GraphModule(torch.nn.Module(), graph)
    FakeTensorProp(module).propagate(*inputs())  # each value needs a fake tensor of its own
    return module


def idle_rules(count: int) -> rewrite.RuleSet:
    """Distinct rules that start at the graph's own operators, and match nowhere."""
    unary = ["tanh", "sin", "rsqrt", "cos", "exp", "relu", "sigmoid", "neg", "erf", "abs"]
    texts = []
    for at in range(count):
        a, b, c = (unary[at // 10**place % 10] for place in range(3))
        body = [f"{a}({b}({c}(x))) * y", f"{a}({b}(x) * {at}.5) + y"][at % 2]
        texts.append(f"rule idle{at}(x, y):\n    match: return {body}\n    replace: return x + y")
    return rewrite.parse("\n".join(texts))


def on_chain(module: GraphModule, norms: int, work: Callable[[GraphModule], Any]) -> Job:
    given = inputs()
    want = module(*given)

    def prepare() -> tuple[Callable[[], Any], Callable[[], None]]:
        graph = Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        own = GraphModule(torch.nn.Module(), graph)

        def check() -> None:
            ops = (torch.ops.rewrite.rms_norm.default, torch.ops.rewrite.add_rms_norm.default)
            assert sum(node.target in ops for node in own.graph.nodes) == norms
            torch.testing.assert_close(own(*given), want, rtol=1e-3, atol=1e-3)

        return lambda: work(own), check

    return prepare


def with_fx(module: GraphModule) -> None:
    subgraph_rewriter.replace_pattern(module, written_out, fused)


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
    given = {"input_ids": torch.randint(100, (1, 512)), "use_cache": False}

    def export() -> torch.export.ExportedProgram:
        with torch.no_grad():
            return torch.export.export(model, (), given)

    def apply() -> tuple[Callable[[], Any], Callable[[], None]]:
        module, reports = export().graph_module, []

        def check() -> None:
            assert reports[0].counts["attention"] == model.config.num_hidden_layers

        return lambda: reports.append(rewrite.apply(module)), check

    return {"export SmolLM2": lambda: (export, lambda: None), "built-in on SmolLM2": apply}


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
    graphs = {name: chain(between, NORMS) for name, between in GRAPHS.items()}
    jobs: dict[str, Job] = {}
    for name, module in graphs.items():
        jobs[f"fx, {name}"] = on_chain(module, NORMS, with_fx)
        jobs[f"built-in, {name}"] = on_chain(module, NORMS, rewrite.apply)
    first = graphs["products"]
    jobs |= {
        "one rule": on_chain(first, NORMS, lambda module: rewrite.apply(module, one)),
        "1,000 idle rules": on_chain(first, NORMS, lambda module: rewrite.apply(module, many)),
        "Inductor": on_chain(first, NORMS, inductor_pass()),
        "built-in, 5x as long": on_chain(
            chain(GRAPHS["products"], 5 * NORMS), 5 * NORMS, rewrite.apply
        ),
    }
    pairs = [(f"fx, {name}", f"built-in, {name}") for name in graphs] + [
        ("fx, products", "one rule"),
        ("Inductor", "one rule"),
        ("1,000 idle rules", "one rule"),
        ("built-in, 5x as long", "built-in, products"),
    ]
    if not options.skip_model:
        jobs |= model_jobs()
        pairs.append(("built-in on SmolLM2", "export SmolLM2"))
    for between in GRAPHS.values():  # the rules are loaded and compiled once in a process
        rewrite.apply(chain(between, 3))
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
