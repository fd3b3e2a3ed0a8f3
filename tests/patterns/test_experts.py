"""Mixtures of experts, in the forms that people write."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import rewrite

E, K, H, S = 4, 32, 24, 2


def swiglu(y):
    gate, partner = y.chunk(2, -1)
    return F.silu(gate) * partner


def clamped(y):
    gate, partner = y[..., ::2].clamp(max=0.5), y[..., 1::2].clamp(-0.5, 0.5)
    return (partner + 1) * (gate * torch.sigmoid(gate * 1.702))


class Expert(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.gate, self.up = nn.Linear(K, H, bias), nn.Linear(K, H, bias)
        self.down = nn.Linear(H, K, bias)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    """`form(self, x, chosen, shares)` sends the tokens to the experts."""

    def __init__(self, form):
        super().__init__()
        self.form, self.router = form, nn.Linear(K, E)
        self.up, self.down = (nn.Parameter(randn(E, *s) / 5) for s in ((2 * H, K), (K, H)))
        self.up_turned, self.down_turned = (nn.Parameter(w.mT.contiguous()) for w in self.stacks)
        self.up_bias, self.down_bias = nn.Parameter(randn(E, 2 * H)), nn.Parameter(randn(E, K))
        self.experts = nn.ModuleList(Expert(bias=True) for _ in range(E))

    @property
    def stacks(self):
        return self.up, self.down

    def slice(self, e, x):
        return F.linear(swiglu(F.linear(x, self.up[e])), self.down[e])

    def turned(self, e, x):
        return (
            clamped(x @ self.up_turned[e] + self.up_bias[e]) @ self.down_turned[e]
            + self.down_bias[e]
        )

    def module(self, e, x):
        return self.experts[e](x)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(S)
        return self.form(self, x, chosen, shares)


def where_loop(expert):
    def form(m, x, chosen, shares):
        total = torch.zeros_like(x)
        for e in range(E):
            rows, slots = torch.where(chosen == e)
            total.index_add_(0, rows, expert(m, e, x[rows]) * shares[rows, slots, None])
        return total

    return form


def one_hot_loop(m, x, chosen, shares):
    total, mask = torch.zeros(x.shape, dtype=x.dtype), F.one_hot(chosen, E).permute(2, 1, 0)
    for e in range(E):
        slots, rows = torch.where(mask[e])
        y = m.module(e, x[None, rows].reshape(-1, K)) * shares[rows, slots].unsqueeze(-1)
        total.index_add_(0, rows, y.to(x.dtype))
    return total


def table(x, chosen, shares):
    return x.new_zeros(*x.shape[:-1], E).scatter_(-1, chosen, shares)


def masked_loop(m, x, chosen, shares):
    weights = table(x, chosen, shares)
    return sum(weights[..., e : e + 1] * m.slice(e, x) for e in range(E))


def compared_loop(m, x, chosen, shares):
    total = torch.zeros_like(x)
    for e in range(E):
        total = total + m.module(e, x) * (shares * (chosen == e)).sum(-1, keepdim=True)
    return total


def batched(m, x, chosen, shares):
    y = torch.bmm(x.repeat(E, 1).view(E, -1, K), m.up_turned) + m.up_bias[..., None, :]
    y = torch.bmm(clamped(y), m.down_turned) + m.down_bias[..., None, :]
    return (y * table(x, chosen, shares).T[..., None]).sum(0)


def summed(m, x, chosen, shares):
    y = torch.einsum("teh,ekh->tek", swiglu(torch.einsum("tk,ehk->teh", x, m.up)), m.down)
    return (y * table(x, chosen, shares).unsqueeze(-1)).sum(1)


def einsums(m, x, chosen, shares):
    y = torch.einsum("eth,ekh->etk", swiglu(torch.einsum("tk,ehk->eth", x, m.up)), m.down)
    weights = (F.one_hot(chosen, E) * shares[..., None]).sum(1)
    return torch.einsum("etk,te->tk", y, weights)


def grouped(m, x, chosen, shares):
    order = chosen.view(-1).argsort(stable=True)
    ends = torch.histc(chosen.view(-1).float(), E, 0, E).cumsum(0, dtype=torch.int32)
    y = swiglu(F.grouped_mm(x[order // S], m.up.mT, offs=ends))
    y = F.grouped_mm(y, m.down.mT, offs=ends) * shares.view(-1)[order, None]
    return torch.zeros_like(x).index_add(0, order // S, y)


STACKED = {
    "slices": where_loop(Mixture.slice),
    "turned": where_loop(Mixture.turned),
    **{form.__name__: form for form in (masked_loop, batched, summed, einsums, grouped)},
}
SEPARATE = {
    "modules": where_loop(Mixture.module),
    "one_hot": one_hot_loop,
    "compared": compared_loop,
}


def run(how, model, x, freeze):
    """The result, and the calls of `experts` that it took."""
    if how == "optimize":
        fast = rewrite.optimize(model, (x,), freeze=freeze).module
    else:
        fast = rewrite.accelerate(model, freeze=freeze)
    fast(x)
    with rewrite.record_kernels() as calls:
        return fast(x), [call.operator for call in calls].count("experts")


@pytest.mark.parametrize("how", ["optimize", "accelerate"])
@pytest.mark.parametrize(
    ("name", "freeze"),
    [*zip(STACKED, [False, True] * 4, strict=False), *((n, True) for n in SEPARATE)],
)
@torch.no_grad()
def test_each_form_is_one_call(how, name, freeze):
    dtype = torch.bfloat16 if name == "grouped" else torch.float32
    model, x = Mixture((STACKED | SEPARATE)[name]).to(dtype).eval(), randn(9, K).to(dtype)
    want = model(x)
    got, calls = run(how, model, x, freeze)
    assert calls == 1
    assert_close(got, want, **dict(rtol=0.03, atol=0.03) if name == "grouped" else {})


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss"])
@torch.no_grad()
def test_the_models_of_transformers_at_any_length(name):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=K, intermediate_size=H, moe_intermediate_size=H, vocab_size=50)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16, num_hidden_layers=1)
    config = transformers.AutoConfig.for_model(
        name, **sizes, num_local_experts=E, num_experts_per_tok=S
    )
    block = transformers.AutoModel.from_config(config).eval().layers[0].mlp
    for weight in block.parameters():
        weight.normal_()
    inputs = [randn(2, length, K) for length in (5, 2, 70)]
    wanted = list(map(block, inputs))
    assert run("accelerate", block, inputs[0], name != "mixtral")[1] == 1
    assert_close(list(map(block, inputs)), wanted, rtol=1e-4, atol=1e-3)


def skipping(m, x, chosen, shares):
    return where_loop(Mixture.slice)(m, x, chosen - 1, shares)


def other_rows(m, x, chosen, shares):
    total = torch.zeros_like(x)
    for e in range(E):
        rows, slots = torch.where(chosen == e)
        total.index_add_(0, slots, m.slice(e, x[rows]) * shares[rows, slots, None])
    return total


def two_orders(m, x, chosen, shares):
    """The rows are in the order of the tokens, and their shares in that of the choices."""
    total, mask = torch.zeros_like(x), F.one_hot(chosen, E).permute(2, 1, 0)
    for e in range(E):
        rows, slots = torch.where(chosen == e)[0], torch.where(mask[e])[0]
        total.index_add_(0, rows, m.slice(e, x[rows]) * shares[rows, slots, None])
    return total


def repeated(m, x, chosen, shares):
    return batched(m, x, chosen // 2, shares)


@pytest.mark.parametrize(
    ("form", "calls"),
    [
        (skipping, 1),
        (other_rows, 0),
        (two_orders, 0),
        (repeated, 0),
        (where_loop(lambda m, e, x: m.slice(E - 1 - e, x)), 0),
        (where_loop(lambda m, e, x: m.turned(e, x) if e else m.slice(e, x)), 0),
        (where_loop(Mixture.module), 0),  # their weights would be copied at each call
    ],
)
@torch.no_grad()
def test_what_only_looks_alike_keeps_its_result(form, calls):
    model, x = Mixture(form).eval(), randn(9, K)
    got, fused = run("optimize", model, x, False)
    assert fused == calls
    assert_close(got, model(x))


@torch.no_grad()
def test_the_top_of_the_histogram_goes_to_the_last_expert():
    model = Mixture(lambda m, x, chosen, shares: grouped(m, x, chosen + 1, shares))
    model, x = model.bfloat16().eval(), randn(9, K).bfloat16()
    got, calls = run("optimize", model, x, False)
    assert calls == 1
    assert_close(got, model(x), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("name", ["turned", "batched"])
def test_gradients_reach_the_router_and_the_experts(name):
    model, x = Mixture(STACKED[name]), randn(2, K, requires_grad=True)
    result = rewrite.optimize(model, (x,))
    assert result.report.counts.keys() & {"expert_loop", "dense_experts"}
    given = x, model.router.weight, model.up_turned, model.down_turned, model.up_bias
    got, want = (torch.autograd.grad(f(x).square().sum(), given) for f in (result.module, model))
    assert_close(got, want, rtol=1e-4, atol=1e-4)


def by_rows(codes, scales):
    return codes.to(torch.int8).to(scales.dtype) * scales[..., :1]


def in_pairs(codes, scales):
    each = torch.stack([codes & 15, codes >> 4], -1).flatten(2).float().unflatten(2, (2, -1))
    return ((each - 8) * scales[..., None]).flatten(2)


def in_halves(codes, scales):
    return (torch.cat([codes >> 4, codes & 15], -1).float() - 7) * scales[..., :1]


@pytest.mark.parametrize(
    ("unpack", "freeze"), [(by_rows, False), (in_pairs, True), (in_halves, True)]
)
@pytest.mark.parametrize("how", ["optimize", "accelerate"])
@torch.no_grad()
def test_quantised_stacks_stay_codes(how, unpack, freeze):
    def form(m, x, chosen, shares):
        y = swiglu(x @ unpack(m.up_codes, m.up_scales).mT) @ unpack(m.down_codes, m.down_scales).mT
        return (y * table(x, chosen, shares).T[..., None]).sum(0)

    model, x, per_byte = Mixture(form).eval(), randn(9, K), 1 if unpack is by_rows else 2
    for name, rows, depth in (("up", 512, K), ("down", K, 256)):
        codes = torch.randint(256, (E, rows, depth // per_byte), dtype=torch.uint8)
        model.register_buffer(f"{name}_codes", codes.char() if unpack is by_rows else codes)
        model.register_buffer(f"{name}_scales", randn(E, rows, 2) / (800 if per_byte == 1 else 50))
    want = model(x)
    if how == "optimize":
        result = rewrite.optimize(model, (x,), freeze=freeze)
        got, report = result.module(x), result.report
    else:
        got, report = rewrite.accelerate(model, freeze=freeze)(x), rewrite.compile_reports()[-1]
    assert report.counts["quantized_experts"] == 1
    assert_close(got, want)


@torch.no_grad()
def test_a_loop_over_quantised_layers():
    quantization = pytest.importorskip("torchao.quantization")
    model, x = Mixture(SEPARATE["modules"]).eval(), randn(9, K)
    quantization.quantize_(model.experts, quantization.Int8WeightOnlyConfig())
    result = rewrite.optimize(model, (x,), freeze=True)
    (call,) = result.program.graph.find_nodes(
        op="call_function", target=torch.ops.rewrite.experts.default
    )
    assert call.args[1].meta["val"].dtype == torch.int8
    assert_close(result.module(x), model(x))
