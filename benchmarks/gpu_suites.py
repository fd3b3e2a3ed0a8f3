"""What `gpu.py` times: our kernels, each beside its rivals on the same inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import rewrite
from rewrite.demo import Encoder
from rewrite.replacements.backends.gpu import KERNELS

Run = Callable[[], Tensor]
DTYPE = torch.float16


@dataclass(frozen=True)
class Contest:
    ours: list[Run]
    """One for each configuration. The fastest counts, as it would after tuning."""
    rivals: dict[str, Run]
    """The first one's result is the reference."""
    labels: list[str] = field(default_factory=list)
    flops: float = 0.0
    targets: dict[str, float] = field(default_factory=dict)
    """The speed-up over a rival that we aim for on an H100."""


def _configurations(name: str, *args: Any, **options: Any) -> dict[str, Any]:
    kernel = KERNELS[name]
    configs = kernel.configs(args, options)
    ours = [partial(kernel.launch, *args, **options, config=config) for config in configs]
    return dict(ours=ours, labels=list(map(str, configs)))


def attention(
    device: str, batch: int, heads: int, queries: int, keys: int, width: int, causal: bool
) -> Contest:
    randn = partial(torch.randn, device=device, dtype=DTYPE)
    q, k, v = (randn(batch, heads, length, width) for length in (queries, keys, keys))
    options: dict[str, Any] = dict.fromkeys(("cap", "low", "high", "floor"))
    options |= dict(fill=-math.inf, scale=width**-0.5, causal=causal, causal_bias=0.0, safe=False)

    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    # Without a reset, Dynamo stops compiling after eight shapes and runs the slow fallback.
    torch.compiler.reset()
    flex = torch.compile(flex_attention, dynamic=False) if device == "cuda" else flex_attention
    blocks = None
    if causal:
        blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, queries, keys, device)
    return Contest(
        **_configurations("attention", q, k, v, None, None, **options),
        rivals={
            "flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
            "cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
            "flex": partial(flex, q, k, v, block_mask=blocks),
        },
        flops=4 * batch * heads * queries * keys * width / (1 + causal),
        targets={"flash": 1.15, "cudnn": 1.0} if queries >= 2048 else {},
    )


def linear(device: str, m: int, n: int, k: int) -> Contest:
    randn = partial(torch.randn, device=device, dtype=DTYPE)
    x, weight, bias = randn(m, k), randn(n, k) * k**-0.5, randn(n)
    return Contest(
        **_configurations("linear", x, weight, bias, None, None, activation="gelu", gated=False),
        rivals={"cublas+gelu": lambda: F.gelu(F.linear(x, weight, bias))},
        flops=2 * m * n * k,
        targets={"cublas+gelu": 1.0},
    )


def encoder(device: str, batch: int, frames: int = 3000, **sizes: int) -> Contest:
    model = Encoder(frames=frames, **sizes).to(device, DTYPE).eval()
    x = torch.randn(batch, 80, frames, device=device, dtype=DTYPE)
    rewritten = rewrite.optimize(model, (x,), freeze=True).module
    torch.compiler.reset()
    compiled = torch.compile(model, backend="inductor" if device == "cuda" else "eager")
    return Contest(
        ours=[partial(rewritten, x)],
        rivals={"eager": partial(model, x), "inductor": partial(compiled, x)},
        targets={"eager": 4.1},
    )


def contests(dry_run: bool) -> Iterator[tuple[str, str, Callable[[], Contest]]]:
    """Suite, name and builder. The rows that matter most come first, in case time runs out."""
    device = "cpu" if dry_run else "cuda"
    small = dict(width=32, heads=2, layers=1, frames=40) if dry_run else {}
    batch = 1 if dry_run else 32  # enough work that the device sets the pace, not the host
    yield "encoder", f"whisper 3D, batch {batch}", partial(encoder, device, batch, **small)

    products = [(4096, 4096, 4096), (8192, 4096, 1024), (24000, 1536, 384), (16, 8192, 4096)]
    for m, n, k in [(80, 32, 64)] if dry_run else products:
        yield "linear", f"{m}x{n}x{k} bias gelu", partial(linear, device, m, n, k)

    shapes = [
        (16384 // length, 2048 // width, length, length, width, causal)
        for length in (4096, 16384, 2048, 8192)
        for width in (128, 64)
        for causal in (False, True)
    ]
    shapes.insert(4, (4, 16, 1, 16384, 128, False))
    for shape in [(1, 1, 40, 40, 16, True)] if dry_run else shapes:
        name = "b{} h{} {}x{} d{}".format(*shape) + " causal" * shape[-1]
        yield "attention", name, partial(attention, device, *shape)
