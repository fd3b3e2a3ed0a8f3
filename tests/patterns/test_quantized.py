"""Weights that a user has quantised stay integers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn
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
    "the high half first": lambda m, x: F.linear(
        x, torch.stack([m.p >> 4, m.p & 15], -1).flatten(1).float() * m.row[:, None]
    ),
    "float8": lambda m, x: F.linear(x, m.q.to(torch.float8_e5m2).float() * m.row[:, None]),
}
OTHERS = {
    "a scale for each column": lambda m, x: F.linear(x, m.q.float() * x[0, 0]),
    "a difference that wraps": lambda m, x: F.linear(x, (m.q - 100).short().float() * m.row[:1]),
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


def configuration(name, rank=3):
    from torchao import quantization as ao

    uneven, by_32 = dict(act_mapping_type=ao.MappingType.ASYMMETRIC), ao.PerGroup(32)
    fixed = dict(act_quant_scale=torch.full([1] * rank, 0.03), granularity=ao.PerTensor())
    zero = dict(act_quant_zero_point=torch.full([1] * rank, 3, dtype=torch.int8))
    return {
        "int8": lambda: ao.Int8WeightOnlyConfig(),
        "int8 in groups": lambda: ao.Int8WeightOnlyConfig(granularity=by_32),
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, by_32),
        "float8": lambda: ao.Float8WeightOnlyConfig(),
        "symmetric": lambda: ao.Int8DynamicActivationInt8WeightConfig(),
        "asymmetric": lambda: ao.Int8DynamicActivationInt8WeightConfig(**uneven),
        "whole tensor": lambda: ao.Int8DynamicActivationInt8WeightConfig(
            granularity=ao.PerTensor()
        ),
        "static": lambda: ao.Int8StaticActivationInt8WeightConfig(**fixed),
        "static zero": lambda: ao.Int8StaticActivationInt8WeightConfig(**fixed, **zero, **uneven),
        "int8 by int4": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, by_32),
    }[name]()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(K, width, bias=width > 32) for width in (K, 32, 32))
        self.gate, self.up, self.down = nn.Linear(K, 96), nn.Linear(K, 96), nn.Linear(96, K)

    def forward(self, x):
        return *(head(x) for head in self.heads), x + self.down(F.silu(self.gate(x)) * self.up(x))


def assert_same_but_for_a_code(got, want):
    """The last result has a second rounding to codes, which the last bit of the first may move."""
    is_half = want[0].dtype == torch.bfloat16
    assert_close(got[:3], want[:3], **(dict(atol=0.04, rtol=0.02) if is_half else {}))
    assert_close(got[3], want[3], atol=0.04 if is_half else 2e-3, rtol=0.02 if is_half else 0)


def through(way, model, x, freeze=True):
    if way == "optimize":
        sizes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
        return rewrite.optimize(model, (x,), dynamic_shapes=sizes, freeze=freeze).module
    torch.compiler.reset()
    return rewrite.accelerate(copy.deepcopy(model), freeze=freeze)


def steps_between_kernels(run, x):
    """The operators that PyTorch itself runs in a call, but for views."""
    with torch.profiler.profile() as profile:
        run(x)
    names = {event.name for event in profile.events()}
    return names & {f"aten::{name}" for name in ("round", "amax", "mul", "mm", "addmm", "_int_mm")}


@pytest.mark.parametrize(
    ("name", "dtype", "way", "freeze"),
    [
        ("int8", torch.float32, "accelerate", True),
        ("int8", torch.bfloat16, "accelerate", False),
        ("int8 in groups", torch.bfloat16, "accelerate", True),
        ("int4", torch.float32, "accelerate", True),
        ("int4", torch.float32, "optimize", True),
        ("float8", torch.bfloat16, "optimize", True),
        ("symmetric", torch.float32, "optimize", True),
        ("symmetric", torch.bfloat16, "accelerate", True),
        ("symmetric", torch.float32, "optimize", False),
        ("asymmetric", torch.float32, "accelerate", False),
        ("whole tensor", torch.float32, "accelerate", True),
        ("static", torch.float32, "optimize", False),
        ("static zero", torch.float32, "accelerate", False),
        ("int8 by int4", torch.float32, "accelerate", True),
    ],
)
@torch.no_grad()
def test_torchao(name, dtype, way, freeze):
    from torchao.quantization import quantize_

    quantize_(model := Block().to(dtype).eval(), configuration(name))
    inputs = [randn(shape).to(dtype) for shape in ((2, 3, K), (4, 5, K))]
    fast = through(way, model, inputs[0], freeze)
    for x in inputs:
        assert_same_but_for_a_code(fast(x), model(x))
    with rewrite.record_kernels() as calls:
        fast(x)
    # Frozen, the projections are one product, and so is the gated unit.
    assert [call.operator for call in calls] == ["quantized_linear"] * (3 if freeze else 6)
    assert not steps_between_kernels(fast, x)


@pytest.mark.parametrize("way", ["optimize", "accelerate"])
@torch.no_grad()
def test_a_change_to_a_wrapped_weight_is_followed(way):
    from torchao.quantization import quantize_

    model, other, x = Block().eval(), Block().eval(), randn(2, 3, K)
    for each in (model, other):
        quantize_(each, configuration("int8"))
    fast = through(way, model, x)
    owner = model if way == "optimize" else fast
    fast(x), fast(x)
    for change in (
        lambda m: m.up.weight.scale.mul_(2),
        lambda m: setattr(m.gate.weight, "qdata", -m.gate.weight.qdata.clamp(min=-127)),
        lambda m: m.load_state_dict(other.state_dict()),
    ):
        for each in {model, owner}:
            change(each)
        assert_close(fast(x), model(x))


@torch.no_grad()
def test_a_graph_of_wrapped_weights_is_cached_by_their_settings():
    from torchao.quantization import quantize_

    x, paths = randn(2, 3, K), []
    for name in ("symmetric", "asymmetric", "symmetric"):
        quantize_(model := Block().eval(), configuration(name))
        assert_same_but_for_a_code(through("accelerate", model, x)(x), model(x))
        paths.append("compiled earlier" in str(rewrite.compile_reports(clear=True)[-1]))
    assert paths == [False, False, True]


@torch.no_grad()
def test_a_change_to_a_wrapper_s_settings_is_followed():
    from torchao.quantization import MappingType, quantize_

    quantize_(model := nn.Sequential(nn.Linear(K, K)).eval(), configuration("symmetric"))
    fast = through("accelerate", model, x := rand(2, 3, K))
    before = [fast(x) for _ in range(3)][-1]
    for each in (model, fast):
        each[0].weight.act_quant_kwargs.mapping_type = MappingType.ASYMMETRIC
    assert_close(fast(x), model(x))
    assert not torch.allclose(before, model(x), atol=1e-4)


@pytest.mark.parametrize(("way", "is_dynamic"), [("optimize", True), ("accelerate", False)])
@torch.no_grad()
def test_pt2e(way, is_dynamic):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    settings = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    exported = torch.export.export(Block().eval(), (x := randn(2, 3, K),)).module()
    observed = prepare_pt2e(
        exported, x86.X86InductorQuantizer().set_module_type_qconfig(nn.Linear, settings)
    )
    observed(x)
    model = convert_pt2e(observed)
    fast = (
        rewrite.optimize(model, (x,), freeze=True).module
        if way == "optimize"
        else through(way, model, x)
    )
    assert_same_but_for_a_code(fast(x), model(x))
    with rewrite.record_kernels() as calls:
        fast(x)
    assert [call.operator for call in calls] == ["quantized_linear"] * 3
    assert not steps_between_kernels(fast, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("way", ["accelerate", "optimize"])
@torch.no_grad()
def test_quantize_dynamic(way):
    from torch.ao import quantization as ao

    setting = ao.per_channel_dynamic_qconfig if way == "optimize" else ao.default_dynamic_qconfig
    model, other = (ao.quantize_dynamic(Block().eval(), {nn.Linear: setting}) for _ in range(2))
    x, original = randn(2, 3, K), copy.deepcopy(model)
    torch.compiler.reset()
    fast = through(way, model, x) if way == "optimize" else rewrite.accelerate(model, freeze=True)
    assert_same_but_for_a_code(fast(x), original(x))
    with rewrite.record_kernels() as calls:
        fast(x)
    assert [call.operator for call in calls] == ["quantized_linear"] * 3
    model.load_state_dict(other.state_dict())
    assert_same_but_for_a_code(fast(x), other(x))
    assert_same_but_for_a_code(copy.deepcopy(model)(x), other(x))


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
