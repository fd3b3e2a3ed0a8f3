"""A Whisper-shaped encoder with random weights, and the run behind `rewrite demo`."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rewrite.api import optimize
from rewrite.replacements.selection.records import KernelCall, record_kernels

MELS = 80
TOLERANCE = 1e-3


class Attention(nn.Module):
    """The 3D form: heads folded into the batch, and queries scaled first."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        size = width // self.heads

        def fold(y: Tensor) -> Tensor:
            return y.view(batch, length, self.heads, size).transpose(1, 2).reshape(-1, length, size)

        q, k, v = fold(self.q_proj(x) * size**-0.5), fold(self.k_proj(x)), fold(self.v_proj(x))
        weights = torch.bmm(q, k.transpose(1, 2)).softmax(-1)
        mixed = torch.bmm(weights, v).view(batch, self.heads, length, size)
        return self.out_proj(mixed.transpose(1, 2).reshape(batch, length, width))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Encoder(nn.Module):
    """Takes `[batch, 80, frames]`. The defaults are whisper-tiny's."""

    def __init__(
        self, width: int = 384, heads: int = 6, layers: int = 4, frames: int = 3000
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(MELS, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.positions = nn.Parameter(torch.randn((frames + 1) // 2, width) * 0.1)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        x = F.gelu(self.conv2(F.gelu(self.conv1(features))))
        return self.norm(self.layers(x.transpose(1, 2) + self.positions))


def median_seconds(versions: Sequence[Callable[[], Tensor]], runs: int) -> list[float]:
    """Time each version in turn, so that a change of load affects all alike."""
    times: list[list[float]] = [[] for _ in versions]
    for _ in range(runs + 1):
        for version, taken in zip(versions, times, strict=True):
            start = time.perf_counter()
            if version().is_cuda:
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def tally(calls: Sequence[KernelCall]) -> str:
    """A line for each operator and what ran it."""
    return "\n".join(
        f"{count:4} x {call.operator:12}{call.backend} ({call.detail})"
        for call, count in Counter(calls).items()
    )


@torch.no_grad()
def run(frames: int, runs: int, say: Callable[[str], None]) -> bool:
    """Returns whether the rewritten encoder agrees with the original."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Encoder(frames=frames).to(device).eval()
    features = torch.randn(1, MELS, frames, device=device)
    say(f"Rewriting a Whisper-tiny-sized encoder ({frames} frames, float32, {device})\n")
    result = optimize(model, (features,), freeze=True)
    say(f"{result.report}\n")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), record_kernels() as calls:
        difference = float((result.module(features) - model(features)).abs().max())
    say(f"kernels\n{tally(calls)}\n")
    say(f"largest difference  {difference:.1e}")
    if not difference <= TOLERANCE:
        say(f"error: that is more than {TOLERANCE:.0e}")
        return False
    eager, fused = median_seconds([lambda: model(features), lambda: result.module(features)], runs)
    say(f"eager               {eager * 1e3:.1f} ms")
    say(f"rewritten           {fused * 1e3:.1f} ms")
    say(f"speed-up            {eager / fused:.2f}x (medians of {runs} interleaved runs)")
    return True
