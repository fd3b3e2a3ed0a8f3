"""What `accelerate` costs and gains, with and without `freeze`, and in fine-tuning.

    python benchmarks/serving.py [--parts start speed experts interfaces int8 training] [--out FILE]

`start` runs each contender in a fresh process with empty caches, and ours once more with the
caches that the first left. In the other parts they take turns within one process. `int8` needs
torchao, and Inductor a C++ compiler.
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import timing
import torch
import torch._inductor.config
import transformers
from model_parts import model_runs, model_suite

import rewrite

SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
JOBS, TOKENS = ("chat", "chat-bf16", "transcribe"), 48
FORWARD_JOBS = "query", "embed", "bert", "resnet"
PEERS = ("eager", "inductor", "rewrite", "default")


def loaded(job: str) -> tuple[Any, dict[str, Any]]:
    if job == "transcribe":
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype=torch.float32)
        return model, dict(input_features=torch.randn(1, 80, 3000) / 4, language="en")
    if job == "experts":
        sizes = dict(hidden_size=768, moe_intermediate_size=384, vocab_size=10000, head_dim=64)
        sizes |= dict(num_hidden_layers=4, num_attention_heads=12, num_key_value_heads=4)
        config = transformers.Qwen3MoeConfig(**sizes, num_experts=32, num_experts_per_tok=4)
        given = dict(input_ids=torch.randint(1, 10000, (1, 512)), pad_token_id=0)
        return transformers.AutoModelForCausalLM.from_config(config).eval(), given
    dtype = torch.bfloat16 if job == "chat-bf16" else torch.float32
    chat = [{"role": "user", "content": "Explain how a bicycle's gears work."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype), dict(given)


def contender(name: str, model: Any, given: dict[str, Any]) -> timing.Run:
    if name.endswith("int8"):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    if name.startswith(("rewrite", "default")):
        rewrite.accelerate(model, freeze=name.startswith("rewrite"))
    elif name == "inductor":
        for part in (model, model.get_encoder()) if model.config.is_encoder_decoder else (model,):
            part.compile()
    lengths = dict(min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    return lambda: model.generate(**given, **lengths, do_sample=False)


def resident_mb() -> float:
    """Memory that no file backs. Linux only."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith("RssAnon")).split()[1]) * 1024 / 1e6


def first_call(name: str) -> dict[str, float]:
    model, given = loaded("chat")
    before, weights = resident_mb(), sum(p.nbytes for p in model.parameters()) / 1e6
    seconds = timing.seconds(lambda: contender(name, model, given)())
    found = dict(seconds=seconds, added_mb=resident_mb() - before, weights_mb=weights)
    return {key: round(value, 1) for key, value in found.items()}


def start() -> dict[str, Any]:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | dict(REWRITE_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder)
        for name in ("eager", "rewrite", "rewrite again", "default", "inductor"):
            command = [sys.executable, __file__, "--first-call", name]
            found[name] = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
    return found


def race(job: str, names: tuple[str, ...], rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, given = loaded(job)
    runs = {name: contender(name, copy.deepcopy(model), given) for name in names}
    tokens = {name: run() for name, run in runs.items()}
    # In bf16, rounding alone can change a greedy choice.
    if (
        job != "chat-bf16"
        and "eager" in names
        and not torch.equal(tokens["rewrite"], tokens["eager"])
    ):
        raise SystemExit(f"{job}: the tokens are not eager mode's")
    return compared(timing.interleaved(runs, rounds))


def interfaces(name: str, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    model, batches = (job := model_suite.JOBS[name]).load(), job.batches()
    ways = dict(
        eager=model,
        rewrite=rewrite.accelerate(copy.deepcopy(model), freeze=True),
        default=rewrite.accelerate(copy.deepcopy(model)),
    )
    runs = {way: model_runs.over(call, batches) for way, call in ways.items()}
    for way, run in runs.items():
        model_runs.checked_error(way, run(), runs["eager"]())
    return compared(timing.interleaved(runs, rounds))


def compared(samples: dict[str, list[float]]) -> dict[str, Any]:
    return {
        name: timing.summary(own) | dict(over_ours=round(timing.ratio(own, samples["rewrite"]), 2))
        for name, own in samples.items()
    }


@torch.enable_grad()
def training(attention: str, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    sizes = dict(vocab_size=1000, hidden_size=256, intermediate_size=768, num_attention_heads=4)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    ids = torch.randint(1000, (2, 1024))
    models = dict(eager=model.train(), rewrite=rewrite.accelerate(copy.deepcopy(model)))
    runs = {name: lambda m=m: m(ids, labels=ids).loss.backward() for name, m in models.items()}
    for run in runs.values():
        run()
    grads = [[p.grad for p in m.parameters()] for m in models.values()]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-3)
    return compared(timing.interleaved(runs, rounds))


@torch.no_grad()
def main() -> None:
    rewrite.tracing("all")  # so that no trace waits for a timed round
    parts = ("start", "speed", "experts", "interfaces", "int8", "training")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a JSON file, whose other parts are kept")
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch._inductor.config.freezing = True
    if args.first_call:
        print(json.dumps(first_call(args.first_call)))
        return
    found = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}
    measures = dict(
        start=start,
        speed=lambda: {job: race(job, PEERS, args.rounds) for job in JOBS},
        experts=lambda: race("experts", PEERS, args.rounds),
        interfaces=lambda: {job: interfaces(job, args.rounds) for job in FORWARD_JOBS},
        int8=lambda: race("chat", ("rewrite", "rewrite int8"), args.rounds),
        training=lambda: {kind: training(kind, args.rounds) for kind in ("eager", "sdpa")},
    )
    for part in args.parts:
        found[part] = measures[part]() | dict(machine=timing.machine("transformers", "torchao"))
        print(part, json.dumps(found[part]), flush=True)
        if args.out:
            args.out.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
