"""A token and a prompt of `generate()` on SmolLM2-135M, beside llama.cpp's.

    python benchmarks/decoding.py [--rounds N] [--out FILE.json]

Needs `pip install gguf torchao llama-cpp-python`, which builds llama.cpp for this processor. A
token's time is the mean of the 17th to the 80th, and a prompt has 512. Ours include all of
`generate()`, and llama.cpp's leave out the choice of the token.
"""

from __future__ import annotations

import argparse
import json
import logging
import statistics
import tempfile
import time
import types
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as cpp
import timing
import torch
import transformers
from torchao import quantization as ao

import rewrite
from rewrite.frontends.compile import accelerate
from rewrite.kernels.cpu.jit import run
from rewrite.weights.fingerprints import Fingerprint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRECISIONS = {
    "fp32": (torch.float32, None, "ALL_F32", [8]),
    "bf16": (torch.bfloat16, None, "MOSTLY_BF16", [8, 1500]),
    "int8 weights": (torch.float32, ao.Int8WeightOnlyConfig(), "MOSTLY_Q8_0", [8]),
    "int8": (torch.float32, ao.Int8DynamicActivationInt8WeightConfig(), "MOSTLY_Q8_0", [8]),
    "int4 weights": (
        torch.float32,
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "MOSTLY_Q4_0",
        [8],
    ),
}
WARM_UP, TOKENS, PROMPT = 16, 64, 512

spans: dict[str, list[tuple[float, float]]] = defaultdict(list)


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Parts are timed where they run, since much of their cost is cache misses."""

    def call(*args: Any, **kwargs: Any) -> Any:
        start, result = time.perf_counter(), function(*args, **kwargs)
        spans[part].append((start, time.perf_counter() - start))
        return result

    return call


def write_gguf(path: Path) -> None:
    """For timing only: it has no tokenizer, and its heads are not in llama.cpp's rotary order."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy(force=True))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer(source: Path, kind: str) -> Any:
    options, path = cpp.llama_model_quantize_default_params(), source.with_name(f"{kind}.gguf")
    options.ftype = getattr(cpp, f"LLAMA_FTYPE_{kind}")
    assert not cpp.llama_model_quantize(bytes(source), bytes(path), options)
    return cpp.llama_model_load_from_file(bytes(path), cpp.llama_model_default_params())


def theirs(model: Any, flash: int, before: int) -> tuple[float, float]:
    options = cpp.llama_context_default_params()
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    options.n_ctx, options.flash_attn_type = before + 1024, flash
    context = cpp.llama_init_from_model(model, options)

    def decode(count: int) -> None:
        tokens = (cpp.llama_token * count)(*range(999, 999 + count))
        assert not cpp.llama_decode(context, cpp.llama_batch_get_one(tokens, count))
        cpp.llama_synchronize(context)

    decode(before), decode(WARM_UP)
    seconds = timing.seconds(lambda: decode(1), TOKENS)
    cpp.llama_memory_clear(cpp.llama_get_memory(context), True)
    prompt = timing.seconds(lambda: decode(PROMPT))
    cpp.llama_free(context)
    return seconds, prompt


def ours(model: Any, before: int) -> dict[str, float]:
    stamps: list[float] = []
    clock = types.SimpleNamespace(put=lambda _: stamps.append(time.perf_counter()), end=list)
    count, ids = WARM_UP + TOKENS, torch.randint(999, 9999, (1, before))
    options = dict(min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0)
    model.generate(ids, **options, streamer=clock)
    start = stamps[-1 - TOKENS]
    parts = {part: sum(n for at, n in own if at > start) for part, own in spans.items()}
    found = {name: n / TOKENS for name, n in {"rewrite": stamps[-1] - start, **parts}.items()}
    ids = torch.randint(999, 9999, (1, PROMPT))
    options |= dict(min_new_tokens=1, max_new_tokens=1)
    found["rewrite's prompt"] = timing.seconds(lambda: model.generate(ids, **options))
    spans.clear()
    return found


def race(model: Any, other: Any, before: int, rounds: int) -> dict[str, Any]:
    ours(model, before)
    samples = []
    for _ in range(rounds):
        samples.append(ours(model, before))
        time.sleep(timing.SETTLE_SECONDS)
        best = map(min, *(theirs(other, flash, before) for flash in (0, 1)))
        samples[-1] |= zip(("llama.cpp", "llama.cpp's prompt"), best, strict=True)
    found = {
        name: round(1e3 * statistics.median(s[name] for s in samples), 2) for name in samples[0]
    }
    for name, of in (("speed", ""), ("prompt speed", "'s prompt")):
        ratios = (s[f"llama.cpp{of}"] / s[f"rewrite{of}"] for s in samples)
        found[name] = round(statistics.median(ratios), 2)
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    cpp.llama_backend_init()
    rewrite.tracing("all")  # so that no trace waits for a timed round
    loop, module = run.loop, accelerate._Accelerated
    run.loop = lambda *given: timed("kernels", loop(*given))
    module.__call__ = timed("the model's call", module.__call__)
    Fingerprint.is_unchanged = timed("watching weights", Fingerprint.is_unchanged)
    found = {"machine": timing.machine("transformers")}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(source := Path(folder, "source.gguf"))
        for name, (dtype, recipe, kind, contexts) in PRECISIONS.items():
            model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
            if recipe:
                ao.quantize_(model, recipe)
            torch.compiler.reset()
            model, other = rewrite.accelerate(model, freeze=True), peer(source, kind)
            for before in contexts:
                found[row := f"{name}, after {before}"] = race(model, other, before, args.rounds)
                print(row, json.dumps(found[row]), flush=True)
            cpp.llama_model_free(other)
    if args.out:
        args.out.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
