import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import randn

import rewrite
from rewrite.demo import Encoder
from tests.acceptance.cases import Plain
from tests.acceptance.check import compare, count_ops
from tests.engine.support import optimized, traced

PRODUCTS = [
    lambda q, k: q @ k.mT,
    lambda q, k: torch.matmul(input=q, other=k.transpose(k.dim() - 1, -2)),
    lambda q, k: torch.einsum("...qd,...kd->...qk", q, k),
    lambda q, k: torch.einsum("...kd,...qd->...qk", k, q),
    lambda q, k: (q * 0.3) @ (k.mT / 2),
    lambda q, k: flat(q).bmm(flat(k).mT).view(*q.shape[:-1], k.shape[-2]),
]
SCALES = [
    lambda s: s,
    lambda s: s / math.sqrt(8),
    lambda s: -0.4 * s,
    lambda s: s.mul_(0.5),
    lambda s: s / torch.tensor(9.0).sqrt(),
    lambda s: (s / 3).tanh() * 3,
    lambda s: s.clamp(-1, 2),
]
MASKS = [
    lambda s, bias, hide: s,
    lambda s, bias, hide: s + bias,
    lambda s, bias, hide: bias + s + hide,
    lambda s, bias, hide: torch.add(s, bias, alpha=0.5),
    lambda s, bias, hide: s.masked_fill(hide, -math.inf),
    lambda s, bias, hide: (s - bias).masked_fill_(hide, -1e4),
    lambda s, bias, hide: torch.where(hide, torch.full_like(s, -50.0), s) + bias,
    lambda s, bias, hide: torch.maximum(s + bias, torch.tensor(-1.0)),
]
SOFTMAXES = [
    lambda s: s.softmax(-1),
    lambda s: F.dropout(F.softmax(s, s.dim() - 1), 0.1, training=False),
    lambda s: s.softmax(-1, torch.float64).float(),
    lambda s: (s - s.amax(-1, keepdim=True).detach()).softmax(-1),
    lambda s: (e := (s - s.max(-1, keepdim=True).values).exp()) / e.sum(-1, keepdim=True),
]
MIXES = [
    lambda w, v: w @ v,
    lambda w, v: torch.einsum("...qk,...kd->...qd", w, v),
    lambda w, v: torch.bmm(flat(w), flat(v)),
]


def flat(x):
    return x.reshape(-1, *x.shape[-2:])


def fused_calls(result):
    target = torch.ops.rewrite.attention.default
    names = [argument.name for argument in target._schema.arguments]
    nodes = result.program.graph.find_nodes(op="call_function", target=target)
    return [dict(zip(names, node.args, strict=False)) for node in nodes]


@settings(max_examples=120)
@given(
    st.tuples(*map(st.sampled_from, (PRODUCTS, SCALES, MASKS, SOFTMAXES, MIXES))),
    st.lists(st.integers(1, 3), max_size=3),
    st.tuples(*[st.integers(1, 6)] * 4),
    st.data(),
)
def test_any_spelling_of_any_shape_fuses_and_agrees(steps, batch, sizes, data):
    product, scale, mask, softmax, mix = steps
    length, keys, width, value_width = sizes

    def attention(q, k, v, bias, hide):
        return mix(softmax(mask(scale(product(q, k)), bias, hide)), v)

    def mask_shape():
        shape = [data.draw(st.sampled_from([size, 1])) for size in (*batch, length, keys)]
        return shape[data.draw(st.integers(0, len(batch) + 1)) :]

    q, k, v = (
        randn(*batch, length, width),
        randn(*batch, keys, width),
        randn(*batch, keys, value_width),
    )
    inputs = q, k, v, randn(mask_shape()), torch.rand(mask_shape()) < 0.4
    assert optimized(attention, *inputs).report.counts["attention"] == 1


def test_the_3d_form_runs_on_the_fused_cpu_kernel():
    model, x = Encoder(32, 4, 2, 40).eval(), randn(2, 80, 40)
    result = optimized(model, x)
    with torch.no_grad(), torch.profiler.profile() as profile, rewrite.record_kernels() as calls:
        result.module(x)
    ran = [event.name for event in profile.events()]
    assert [call.backend for call in calls if call.operator == "attention"] == ["native"] * 2
    assert not any("softmax" in name or "attention_math" in name for name in ran)


@pytest.mark.parametrize("masked", [False, True])
def test_heads_are_not_copied_into_the_batch(masked):
    def attention(q, k, v, mask):
        q, k, v = (x.transpose(1, 2).reshape(6, 5, 8) for x in (q, k, v))
        scores = torch.bmm(q, k.mT)
        scores = (scores.view(2, 3, 5, 5) + mask).view(6, 5, 5) if masked else scores
        return torch.bmm(scores.softmax(-1), v)

    (call,) = fused_calls(optimized(attention, *(randn(2, 5, 3, 8) for _ in "qkv"), randn(5, 5)))
    assert [call[name].target._opname for name in "qkv"] == ["transpose"] * 3


def test_a_mask_keeps_its_own_shape_when_heads_are_folded_into_the_batch():
    def attention(q, k, v, mask):
        scores = (torch.bmm(q, k.mT).view(2, 3, 5, 7) + mask).view(6, 5, 7)
        return torch.bmm(scores.softmax(-1), v)

    inputs = randn(6, 5, 8), randn(6, 7, 8), randn(6, 7, 8), randn(2, 1, 5, 7)
    (call,) = fused_calls(optimized(attention, *inputs))
    assert call["bias"].op == "placeholder"


@pytest.mark.parametrize("core", [False, True])
@pytest.mark.parametrize(
    "repeat",
    [
        lambda x: x.repeat_interleave(3, 1),
        lambda x: x[:, :, None].expand(2, 2, 3, 7, 8).reshape(2, 6, 7, 8),
    ],
)
def test_grouped_keys_and_values_are_not_copied(repeat, core):
    model = Plain(lambda q, k, v: (q @ repeat(k).mT).softmax(-1) @ repeat(v))
    inputs = randn(2, 6, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 8)
    program = torch.export.export(model, inputs)
    result = rewrite.optimize(program.run_decompositions() if core else program)
    (call,) = fused_calls(result)
    assert call["k"].op == call["v"].op == "placeholder"
    assert compare(model, result.module, inputs) == []


def test_heads_that_are_tiled_are_not_taken_for_groups():
    def attention(q, k, v):
        k, v = (x[:, None].expand(2, 2, 2, 7, 8).reshape(2, 4, 7, 8) for x in (k, v))
        return (q @ k.mT).softmax(-1) @ v

    assert fused_calls(
        optimized(attention, randn(2, 4, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 8))
    )


def future(offset=1):
    return torch.ones(5, 5, dtype=torch.bool).triu(offset)


@pytest.mark.parametrize(
    "mask, flags",
    [
        (lambda s: s.masked_fill(future(), -math.inf), {"causal": True}),
        (lambda s: s + torch.full((5, 5), -1e4).triu(1), {"causal_bias": -1e4}),
        (lambda s: s.masked_fill(future(9), -math.inf) + torch.zeros(5), {}),
        (lambda s: s.masked_fill(future(2), -math.inf), None),
    ],
)
def test_constant_masks_become_a_flag_or_nothing(mask, flags):
    inputs = randn(3, 2, 5, 8).unbind()
    (call,) = fused_calls(optimized(lambda q, k, v: mask(q @ k.mT).softmax(-1) @ v, *inputs))
    assert (call.get("bias") is None and call.get("keep") is None) == (flags is not None)
    assert {name: call[name] for name in ("causal", "causal_bias") if call.get(name)} == (
        flags or {}
    )


@pytest.mark.parametrize("causal", [False, True])
def test_the_decomposition_of_pytorchs_own_attention_fuses(causal):
    def attention(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, None if causal else keep, is_causal=causal)

    keep = torch.rand(5, 5) > 0.3
    keep[2] = False
    inputs = *(randn(2, 5, 8) for _ in range(3)), keep
    program = torch.export.export(Plain(attention), inputs).run_decompositions()
    result = rewrite.optimize(program)
    assert fused_calls(result)[0]["safe"]
    # In torch 2.14 the decomposition itself has other strides than eager mode.
    assert compare(program.module(), result.module, inputs) == []
    torch.testing.assert_close(result.module(*inputs), attention(*inputs))


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda s: s.bfloat16().softmax(-1).float(),
        lambda s: s.softmax(-1, torch.bfloat16).float(),
        lambda s: (s - s.amax(-2, keepdim=True)).softmax(-1).sqrt(),
        lambda s: (e := s.exp()) / e.sum(-2, keepdim=True),
        lambda s: s.softmax(-2),
        lambda s: s.softmax(-1).mT,
    ],
)
def test_near_misses_are_left_alone(near_miss):
    module = traced(lambda q, k, v: near_miss(q @ k.mT) @ v, *(randn(4, 4, 4) for _ in range(3)))
    rewrite.apply(module)
    assert not count_ops(module, "attention")


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_a_fill_is_what_its_tensor_holds_and_not_what_was_written(dtype):
    def program(q, k, v, mask):
        return torch.where(mask > 0, q @ k.mT, torch.full_like(mask, -0.9)).softmax(-1) @ v

    result = optimized(program, *randn(3, 2, 4, 8), torch.eye(4).to(dtype))
    assert not fused_calls(result)
    (control,) = fused_calls(optimized(program, *randn(3, 2, 4, 8), torch.eye(4)))
    assert control["fill"] == pytest.approx(-0.9)


def test_a_product_in_float64_keeps_its_precision():
    def program(q, k, v, dtype=torch.float64):
        return (q.to(dtype) @ k.to(dtype).mT).softmax(-1).float() @ v

    result = optimized(program, randn(2, 4, 8) + 300, randn(2, 4, 8) / 1000 + 300, randn(2, 4, 8))
    assert not fused_calls(result)
    assert fused_calls(optimized(lambda *qkv: program(*qkv, torch.float32), *randn(3, 2, 4, 8)))


@pytest.mark.parametrize(
    "masked, control",
    [
        (lambda s, hide, low: s.masked_fill(hide, low), torch.float64),
        (lambda s, hide, low: s.masked_fill(hide, -math.inf).clamp(min=low), torch.float64),
        # A two-sided clamp is matched only on scores of float32 at most.
        (lambda s, hide, low: s.clamp(low, 2), torch.float32),
    ],
)
def test_a_number_that_only_float64_holds_keeps_its_meaning(masked, control):
    def fused_with(low, dtype):
        def program(q, k, v, hide):
            return masked((q @ k.mT).to(dtype), hide, low).softmax(-1).float() @ v

        hide = torch.ones(4, 4, dtype=torch.bool).triu()
        return fused_calls(optimized(program, *randn(3, 2, 4, 8), hide))

    assert not fused_with(-1e300, torch.float64)
    assert fused_with(-1e30, control)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_pattern_that_leaves_out_a_hint_matches_either_value(dtype):
    mine = rewrite.parse(
        "@stage(4)\nrule mine(q, k, v):\n"
        "    match: return fused.attention(q, k, v)\n"
        "    replace: return scaled_dot_product_attention(q, k, v, scale=1.0)"
    )
    rules, inputs = rewrite.builtin().only("attention"), tuple(torch.randn(3, 2, 5, 8).to(dtype))

    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    graph = rewrite.optimize(attend, inputs, rules=rules).program.graph
    (call,) = graph.find_nodes(op="call_function", target=torch.ops.rewrite.attention.default)
    assert (call.args[16:] == (True,)) == (dtype == torch.float16)
    assert rewrite.optimize(attend, inputs, rules=rules + mine).report.counts["mine"] == 1
