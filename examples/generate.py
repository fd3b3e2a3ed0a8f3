"""Run `generate()` of a pretrained model after `rewrite.accelerate`, and compare with eager mode.

    python examples/generate.py smollm2
    python examples/generate.py whisper [--audio FILE.wav]

It needs the `hf` extra, and downloads the model: 270 MB for SmolLM2, 150 MB for Whisper.
"""

from __future__ import annotations

import argparse
import sys
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import rewrite

# The plain attention of each model, so that there is something to fuse.
LOADING = {"attn_implementation": "eager", "dtype": torch.float32}
RATE = 16000
SPEECH = Path(__file__).with_name("speech.wav")  # a sentence, synthesised by eSpeak NG


@dataclass(frozen=True)
class Task:
    model: Any
    inputs: dict[str, Any]
    decode: Callable[..., str]


def smollm2(prompt: str) -> Task:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **LOADING)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    return Task(model, dict(inputs), tokenizer.decode)


def whisper(path: str) -> Task:
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, **LOADING)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    features = processor(read(path), sampling_rate=RATE, return_tensors="pt")
    inputs = {**features, "language": "en"}
    return Task(model, inputs, processor.decode)


def read(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            sys.exit(f"{path} must be 16 kHz, mono, 16-bit")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["smollm2", "whisper"])
    parser.add_argument("--prompt", default="What is gravity?")
    parser.add_argument("--audio", default=str(SPEECH), help="a 16 kHz mono WAV file")
    parser.add_argument("--tokens", type=int, default=24)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    task = smollm2(args.prompt) if args.model == "smollm2" else whisper(args.audio)

    def generate() -> list[int]:
        options = {"max_new_tokens": args.tokens, "do_sample": False}
        return task.model.generate(**task.inputs, **options)[0].tolist()

    eager = generate()
    rewrite.accelerate(task.model, freeze=True)
    with rewrite.tracing("all"):  # otherwise the first two decoding steps run eagerly
        rewritten = generate()

    print(task.decode(rewritten, skip_special_tokens=True).strip(), end="\n\n")
    for number, report in enumerate(rewrite.compile_reports(), 1):
        counts = ", ".join(f"{rule} {count}" for rule, count in report.counts.items())
        print(f"graph {number}: {counts or 'no rule fired'}")
    print(
        f"{len(rewritten)} tokens,", "the same as" if rewritten == eager else "NOT as", "in eager"
    )
    return int(rewritten != eager)


if __name__ == "__main__":
    sys.exit(main())
