"""What a rewritten model costs beside the original, measured with no GPU: `gpu.py --stub`."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend

import rewrite
from benchmarks import timing
from benchmarks.gpu_parts import stub
from benchmarks.gpu_parts.work import Work
from rewrite.demo import Encoder
from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.operators.record import Operator
from rewrite.replacements.selection import selector
from rewrite.runtime import lower
from rewrite.runtime.executor import Executor
from rewrite.runtime.program import Slot, Step

LAUNCH_US = 4.0
"""About what a real driver adds to each launch."""
MAX_COST, MAX_CALL_US, ROUNDS = 1.1, 25.0, 25

FALLBACKS = {
    "whisper, batch 32": ((32, 6, 1500, 64), 1500, False),
    "bert, batch 32, 512 tokens, mask": ((32, 12, 512, 64), 512, True),
    "decoding, batch 8, 4,096 keys": ((8, 32, 1, 128), 4096, False),
}


def chain(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor:
    return sum(mask, q @ k.mT * 0.125).softmax(-1) @ v


def counted(run: Callable[[], object]) -> dict[str, Any]:
    with Work(stub.launches) as work:
        run()
    return {"launches": work.launches, "bytes": work.bytes, "waits": work.waits}


def microseconds(run: Callable[[], object]) -> float:
    run()
    return min(timing.seconds(run, 3) for _ in range(10)) * 1e6


def fallback(shape: tuple[int, ...], keys: int, masked: bool) -> dict[str, Any]:
    """Attention in fp16 without a kernel. The tensors are too large to be real, so are fake."""
    (batch, heads, _, width), mode = shape, FakeTensorMode()
    shapes = [shape, *[(batch, heads, keys, width)] * 2, *[(batch, 1, 1, keys)] * masked]
    with mode:
        args = tuple(torch.empty(size, dtype=torch.float16) for size in shapes)
    with stub.as_on_a_gpu(kernels=False):
        result = rewrite.optimize(chain, args)
        assert result.report.counts["attention"] == 1
        with mode:
            found = {"eager": counted(partial(chain, *args))}
            # An H100 has a fused kernel for these calls, and an older chip may not.
            for way, backend in (
                ("library", SDPBackend.FLASH_ATTENTION),
                ("no sdpa", SDPBackend.MATH),
            ):
                selector.forget()
                with patch("rewrite.compat.kernels.attention_choice", return_value=backend.value):
                    found[way] = counted(partial(result.module, *args))
    return found


def models() -> Iterator[tuple[str, torch.nn.Module, Tensor]]:
    """So small that their arithmetic takes no time, as on a GPU at batch 1."""
    from transformers import BertConfig, BertModel, LlamaConfig, LlamaModel

    sizes: Any = dict(hidden_size=32, intermediate_size=64, vocab_size=50)
    sizes |= dict(num_hidden_layers=4, num_attention_heads=2)
    tokens = torch.ones(1, 2, dtype=torch.long)
    yield "bert", BertModel(BertConfig(**sizes)), tokens
    yield "llama", LlamaModel(LlamaConfig(**sizes, use_cache=False)), tokens[:, :1]
    yield "demo encoder", Encoder(width=32, heads=2, frames=36), torch.randn(1, 80, 36)


def model_costs(model: torch.nn.Module, x: Tensor) -> dict[str, Any]:
    with stub.as_on_a_gpu():
        module = rewrite.optimize(model.eval(), (x,), freeze=True).module
    ways = {"eager": (model, False), "library": (module, False), "triton": (module, True)}
    found: dict[str, Any] = {name: {"samples_us": []} for name in ways}
    for _ in range(ROUNDS):
        for name, (run, kernels) in ways.items():
            with stub.as_on_a_gpu(kernels):
                found[name]["samples_us"].append(microseconds(partial(run, x)))
                found[name] |= counted(partial(run, x))

    def costs(row: dict[str, Any]) -> list[float]:
        return [us + LAUNCH_US * row["launches"] for us in row["samples_us"]]

    for row in found.values():
        row["host_us"] = statistics.median(row["samples_us"])
        row["cost"] = timing.ratio(costs(row), costs(found["eager"]))
    return found


def calls() -> dict[str, tuple[Operator[Any], Any]]:
    half = partial(torch.zeros, dtype=torch.float16)
    row, rows, weight, line = half(1, 1, 512), half(1, 128, 512), half(512, 512), half(512)
    query, q, (k, v) = half(1, 2, 1, 64), half(1, 2, 128, 64), half(2, 1, 2, 512, 64)

    def call(name: str, *args: Any, **named: Any) -> tuple[Operator[Any], Any]:
        return OPERATORS[name], OPERATORS[name].call(*args, **named)

    return {
        "rms_norm": call("rms_norm", row, line),
        "add_layer_norm": call("add_layer_norm", row, row.clone(), line, line.clone()),
        "rotary": call("rotary", q, *half(2, 128, 64)),
        "linear, 1 row": call("linear", row, weight, line, residual=row.clone()),
        "linear, 128 rows": call("linear", rows, weight, None, "gelu"),
        "attention, decoding": call("attention", query, k, v, scale=0.125),
        "attention, causal": call("attention", q, k, v, scale=0.125, causal=True),
        "attention, masked": call("attention", q, k, v, half(1, 1, 1, 512), scale=0.125),
    }


def dispatched(operator: Operator[Any], call: Any) -> Callable[[], Any]:
    return partial(getattr(torch.ops.rewrite, operator.name).default, *call)


def in_a_program(operator: Operator[Any], call: Any) -> Callable[[], Any]:
    args = [Slot(at) if isinstance(arg, Tensor) else arg for at, arg in enumerate(call)]
    step = Step(getattr(torch.ops.rewrite, operator.name).default, tuple(args), {})
    program = lower.finished([None] * len(call), [step], [Slot(len(call))])
    return partial(Executor(program), *call)


def call_costs() -> dict[str, dict[str, float]]:
    """The least time of one call: as a program of its own, and through `torch.ops`."""
    with stub.as_on_a_gpu():
        runs = {}
        for name, (operator, call) in calls().items():
            runs[name, "module"] = in_a_program(operator, call)
            runs[name, "torch.ops"] = dispatched(operator, call)
        rounds = [{key: microseconds(run) for key, run in runs.items()} for _ in range(200)]
    found: dict[str, dict[str, float]] = {}
    for name, way in runs:
        found.setdefault(name, {})[way] = min(times[name, way] for times in rounds)
    return found


def _line(name: str, way: str, row: dict[str, Any], eager: dict[str, Any]) -> str:
    host = f"{row['host_us']:9.0f}" if "host_us" in row else f"{'':9}"
    cost = f"{row['cost']:9.2f}x" if "cost" in row else ""
    cost += f" (misses {MAX_COST})" * (row.get("cost", 0) > MAX_COST)
    moved = f"{row['bytes'] / 1e6:12.3f}{row['bytes'] / eager['bytes']:9.2f}x"
    return f"{name:34}{way:9}{host}{row['launches']:10}{moved}{cost}"


@torch.no_grad()
def run(report: dict[str, Any], save: Callable[[], None]) -> list[str]:
    """Fills in `report`, and returns what has failed."""
    torch.set_num_threads(1)
    report |= timing.machine("triton") | {"fallbacks": {}, "models": {}}
    print(f"{timing.describe(report)}, triton {report['versions']['triton']}, stub sm_90")
    print(f"{'':43}{'host us':>9}{'launches':>10}{'MB moved':>12}{'of eager':>10}{'cost':>10}")
    failed = []
    for name, shape in FALLBACKS.items():
        found = report["fallbacks"][name] = fallback(*shape)
        for way, row in found.items():
            print(_line(name, way, row, found["eager"]), flush=True)
            failed += [f"{name} moves more on {way}"] * (row["bytes"] > found["eager"]["bytes"])
        save()
    for name, model, x in models():
        found = report["models"][name] = model_costs(model, x)
        for way, row in found.items():
            print(_line(name, way, row, found["eager"]), flush=True)
        failed += [f"{name} costs too much"] * (found["triton"]["cost"] > MAX_COST)
        save()
    print(f"cost: host time plus {LAUNCH_US:.0f} us a launch, over eager's\n")
    print(f"{'host us for one Triton call':34}{'module':>9}{'torch.ops':>11}")
    report["calls_us"] = call_costs()
    for name, us in report["calls_us"].items():
        note = f" (misses {MAX_CALL_US:.0f})" * (max(us.values()) > MAX_CALL_US)
        print(f"{name:34}{us['module']:9.1f}{us['torch.ops']:11.1f}{note}")
    save()
    return failed
