"""Models with random weights that need no library. Each has its attention written out, or SDPA."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rewrite import demo


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, fused: bool) -> Tensor:
    """From `[batch, heads, tokens, width]` to `[batch, tokens, heads * width]`."""
    group = q.shape[1] // k.shape[1]
    if fused:  # here no mask means a causal one, unless there is one query
        causal = mask is None and q.shape[2] > 1
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=group > 1)
    else:
        if group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        scores = q @ k.mT * q.shape[3] ** -0.5
        if mask is not None:
            scores = scores + mask
        elif q.shape[2] > 1:
            future = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)
            scores = scores.masked_fill(future, -torch.inf)
        out = scores.softmax(-1) @ v
    return out.transpose(1, 2).flatten(2)


def _heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(2, (-1, width)).transpose(1, 2)


class _FusedWhisperAttention(demo.Attention):
    def forward(self, x: Tensor) -> Tensor:
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (_heads(layer(x), x.shape[2] // self.heads) for layer in layers)
        return self.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def use_sdpa(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, demo.Attention):
            module.__class__ = _FusedWhisperAttention
        elif isinstance(module, BertLayer | LlamaLayer):
            module.fused = True
    return model


class BertLayer(nn.Module):
    fused = False

    def __init__(self, width: int, head: int) -> None:
        super().__init__()
        self.head = head
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (_heads(layer(x), self.head) for layer in (self.q, self.k, self.v))
        x = self.first(x + self.o(attend(q, k, v, mask, self.fused)))
        return self.second(x + self.down(F.gelu(self.up(x))))


class LlamaLayer(nn.Module):
    """Four query heads share each head of keys. `past` holds earlier keys and values, if any."""

    fused = False

    def __init__(self, width: int, head: int) -> None:
        super().__init__()
        self.head, hidden = head, width * 11 // 4
        sizes = (width, width // 4, width // 4, width, hidden, hidden)
        self.q, self.k, self.v, self.o, self.gate, self.up = (
            nn.Linear(width, size, bias=False) for size in sizes
        )
        self.down = nn.Linear(hidden, width, bias=False)
        self.first, self.second = (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *past: Tensor) -> Tensor:
        def norm(y: Tensor, weight: Tensor) -> Tensor:
            wide = y.float()
            return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(y.dtype)

        def rotate(y: Tensor) -> Tensor:
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat([-second, first], -1) * sin

        y = norm(x, self.first)
        q, k, v = (_heads(layer(y), self.head) for layer in (self.q, self.k, self.v))
        q, k = rotate(q), rotate(k)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        x = x + self.o(attend(q, k, v, None, self.fused))
        y = norm(x, self.second)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Stack(nn.Module):
    def __init__(self, layer: type[nn.Module], count: int, width: int, head: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(width, head) for _ in range(count))

    def forward(self, x: Tensor, *shared: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, *shared)
        return x
