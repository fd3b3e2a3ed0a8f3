"""Random encoders with masks, poolings and selections, on batches with NaNs in their padding."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import rewrite
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.runtime import lower
from rewrite.runtime.executor import Executor
from rewrite.runtime.liveness.hints import with_hints
from tests.engine.differential import assert_alike

WIDTH = 8
# Each gives `seen`, which broadcasts to [B, 2, S, S], from `mask`, which is [B, S].
MASKS = [
    *["mask[:, None, None]"] * 4,
    "mask[:, None, None].expand(B, 1, S, S)",
    "mask[:, None, None] & mask[:, None, :, None]",
    "mask[:, None, None] & torch.ones(S, S, dtype=torch.bool).tril()",
    "mask[:, None, None] | torch.eye(S, dtype=torch.bool)",
    "torch.stack([mask, mask.flip(1)], 1)[:, :, None]",
    "mask[:1, None, None]",
]
PROJECTIONS = [
    "q, k, v = (F.linear(y, w, m.b).view(B, S, 2, 4).transpose(1, 2) for w in (m.q, m.k, m.v))",
    "q, k, v = F.linear(y, m.qkv).view(B, S, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()",
    "q, k, v = (t.unflatten(2, (2, 4)).transpose(1, 2) for t in F.linear(y, m.qkv).chunk(3, -1))",
    "q, k, v = ((y.flatten(0, 1) @ w).view(B, S, 2, 4).transpose(1, 2) for w in (m.q, m.k, m.v))",
    "q, k, v = (F.linear(y.transpose(0, 1), w).view(S, B, 2, 4).permute(1, 2, 0, 3)"
    " for w in (m.q, m.k, m.v))",
]
HEADS = [
    *[""] * 4,
    "k, v = (t[:, :1].expand(-1, 2, -1, -1) for t in (k, v))",
    "q, k = (t * m.cos[:S] + torch.cat([-t[..., 2:], t[..., :2]], -1) * m.sin[:S] for t in (q, k))",
    "q, k = (F.rms_norm(t, (4,), eps=0.1) for t in (q, k))",
    "k, v = k.roll(1, 2), v.roll(1, 2)",
]
FILLS = ["-inf", "-inf", "-1e9", "torch.finfo(torch.float32).min", "-1e4", "-3.0"]
ATTENTIONS = [
    *["F.scaled_dot_product_attention(q, k, v, seen)"] * 3,
    "F.scaled_dot_product_attention(q, k, v, torch.where(seen, 0.0, {fill}).to(q.dtype))",
    "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
    *["(q @ k.mT / 2).masked_fill(~seen, {fill}).softmax(-1) @ v"] * 2,
    *["(q @ k.mT + torch.where(seen, 0.0, {fill})).softmax(-1) @ v"] * 2,
    "(q @ k.mT + m.near[:S, :S]).masked_fill(~seen, {fill}).softmax(-1) @ v",
    "(q @ k.mT + torch.where(seen, m.near[:S, :S], {fill})).clamp(min=-1e30).softmax(-1) @ v",
    "(q @ k.mT).masked_fill(~seen | m.future[:S, :S], {fill}).softmax(-1) @ v",
    "(q @ k.mT).softmax(-1) @ v",
    "((q.flatten(0, 1) @ k.flatten(0, 1).mT).masked_fill(~seen.expand(B, 2, S, S).flatten(0, 1),"
    " {fill}).softmax(-1) @ v.flatten(0, 1)).view(B, 2, S, 4)",
]
NORMS = ["F.layer_norm({}, (8,), m.g, m.b, 0.1)", "F.rms_norm({}, (8,), m.g, 0.1)", "{}"]
MLPS = [
    "F.linear(F.gelu(F.linear(y, m.q, m.b)), m.k)",
    "F.linear(F.silu(F.linear(y, m.q)) * F.linear(y, m.v), m.k) * m.g",
    "torch.addmm(m.b, y.reshape(-1, 8), m.v).relu().view(B, S, 8)",
    "F.linear(y, m.v).relu_()",
]
# Some of these read every row, and some make a NaN of a row of zeros or of a finite one.
DISTURBANCES = [
    *("h = h * mask[..., None]", "h = h.masked_fill(~mask[..., None], 0)", "h = h.cumsum(1) / S"),
    *("h = h + h.mean(1, keepdim=True)", "h = h / h.norm(dim=-1, keepdim=True)", "h = h.flip(1)"),
    *("h = h + m.near[:S, :8]", "h = h + h[:, :1]", "h = h + (h + 2).sqrt()", "h = h.tanh() ** 2"),
    *("out.append(h)", "out.append(h[:, -1] + 1)", "out.append(h[0] + 1)", "h = h.mul_(0.5)"),
    *("h = h.reshape(S, B, 8).transpose(0, 1)", "h = F.conv1d(h.mT, m.kernel, padding=1).mT"),
    *("h = h.masked_fill(~mask[..., None], inf)", "h = h / mask[..., None]", "h = h + x"),
    *("h = torch.cat([h[..., 4:], h[..., :4]], -1)", "h = torch.cat([h[:, 1:], h[:, :1]], 1)"),
    *("h = F.normalize(h, dim=-1)", "h = h.relu().log1p()", "h = (h + 1).log1p()", "h = F.elu(h)"),
    *(
        "h = h.log_softmax(-1)",
        "h = h.softmax(1)",
        "h = h * h[..., :1].tanh().expand_as(h)",
    ),
    *("h = h - h.amax(-1, keepdim=True)", "h = h.type_as(h.cumsum(1))", "h = h / h.clamp(min=0.5)"),
]
POOLINGS = [
    *(
        "h[:, 0]",
        "h[:, 0]",
        "h[:, -1]",
        "h[:, -1:]",
        "h[:, :2]",
        "h[:, 1::2]",
        "h.flatten(0, 1)[2]",
    ),
    *("h[torch.arange(B), at]", "h[torch.arange(B), at - S]", "h.index_select(1, at)"),
    "h.gather(1, at[:, None, None].expand(-1, 1, 8))",
    "(h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)",
    "(h * mask[..., None].expand(h.shape).to(h.dtype)).sum(1)",
    *("(mask[:, None].to(h.dtype) @ h)[:, 0]", "torch.einsum('bsd,bs->bd', h, mask.to(h.dtype))"),
    *("h.masked_fill(~mask[..., None], -9).amax(1)", "torch.where(mask[..., None], h, 0)"),
    *("torch.where(mask[..., None], 1, h)", "torch.where(mask[..., None], h, h * 2)", "h.mean(1)"),
    *("h * (mask / S)[..., None]", "(h.mT * mask[:, None]).sum(2)", "h[:, 0] + h[:, -1]"),
    "(h * (mask[..., None].expand(h.shape).float() * m.near[:S, :1].expand(h.shape))).sum(1)",
    "h.take_along_dim(at[:, None, None], 1)",
    "(F.linear(h, m.q).relu().log1p() * mask[..., None]).amax(1)",
]


@dataclass(frozen=True)
class Encoder:
    text: str
    way: str
    freeze: bool
    sizes: tuple[tuple[int, int], ...]

    def module(self):
        body = "".join(f"    {line}\n" for line in self.text.splitlines())
        scope = {"torch": torch, "F": F, "inf": torch.inf}
        exec(f"def forward(m, x, mask, at):\n{body}    return out", scope)
        module = type("Encoder", (torch.nn.Module,), {"forward": scope["forward"]})().eval()
        draw = torch.Generator().manual_seed(0)
        shapes = dict(q=(8, 8), k=(8, 8), v=(8, 8), qkv=(24, 8), b=(8,), g=(8,), kernel=(8, 8, 3))
        for name, shape in (shapes | dict(near=(99, 99), cos=(99, 4), sin=(99, 4))).items():
            module.register_buffer(name, torch.randn(shape, generator=draw) / 3)
        module.register_buffer("future", torch.ones(99, 99, dtype=torch.bool).triu(1))
        return module


def generate(seed):
    draw = random.Random(seed)
    lines = ["(B, S), h, out = mask.shape, x * 1, []", f"seen = {draw.choice(MASKS)}"]
    norm, is_first, mlp = draw.choice(NORMS), draw.random() < 0.5, draw.choice(MLPS)
    for layer in range(draw.choice([1, 1, 2, 2, 3])):
        if not layer or draw.random() < 0.2:
            attention = draw.choice(ATTENTIONS).format(fill=draw.choice(FILLS))
            steps = draw.choice(PROJECTIONS), draw.choice(HEADS)
        mixed = f"F.linear(({attention}).transpose(1, 2).flatten(2), m.v, m.g)"
        for before, block in ((steps, mixed), ((), mlp)):
            lines += [f"y = {norm.format('h') if is_first else 'h'}", *before]
            lines.append(f"h = {'{}' if is_first else norm}".format(f"h + {block}"))
            lines += [draw.choice(DISTURBANCES)] * (draw.random() < 0.12)
    lines.append(
        f"out.append({draw.choice(['F.linear({}, m.k)', '{}']).format(draw.choice(POOLINGS))})"
    )
    way = draw.choices(["aten", "pre_dispatch", "optimize", "accelerate"], [48, 48, 3, 1])[0]
    sizes = [(draw.choice([2, 3, 5]), draw.choice([6, 9, 20, 70, 97]))] * 4
    is_guarded = "take_along_dim" in lines[-1] or "::2" in lines[-1]  # by export itself
    if way == "accelerate" or (way == "optimize" and not is_guarded):
        sizes[2:] = (4, 7), (1, 11)
    return Encoder("\n".join(filter(None, lines)), way, draw.random() < 0.8, tuple(sizes))


def batch(draw, rows, length):
    noise = torch.Generator().manual_seed(draw.getrandbits(32))
    counts = torch.randint(int(draw.random() < 0.7), length + 1, (rows, 1), generator=noise)
    right, holes = torch.arange(length) < counts, torch.rand(rows, length, generator=noise) < 0.6
    mask = draw.choice([right, right, right.flip(1), holes, right | True])
    x = torch.randn(rows, length, WIDTH, generator=noise)
    if draw.random() < 0.4 and len(padded := (~mask).nonzero()):
        place = *draw.choice(padded.tolist()), draw.randrange(WIDTH)
        x[place] = draw.choice([torch.nan, torch.nan, torch.inf, -torch.inf])
    return x, mask, torch.randint(length, (rows,), generator=noise)


def rewritten(encoder, example):
    """The function, and a list that has its reports once it has run."""
    if encoder.way == "accelerate":
        torch.compiler.reset()
        rewrite.compile_reports(clear=True)
        return rewrite.accelerate(encoder.module(), freeze=encoder.freeze), rewrite.compile_reports
    if encoder.way == "optimize":
        free = torch.export.Dim.AUTO
        shapes = {0: free, 1: free}, {0: free, 1: free}, {0: free}
        done = rewrite.optimize(
            encoder.module(), example, dynamic_shapes=shapes, freeze=encoder.freeze
        )
        return done.module, lambda: [done.report]
    options = dict(tracing_mode="fake", _allow_non_fake_inputs=True)
    traced = make_fx(encoder.module(), pre_dispatch=encoder.way == "pre_dispatch", **options)(
        *example
    )
    report = rewrite_graph(traced, rewrite.builtin(), Context(freeze=encoder.freeze, no_grad=True))
    program = with_hints(lower.lower(traced.graph))
    constants = [getattr(traced, name) for name in lower.attributes(traced.graph)]
    return Executor(program, constants), lambda: [report.of(program)]


@torch.no_grad()
def check(encoder, seed):
    """Returns the reports."""
    draw, eager, exact = random.Random(seed), encoder.module(), encoder.module().double()
    batches = [batch(draw, *size) for size in encoder.sizes]
    run, reports = rewritten(encoder, batches[0])
    for number, (x, *rest) in enumerate(batches):
        results = run(x, *rest), eager(x, *rest), exact(x.double(), *rest)
        for got, want, truth in zip(*results, strict=True):
            assert_alike(got, want, truth, f"a result of call {number}")
    return reports()
