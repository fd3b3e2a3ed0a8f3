"""What `gpu.py` times on a GPU: the fused operators and whole models, each beside its rivals."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import rewrite
from benchmarks.gpu_parts import chains, models
from rewrite.demo import Encoder

Run = Callable[[], Any]
HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32
ops = torch.ops.rewrite


@dataclass(frozen=True)
class Contest:
    """Our way to compute something, and PyTorch's. The first rival's result is the reference."""

    ours: Run
    rivals: dict[str, Run]
    flops: float = 0.0
    targets: dict[str, float] = field(default_factory=dict)
    """The speed-up over a rival that we aim for on an H100."""
    is_model: bool = False
    """A model is timed with its host, and an operator on the device alone."""


@dataclass(frozen=True)
class Maker:
    """Builds the contests. A rehearsal on a CPU shrinks them all."""

    rehearses: bool

    @property
    def device(self) -> str:
        return "cpu" if self.rehearses else "cuda"

    def size(self, size: int, tiny: int) -> int:
        return min(size, tiny) if self.rehearses else size

    def randn(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    def padding(self, dtype: torch.dtype, batch: int, keys: int) -> Tensor:
        """Sequences from the whole length down to half of it."""
        lengths = torch.linspace(keys, keys / 2, batch, device=self.device)[:, None, None, None]
        hidden = torch.arange(keys, device=self.device) >= lengths
        return hidden.to(dtype) * torch.finfo(dtype).min

    def attention(
        self, dtype: torch.dtype, shape: tuple[int, ...], mask: str = "", group: int = 1
    ) -> Contest:
        batch, heads, queries, keys, width = map(self.size, shape, (1, group, 24, 24, 16))
        q = self.randn(dtype, batch, heads, queries, width)
        k, v = self.randn(dtype, 2, batch, heads // group, keys, width)
        bias, causal = (
            self.padding(dtype, batch, keys) if mask == "padding" else None,
            mask == "causal",
        )
        if mask == "window":
            seen = torch.ones(queries, keys, device=self.device).tril().triu(-keys // 4)
            bias = (1 - seen).to(dtype) * torch.finfo(dtype).min

        def sdpa(backend: SDPBackend) -> Tensor:
            named: Any = dict(is_causal=causal, enable_gqa=group > 1)
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(q, k, v, bias, **named)

        backends = {
            "flash": SDPBackend.FLASH_ATTENTION,
            "cudnn": SDPBackend.CUDNN_ATTENTION,
            "efficient": SDPBackend.EFFICIENT_ATTENTION,
        }
        options: Any = dict(scale=width**-0.5, causal=causal, half_scores=dtype != FLOAT)
        return Contest(
            partial(ops.attention, q, k, v, bias, **options),
            {name: partial(sdpa, backend) for name, backend in backends.items()},
            flops=4 * batch * heads * queries * keys * width / (1 + causal),
            targets={"flash": 1.15} if queries >= 1500 else {},
        )

    def linear(self, dtype: torch.dtype, *shape: int) -> Contest:
        m, n, k = map(self.size, shape, (70, 16, 32))
        x, weight, bias = (self.randn(dtype, *size) for size in ((m, k), (n, k), (n,)))
        weight *= k**-0.5
        rivals = {"cublas+gelu": lambda: F.gelu(F.linear(x, weight, bias))}
        return Contest(partial(ops.linear, x, weight, bias, "gelu"), rivals, 2 * m * n * k)

    def norm(self, dtype: torch.dtype, centred: bool, *shape: int) -> Contest:
        rows, width = map(self.size, shape, (4, 32))
        (x, residual), weight = self.randn(dtype, 2, rows, width), self.randn(dtype, width)
        ours, theirs = (
            (ops.add_layer_norm, F.layer_norm) if centred else (ops.add_rms_norm, F.rms_norm)
        )

        def eager() -> tuple[Tensor, Tensor]:
            return theirs(total := x + residual, (width,), weight, eps=1e-5), total

        return Contest(partial(ours, x, residual, weight, eps=1e-5), self._and_inductor(eager))

    def rotary(self, dtype: torch.dtype, *shape: int) -> Contest:
        batch, heads, length, width = map(self.size, shape, (1, 2, 5, 16))
        x = self.randn(dtype, batch, length, heads, width).transpose(1, 2)
        cos, sin = self.randn(dtype, 2, length, width)

        def eager() -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        return Contest(partial(ops.rotary, x, cos, sin), self._and_inductor(eager))

    def quantized(self, dtype: torch.dtype, *shape: int, codes: str) -> Contest:
        """`int4` has a scale for each 128 codes, and `int8` and `int8-dynamic` one for each row."""
        m, n, k = map(self.size, shape, (70, 16, 128))
        x, groups = self.randn(dtype, m, k), k // 128 if codes == "int4" else 1
        low, high = (0, 16) if codes == "int4" else (-127, 128)
        each = torch.randint(low, high, (n, k), device=self.device, dtype=torch.int8)
        scales = (self.randn(dtype, n, groups).abs() + 1) * k**-0.5 / high
        if codes == "int4":
            pairs, zeros = (
                each.byte()[:, ::2] | each.byte()[:, 1::2] << 4,
                torch.full_like(scales, 8),
            )
            ours = partial(ops.quantized_linear, x, pairs, scales, zeros)
            rivals = self._and_inductor(partial(chains.int4_linear, x, pairs, scales))
            if not self.rehearses:
                rivals["tinygemm"] = chains.tinygemm(x, pairs, scales)
        elif codes == "int8":
            ours = partial(ops.quantized_linear, x, each, scales)
            rivals = self._and_inductor(partial(chains.int8_linear, x, each, scales))
        else:
            ours = partial(ops.quantized_linear, x, each, scales, quantize="symmetric", low=-127)
            rivals = self._and_inductor(partial(chains.dynamic_linear, x, each, scales))
        return Contest(ours, rivals, 2 * m * n * k)

    def experts(self, dtype: torch.dtype, *shape: int) -> Contest:
        tokens, count, choices, width, hidden = map(self.size, shape, (5, 4, 2, 16, 16))
        x = self.randn(dtype, tokens, width)
        up = self.randn(dtype, count, 2 * hidden, width) * width**-0.5
        down = self.randn(dtype, count, width, hidden) * hidden**-0.5
        shares, chosen = self.randn(dtype, tokens, count).softmax(-1).topk(choices)
        given = x, up, down, chosen, shares
        ours = partial(ops.experts, *given, activation="silu", gated=True)
        rivals = self._and_inductor(partial(chains.grouped_experts, *given))
        return Contest(ours, rivals, 6 * tokens * choices * width * hidden)

    def _and_inductor(self, eager: Run) -> dict[str, Run]:
        torch.compiler.reset()
        backend = "eager" if self.rehearses else "inductor"
        return {"eager": eager, "inductor": torch.compile(eager, backend=backend)}

    def whisper(self, batch: int) -> Contest:
        frames, small = self.size(3000, 40), dict(width=32, heads=2, layers=1)
        model = Encoder(frames=frames, **small if self.rehearses else {})
        x = self.randn(HALF, self.size(batch, 1), 80, frames)
        return self._model(model, (x,), {"eager": 4.1} if batch == 32 else {})

    def bert(self, batch: int, length: int) -> Contest:
        batch, length, width = self.size(batch, 2), self.size(length, 8), self.size(768, 32)
        model = models.Stack(models.BertLayer, self.size(4, 1), width, self.size(64, 16))
        inputs = self.randn(HALF, batch, length, width), self.padding(HALF, batch, length)
        return self._model(model, inputs, {})

    def llama(self, length: int, past: int) -> Contest:
        length, width, head = self.size(length, 20), self.size(2048, 64), self.size(128, 16)
        model = models.Stack(models.LlamaLayer, self.size(4, 1), width, head)
        angles = self.randn(BRAIN, length, head // 2).repeat(1, 2)
        inputs = self.randn(BRAIN, 1, length, width), angles.cos(), angles.sin()
        cache = 1, width // head // 4, self.size(past, 20), head
        return self._model(
            model, (*inputs, *(self.randn(BRAIN, *cache) for _ in range(2) if past)), {}
        )

    def _model(self, model: nn.Module, inputs: tuple[Tensor, ...], targets: Any) -> Contest:
        model = model.to(self.device, inputs[0].dtype).eval()
        standard = models.use_sdpa(copy.deepcopy(model))
        rewritten = rewrite.optimize(model, inputs, freeze=True).module
        torch.compiler.reset()
        compiled = torch.compile(standard, backend="eager" if self.rehearses else "inductor")
        rivals = {"eager": model, "sdpa": standard, "inductor": compiled}
        runs: Any = {name: partial(rival, *inputs) for name, rival in rivals.items()}
        return Contest(partial(rewritten, *inputs), runs, targets=targets, is_model=True)


def contests(rehearses: bool) -> dict[str, Callable[[], Contest]]:
    """By name. The rows that tell most come first, in case time runs out."""
    make = Maker(rehearses)

    def row(build: Callable[..., Contest], dtype: torch.dtype, *sizes: Any, **more: Any) -> Any:
        words = [build.__name__, str(dtype).removeprefix("torch."), "x".join(map(str, sizes))]
        words += [f"{key}={value}" for key, value in more.items()]
        given = (sizes,) if build == make.attention else sizes
        return " ".join(words), partial(build, dtype, *given, **more)

    attention, linear = partial(row, make.attention), partial(row, make.linear)
    return dict(
        [
            ("model whisper float16 batch 32", partial(make.whisper, 32)),
            attention(HALF, 32, 6, 1500, 1500, 64),
            attention(HALF, 4, 16, 4096, 4096, 128),
            attention(HALF, 4, 16, 4096, 4096, 128, mask="causal"),
            linear(HALF, 48000, 1536, 384),
            attention(HALF, 32, 12, 512, 512, 64, mask="padding"),
            attention(BRAIN, 8, 32, 1, 4096, 128, group=4),
            linear(BRAIN, 1, 8192, 4096),
            ("add_rms_norm bfloat16 8192x4096", partial(make.norm, BRAIN, False, 8192, 4096)),
            ("add_layer_norm float16 48000x384", partial(make.norm, HALF, True, 48000, 384)),
            row(make.rotary, BRAIN, 4, 32, 2048, 128),
            row(make.quantized, BRAIN, 1, 8192, 4096, codes="int4"),
            row(make.quantized, BRAIN, 1, 8192, 4096, codes="int8"),
            row(make.quantized, BRAIN, 2048, 4096, 4096, codes="int4"),
            row(make.quantized, BRAIN, 2048, 4096, 4096, codes="int8"),
            row(make.quantized, BRAIN, 2048, 4096, 4096, codes="int8-dynamic"),
            row(make.experts, BRAIN, 1, 128, 8, 2048, 768),
            row(make.experts, BRAIN, 2048, 128, 8, 2048, 768),
            row(make.experts, BRAIN, 2048, 8, 2, 4096, 14336),
            ("model llama bfloat16 decoding", partial(make.llama, 1, 2048)),
            ("model bert float16 batch 1", partial(make.bert, 1, 128)),
            attention(BRAIN, 1, 32, 2048, 2048, 128, mask="causal", group=4),
            attention(BRAIN, 1, 32, 4096, 4096, 128, mask="window"),
            attention(BRAIN, 1, 32, 1, 16384, 128, group=4),
            attention(HALF, 1, 12, 128, 128, 64),
            attention(HALF, 1, 32, 16384, 16384, 64),
            attention(FLOAT, 8, 12, 1024, 1024, 64),
            linear(HALF, 4096, 4096, 4096),
            linear(HALF, 128, 3072, 768),
            linear(FLOAT, 4096, 4096, 1024),
            ("add_rms_norm bfloat16 1x4096", partial(make.norm, BRAIN, False, 1, 4096)),
            ("model bert float16 batch 32", partial(make.bert, 32, 512)),
            ("model llama bfloat16 2048 tokens", partial(make.llama, 2048, 0)),
            ("model whisper float16 batch 1", partial(make.whisper, 1)),
        ]
    )
