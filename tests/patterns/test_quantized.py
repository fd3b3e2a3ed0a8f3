"""Weights that a user has quantised stay integers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.match.index import Index
from tests.engine.support import traced

N, K, G = 24, 64, 4


def nibbles(p):
    return torch.stack([p & 15, p >> 4], -1).flatten(1)


def grouped(m, q):
    return ((q.view(N, G, -1).float() - m.zeros[..., None]) * m.scales[..., None]).view(N, K)


SPELLINGS = {
    "scaled weight": lambda m, x: F.linear(x, m.q.float() * m.row[:, None], m.b),
    "one scale": lambda m, x: x @ (m.q.float() * m.row[:1]).T,
    "zero point": lambda m, x: F.linear(x, (m.q.float() - m.zeros[:, :1].float()) * m.row[:, None]),
    "scaled product": lambda m, x: x @ m.q.float().T * m.row + m.b,
    "scaled linear": lambda m, x: F.linear(x, m.q.to(x.dtype)) * m.row,
    "groups": lambda m, x: F.gelu(F.linear(x, grouped(m, m.q), m.b)) + x[..., :N],
    "two in a byte": lambda m, x: F.linear(x, grouped(m, nibbles(m.p))).relu(),
    "centred nibbles": lambda m, x: F.linear(x, (nibbles(m.p).float() - 8) * m.row[:, None]),
}
OTHERS = {
    "a scale for each column": lambda m, x: F.linear(x, m.q.float() * x[0, 0]),
    "a difference that wraps": lambda m, x: F.linear(x, (m.q - 100).short().float() * m.row[:1]),
    "the high half first": lambda m, x: F.linear(
        x, torch.stack([m.p >> 4, m.p & 15], -1).flatten(1).float() * m.row[:, None]
    ),
}


class Layer(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling
        tensors = dict(row=randn(N) / 99, scales=randn(N, G) / 99, b=randn(N))
        tensors["q"], tensors["zeros"] = (torch.randint(-128, 128, (N, n)).char() for n in (K, G))
        tensors["p"] = torch.randint(256, (N, K // 2)).byte()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.spelling(self, x)


@pytest.mark.parametrize("name", [*SPELLINGS, *OTHERS])
@pytest.mark.parametrize("way", ["optimize", "frozen back end"])
@torch.no_grad()
def test_each_spelling_and_no_other(name, way):
    model, x = Layer((SPELLINGS | OTHERS)[name]), randn(2, 3, K)
    if way == "optimize":
        result = rewrite.optimize(model, (x,))
        got, report = result.module(x), result.report
    else:
        torch.compiler.reset()
        got = torch.compile(model, backend="rewrite", options={"freeze": True})(x)
        report = rewrite.compile_reports(clear=True)[-1]
    assert report.counts["quantized_linear"] == (name in SPELLINGS)
    assert_close(got, model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["scaled weight", "scaled product"])
@torch.no_grad()
def test_autocast_gives_the_dtype_that_it_gave(name):
    model, x = Layer(SPELLINGS[name]), randn(2, 3, K)
    module = rewrite.optimize(model, (x,)).module
    with torch.autocast("cpu"):
        assert_close(module(x), model(x), atol=0.2, rtol=0.02)


@pytest.mark.parametrize(
    ("bits", "group", "dtype", "freeze"),
    [
        (8, None, torch.float32, True),
        (8, None, torch.bfloat16, False),
        (8, 32, torch.bfloat16, True),
        (4, 32, torch.float32, True),
    ],
)
@torch.no_grad()
def test_torchao(bits, group, dtype, freeze):
    from torchao import quantization as ao

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(K, 96), nn.Linear(K, 96, bias=False)
            self.down = nn.Linear(96, K)

        def forward(self, x):
            return x + self.down(F.silu(self.gate(x)) * self.up(x))

    model, options = Gated().to(dtype), dict(granularity=ao.PerGroup(group)) if group else {}
    if bits == 8:
        ao.quantize_(model, ao.Int8WeightOnlyConfig(**options))
    else:
        ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, **options))
    torch.compiler.reset()
    inputs = [randn(shape).to(dtype) for shape in ((2, 3, K), (4, 5, K))]
    want = list(map(model, inputs))
    rewrite.accelerate(model, freeze=freeze)
    with rewrite.record_kernels() as calls:
        got = list(map(model, inputs))
    assert [call.operator for call in calls] == ["quantized_linear"] * 6
    assert rewrite.compile_reports(clear=True)[-1].counts == {"quantized_linear": 3}
    assert_close(got, want, **(dict(atol=0.04, rtol=0.02) if dtype == torch.bfloat16 else {}))


def test_a_rule_for_narrow_tensors_waits_until_a_graph_has_one():
    rules = rewrite.parse("""
rule narrowed(x: float32[N]):
    match: return trunc(x)
    replace: return x.to(int8).to(float32)

rule of_codes(q: int8[N]):
    match: return abs(relu(q.to(float32)))
    replace: return relu(q.to(float32))
""")
    index = Index(
        rules,
        GraphFacts(graph := traced(lambda x: x.relu().abs(), randn(4)), Fakes(graph), Context()),
    )
    assert not any(map(index.rules_at, graph.graph.nodes))
    result = rewrite.optimize(lambda x: x.trunc().relu().abs(), (randn(4),), rules=rules)
    assert result.report.counts == {"narrowed": 1, "of_codes": 1}
