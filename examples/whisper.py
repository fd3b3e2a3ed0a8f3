"""Fuse the attention of the pretrained whisper-tiny, check its output, and time its encoder.

    python examples/whisper.py

It needs transformers, and downloads 150 MB of weights.
"""

from __future__ import annotations

import torch
from transformers import WhisperModel

import rewrite
from rewrite.demo import median_seconds, tally


@torch.no_grad()
def main() -> None:
    model = WhisperModel.from_pretrained("openai/whisper-tiny").eval()
    torch.manual_seed(0)
    features = torch.randn(1, 80, 3000)  # the log-mel frames of 30 s
    tokens = torch.tensor([[50258, 50259, 50359, 50363]])
    inputs = {"input_features": features, "decoder_input_ids": tokens, "use_cache": False}

    whole = rewrite.optimize(model, (), inputs, freeze=True)
    print(whole.report)
    with rewrite.record_kernels() as calls:
        want, got = model(**inputs).last_hidden_state, whole.module(**inputs).last_hidden_state
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    print(f"\nkernels\n{tally(calls)}\n")
    print(f"attention sites fused  {whole.report.counts['sdpa_call']}")
    print(f"largest difference     {(got - want).abs().max():.1e}")

    encoder = rewrite.optimize(model.encoder, (features,), freeze=True).module
    eager, fused = median_seconds(
        [lambda: model.encoder(features)[0], lambda: encoder(features)[0]], runs=7
    )
    print(f"encoder speed-up       {eager / fused:.2f}x ({eager:.2f} s to {fused:.2f} s)")


if __name__ == "__main__":
    main()
