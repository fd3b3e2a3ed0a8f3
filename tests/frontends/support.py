"""Small models, and ways to look at what the front ends did to them."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import rewrite

ROOT = Path(__file__).parents[2]
WIDTH, HEADS = 16, 4

RELU_TO_TANH = """
rule wrong(x: Float[...]):
    match: return relu(x)
    replace: return tanh(x)
"""


def attend(q, k, v, scale):
    return (q @ k.transpose(-1, -2) * scale).softmax(-1) @ v


class Block(nn.Module):
    """A transformer block that works on any number of its heads, as a shard has to."""

    def __init__(self):
        super().__init__()
        self.scale, self.eps, self.head = 0.4, 1e-5, WIDTH // HEADS
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def attention(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.gain
        q, k, v = (self.split(projection(y)) for projection in (self.q, self.k, self.v))
        return self.out(attend(q, k, v, self.scale).transpose(1, 2).flatten(2))

    def split(self, y):
        return y.view(*y.shape[:2], y.shape[2] // self.head, self.head).transpose(1, 2)

    def mlp(self, x):
        return self.down(F.gelu(self.up(x)))

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class ConvNet(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self[1].running_mean.normal_()
        self[1].running_var.uniform_(0.5, 2)
        self.eval()


def tokens(batch=2, length=5):
    return torch.randn(batch, length, WIDTH)


def total():
    """The sum of the reports since the last call."""
    return sum(rewrite.compile_reports(clear=True), rewrite.Report())


def gradients(call, module, *inputs):
    output = call(*inputs)
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return torch.autograd.grad((output * weights).sum(), list(module.parameters()))


def inductor_passes_only(module, inputs):
    """Inductor's decompositions, joint passes and freezing, with no code generated."""
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor.compile_fx import compile_fx

    def run_as_it_is(graph, *_, **__):
        # Generating code would fail on a call that only a rule can have left there.
        assert not {torch.ops.aten.gelu.default, torch.ops.aten.silu.default}.intersection(
            node.target for node in graph.graph.nodes
        )
        graph.recompile()
        return make_boxed_func(graph)

    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(module, inputs, inner_compile=run_as_it_is)


def python(*args, cwd=ROOT, **env):
    """Run a fresh interpreter, and return what it prints."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
