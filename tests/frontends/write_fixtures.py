"""Saves the programs with which `test_formats.py` holds later releases to this one's format.

`python -m tests.frontends.write_fixtures FOLDER RELEASE`. Run it on the oldest supported torch.
"""

import json
import sys

import torch
from torch import nn, randn
from torch.nn import functional as F

import rewrite

ops = torch.ops.rewrite


def joined(*results):
    return torch.cat([result.flatten() for result in results])


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Model(nn.Module):
    """Plain PyTorch, which the built-in rules rewrite."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.GroupNorm(2, 4), nn.SiLU())
        self.gate, self.up = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, image, angle, hide):
        x = rms_norm(self.stem(image).flatten(2).transpose(1, 2))
        q = x * angle.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angle.sin()
        x = rms_norm(x + (q @ q.mT / 2).masked_fill(hide, -torch.inf).softmax(-1) @ x)
        y = F.layer_norm(x + x.tanh(), [4])
        return F.silu(self.gate(y)) * self.up(y)


class Layers(nn.Module):
    """With the three modules below, it gives each argument a value that is not its default."""

    def forward(self, x, w, b, codes, nibbles):
        y, image, window = x.flip(0), x.view(1, 4, 2, 2), w.view(4, 2, 2, 1)
        last, scales = ("leaky_relu", y, x), w[:, :2]
        geometry = [1, 1], [0, 0], [1, 1], 2
        norm = dict(norm_mean=x[0], norm_var=b * b, norm_weight=x[1], norm_bias=x[2])
        return joined(
            ops.linear(x, torch.cat([w, y]), b.repeat(2), *last, True, True, True, 0.2),
            ops.quantized_linear(x, codes, scales),
            ops.quantized_linear(x, nibbles, scales, scales + 8, b, *last, True, 0.2),
            ops.conv(image, window, b, *geometry, image[:, :, :1], "leaky_relu", True, 0.2),
            ops.conv(
                image, window, None, [2, 2], *geometry[1:], transposed=True, output_padding=[1, 0]
            ),
            ops.conv(image, window, b, *geometry, frozen=False, **norm, eps=0.1),
            ops.group_norm(image, 2, b, -b, 0.1, "leaky_relu", 0.2, True),
            ops.rms_norm(x, b, 0.1, 1.0, True),
            ops.layer_norm(x, b, -b, 0.1, True),
            *ops.add_rms_norm(x, y, b, 0.1, 1.0, True),
            *ops.add_layer_norm(x, y, b, -b, 0.1, True),
            ops.rotary(x, w.cos(), w.sin(), True),
        )


class Attention(nn.Module):
    def forward(self, q, k, v, bias, keep):
        bounds = dict(cap=3.0, low=-1.0, high=1.5, floor=-2.0)
        factors = dict(score_factor=bias.cos(), weight_factor=bias.sin(), sink=bias[:, :1])
        return joined(
            ops.attention(q, k, v, bias, keep, -4.0, 0.5, True, True, token_major=True),
            ops.attention(q, k, v, causal_bias=-1.0, half_scores=True, **bounds, **factors),
            ops.attention(q, k, v, causal=True, sdpa=True),
        )


class Live(nn.Module):
    def forward(self, x, w, codes, live):
        results = (
            ops.attention(x, x, x, live=live),
            ops.linear(x, w, live=live),
            ops.quantized_linear(x, codes, w[:, :1], live=live),
            ops.rms_norm(x, live=live),
            ops.layer_norm(x, live=live),
            *ops.add_rms_norm(x, w, live=live),
            *ops.add_layer_norm(x, w, live=live),
        )
        return joined(*(result.where(live, 0) for result in results))


class Quantized(nn.Module):
    def forward(self, x, codes, scales):
        given = dict(x_scales=scales[0, :1].abs() / 50, x_zeros=codes[0, :1].clamp(max=9))
        layout, rounding = dict(gated=True, bits=2, group=4), dict(low=0, high=255, divide=True)
        own = dict(quantize="symmetric", per_row=False, eps=0.1)
        return joined(
            ops.quantized_linear(x, codes, scales, **layout, quantize="given", **given, **rounding),
            ops.quantized_linear(x, codes, scales, **layout, **own),
        )


class Experts(nn.Module):
    def forward(self, x, w, codes, chosen, shares):
        gate = "leaky_relu", 0.2, True, True, 0.5, 1.0
        plain = None, None, "relu", 0.01, False, False, None, 0.0, False
        tables = w[..., :1], w[..., 1:2], w[..., 2:3], w[..., 3:]
        return joined(
            ops.experts(x, w, w[..., :2], chosen, shares, w[:, 0], w[:, 1], *gate, True),
            ops.experts(x, codes, codes, chosen, shares, *plain, *tables, 2),
        )


class Helpers(nn.Module):
    def forward(self, x, by):
        # No backward pass is saved, so the operator that refuses one stands where nothing runs it.
        passed = torch.cond(by.sum() > 1e9, lambda x: ops._refuse_gradient(x), lambda x: -x, (x,))
        return joined(
            ops.autocast(x, torch.float16, True),
            ops.gelu(x),
            torch.inner(*ops.scale_rows(x, passed, by, True)),
            ops.no_gradient(x),
            ops._no_gradient_copy(x),
        )


def programs():
    """Each with its name, and the module that gives its expected result."""
    model, sizes = Model().eval(), ({0: torch.export.Dim("batch")}, None, None)
    inputs = randn(2, 3, 4, 4), randn(4, 4), torch.ones(4, 4).triu(1).bool()
    yield "model", rewrite.optimize(model, inputs, dynamic_shapes=sizes, freeze=True).program, model
    codes = torch.randint(-9, 9, (4, 4)).to(torch.int8), torch.randint(256, (4, 2)).byte()
    routing = torch.tensor([[0, 1], [1, 0], [1, 2]]), torch.full((3, 2), 0.4)
    qkv = (randn(1, 2, 3, 4) for _ in range(3))
    for module, inputs in (
        (Layers(), (randn(4, 4), randn(4, 4), randn(4), *codes)),
        (Attention(), (*qkv, randn(3, 3), randn(3, 3) > -0.5)),
        (Helpers(), (randn(2, 4), torch.rand(2, 1) + 1)),
        (Quantized(), (randn(4, 7), codes[1], randn(4, 2))),
        (Live(), (randn(4, 4), randn(4, 4), codes[0], torch.arange(4)[:, None] != 2)),
        (Experts(), (randn(3, 4), randn(2, 4, 4), codes[1].view(2, 4, 1), *routing)),
    ):
        yield type(module).__name__.lower(), torch.export.export(module, inputs), module


@torch.no_grad()
def write(folder, release):
    torch.manual_seed(0)
    for name, program, module in programs():
        for part in program.graph_module.modules():
            for node in part.graph.nodes:
                node.meta.pop("stack_trace", None)  # it holds local paths
        expected = json.dumps(module(*program.example_inputs[0]).tolist())
        torch.export.save(
            program, f"{folder}/{release}-{name}.pt2", extra_files={"eager": expected}
        )


if __name__ == "__main__":
    write(*sys.argv[1:])
