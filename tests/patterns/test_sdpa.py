"""Calls of `scaled_dot_product_attention`, and the copies around fused attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import rewrite
from rewrite.demo import Attention
from tests.acceptance.cases import Plain
from tests.engine.support import optimized

sdpa = F.scaled_dot_product_attention


def qkv(*batch, length=20, keys=20):
    return randn(*batch, length, 8), randn(*batch, keys, 8), randn(*batch, keys, 8)


def hidden_row():
    keep = torch.rand(20, 20) > 0.3
    keep[2] = False
    return keep


def repeated(x):
    return x[:, :, None].expand(2, 2, 3, 20, 8).reshape(2, 6, 20, 8)


CALLS = {
    "plain": lambda: (sdpa, *qkv(2, 3)),
    "rank 2": lambda: (sdpa, *qkv()),
    "rank 3": lambda: (sdpa, *qkv(3), hidden_row()),
    "rank 5": lambda: (sdpa, *qkv(2, 2, 3), hidden_row()),
    "boolean mask": lambda: (sdpa, *qkv(2, 3), hidden_row()),
    "added mask": lambda: (sdpa, *qkv(2, 3), randn(20, 20).masked_fill(~hidden_row(), -math.inf)),
    "causal": lambda: (lambda *x: sdpa(*x, is_causal=True, scale=0.7), *qkv(2, 3, length=9)),
    "one query": lambda: (sdpa, *qkv(2, 3, length=1)),
    "shared keys": lambda: (sdpa, randn(2, 3, 20, 8), *qkv(1, 1)[1:]),
    "other values": lambda: (sdpa, *qkv(2, 3)[:2], randn(2, 3, 20, 5)),
    "groups": lambda: (lambda *x: sdpa(*x, enable_gqa=True), randn(2, 6, 20, 8), *qkv(2, 2)[1:]),
    "repeats": lambda: (
        lambda q, k, v: sdpa(q, repeated(k), repeated(v)),
        *(randn(2, 6, 20, 8), *qkv(2, 2)[1:]),
    ),
    "transposed": lambda: (lambda x: sdpa(*[x.transpose(1, 2)] * 3), randn(2, 20, 3, 8)),
    "heads merged": lambda: (lambda *x: sdpa(*x).transpose(1, 2), *qkv(2, 3)),
    "float64": lambda: (sdpa, *(x.double() for x in qkv(2, 3)), hidden_row()),
}


@pytest.mark.parametrize("mode", ["auto", "library"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_rewritten_and_keeps_its_values_strides_and_hidden_rows(name, mode, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    function, *inputs = CALLS[name]()
    result = optimized(lambda *x: function(*x), *inputs)
    assert result.report.counts == {"sdpa_call": 1}
    with rewrite.record_kernels() as calls:
        result.module(*inputs)
    is_native = mode == "auto" and name != "float64"
    assert {call.backend for call in calls} == {"native" if is_native else "library"}


def test_the_library_path_is_pytorch_s_own_kernel(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    function, *inputs = CALLS["groups"]()
    module = optimized(function, *inputs).module
    with torch.profiler.profile() as profile:
        assert torch.equal(module(*inputs), function(*inputs))
    ran = [event.name for event in profile.events()]
    assert ran.count("aten::_scaled_dot_product_flash_attention_for_cpu") == 2


def test_gradients_are_those_of_the_function():
    inputs = [x.requires_grad_() for x in (*qkv(2, 3), randn(20, 20))]
    module = rewrite.optimize(Plain(lambda *x: sdpa(*x)), tuple(inputs)).module
    got, want = (torch.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (module, sdpa))
    torch.testing.assert_close(got, want)


def test_the_back_end_rewrites_the_kernel_that_the_call_has_become():
    inputs = *qkv(2, 3), hidden_row()
    compiled = torch.compile(lambda *x: sdpa(*x).transpose(1, 2).flatten(2), backend="rewrite")
    with torch.no_grad(), rewrite.record_kernels() as calls:
        torch.testing.assert_close(compiled(*inputs), sdpa(*inputs).transpose(1, 2).flatten(2))
    assert [(call.operator, call.backend) for call in calls] == [("attention", "native")]


def test_a_call_with_dropout_stays():
    assert not rewrite.optimize(Plain(lambda *x: sdpa(*x, dropout_p=0.5)), qkv(2, 3)).report.counts


@pytest.mark.parametrize(("device", "count"), [("cpu", 1), ("cuda", 0)])
def test_a_call_on_a_gpu_stays(device, count):
    graph = make_fx(lambda *x: sdpa(*x), pre_dispatch=True)(*qkv(2, 3))
    with FakeTensorMode():
        for node in graph.graph.nodes:
            node.meta["val"] = torch.empty(2, 3, 20, 8, device=device)
    assert rewrite.apply(graph).counts.get("sdpa_call", 0) == count


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.attend = attend

    def forward(self, x):
        projections = self.q, self.k, self.v
        heads = (p(x).view(2, 20, 4, 8).transpose(1, 2).contiguous() for p in projections)
        return self.out(self.attend(*heads).transpose(1, 2).contiguous().view(2, 20, 32))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Layer(sdpa),
        lambda: Layer(lambda q, k, v: (q @ k.mT).softmax(-1) @ v),
        lambda: Attention(32, 4),
    ],
    ids=["sdpa", "written out", "3D form"],
)
def test_nothing_is_copied_between_the_projections_and_attention(make):
    x = randn(2, 20, 32)
    result = optimized(make().eval(), x, freeze=True)
    assert result.report.counts["merge_qkv"] == 1
    with torch.no_grad(), torch.profiler.profile() as profile:
        result.module(x)
    ran = {event.name for event in profile.events()}
    assert "rewrite::attention" in ran and "aten::copy_" not in ran


def test_a_copy_stays_if_its_source_is_written_afterwards():
    def function(x):
        y = x * 2
        q = y.transpose(1, 2).contiguous()
        y.add_(1)
        return sdpa(q, q, q), y.sum()

    assert optimized(function, randn(2, 20, 3, 8)).report.counts == {"sdpa_call": 1}


@pytest.mark.parametrize(
    ("value", "kept"), [(True, False), (False, True), (0.0, False), (1.0, True)]
)
def test_a_constant_mask_that_changes_nothing_is_dropped(value, kept):
    def attend(q, k, v):
        return sdpa(q, k, v, torch.full((1, k.shape[2]), value))

    result = rewrite.optimize(Plain(attend), inputs := qkv(2, 3))
    (call,) = result.program.graph.find_nodes(
        op="call_function", target=torch.ops.rewrite.attention.default
    )
    assert (call.args[3:5] != (None, None)) == kept
    torch.testing.assert_close(result.module(*inputs), attend(*inputs))
