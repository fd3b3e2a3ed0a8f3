"""With `freeze`, a weight's own unpacking is folded into codes, however it is stored."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn
from torch.testing import assert_close

import rewrite

N, K = 128, 256
AWQ = [0, 4, 1, 5, 2, 6, 3, 7]


def words(*shape):
    return randint(-(2**31), 2**31, shape, dtype=torch.int32)


def octets(*shape):
    return randint(256, shape, dtype=torch.uint8)


def steps(*shape, dtype=torch.float32):
    return ((rand(shape) + 0.1) / 100).to(dtype)


def fields(packed, bits, axis):
    """Each word's fields, on a new axis after `axis`."""
    shifts = torch.arange(0, 8 * packed.itemsize, bits, dtype=packed.dtype)
    shifts = shifts.view(-1, *[1] * (packed.dim() - axis - 1))
    return (packed.unsqueeze(axis + 1) >> shifts) & (2**bits - 1)


def blocks(halves, count):
    return torch.cat(
        [steps(N * K // 32, halves).half().view(torch.uint8), octets(N * K // 32, count)], 1
    )


def gptq(bits, order):
    per = 32 // bits

    def weight(packed, zeros, scales, group):
        codes, zeros = fields(packed, bits, 0).flatten(0, 1), fields(zeros, bits, 1).flatten(1) + 1
        return (scales[group] * (codes - zeros[group])).T

    return lambda: (words(K // per, N), words(4, N // per), steps(4, N), order(K) // 64), weight


def awq(packed, zeros, scales):
    codes, zeros = (fields(t, 4, 1)[..., AWQ].flatten(1) for t in (packed, zeros))
    return ((codes - zeros.repeat_interleave(64, 0)) * scales.repeat_interleave(64, 0)).T


def q4_0(data):
    scales, both = data.split([2, 16], 1)
    codes = torch.cat([both & 15, both >> 4], 1).to(torch.int8) - 8
    return (scales.view(torch.float16).float() * codes).view(N, K)


def q5_1(data):
    scales, least = data[:, :4].view(torch.float16).float().unbind(1)
    high, low = fields(data[:, 4:8], 1, 1).flatten(1), fields(data[:, 8:], 4, 1).mT.flatten(1)
    return (scales[:, None] * (low | high << 4) + least[:, None]).view(N, K)


def hqq(packed, zeros, scales):
    return ((torch.cat([packed >> 4, packed & 15]).float() - zeros) * scales).reshape(N, K)


def hqq_in_place(packed, zeros, scales):
    codes = torch.empty(512, 64)
    codes[:256], codes[256:] = (packed & 0xF0) >> 4, packed & 15
    return codes.sub_(zeros).mul_(scales).reshape(N, K)


def by_columns(packed, scales):
    codes = torch.zeros(N, K, dtype=torch.int32)
    for at in range(8):
        codes[:, at::8] = (packed >> 4 * at) & 15
    return ((codes - 8).view(N, -1, 32) * scales).view(N, K)


def bitnet(packed):
    codes = torch.zeros(N, K, dtype=torch.uint8)
    for at in range(4):
        codes[32 * at : 32 * at + 32] = (packed & 3 << 2 * at) >> 2 * at
    return (codes.float() - 1) / 16


def q8_0(data):
    return (data[:, :2].view(torch.float16).float() * data[:, 2:].view(torch.int8).float()).view(
        N, K
    )


def nf4(packed, table, scales):
    return table[torch.stack([packed >> 4, packed & 15], -1).flatten(1).long()] * scales


def signed_nibbles(packed, scales):
    codes = torch.stack([packed << 4, packed], -1).flatten(1) >> 4
    return codes.float() / (1 / scales)


def by_blocks(codes, scales):
    return (codes.float().view(2, 64, 4, 64) * scales[:, None, :, None]).view(N, K)


def flat_groups():
    scales = steps(N, 8, 1) * (rand(N, 8, 1) > 0.3)
    return octets(N, 8, 32), scales, randn(N, 8, 1)


STORAGES = {
    "GPTQ": gptq(4, torch.arange),
    "GPTQ in another order": gptq(4, torch.randperm),
    "GPTQ with 2 bits": gptq(2, torch.arange),
    "GPTQ with 8 bits": gptq(8, torch.arange),
    "AWQ": (lambda: (words(K, N // 8), words(4, N // 8), steps(4, N)), awq),
    "Q4_0": (lambda: (blocks(1, 16),), q4_0),
    "Q5_1": (lambda: (blocks(2, 20),), q5_1),
    "HQQ": (lambda: (octets(256, 64), rand(512, 1) * 15, steps(512, 1)), hqq),
    "HQQ in place": (lambda: (octets(256, 64), rand(512, 1) * 15, steps(512, 1)), hqq_in_place),
    "columns in place": (lambda: (words(N, K // 8), steps(N, K // 32, 1)), by_columns),
    "BitNet": (lambda: (octets(N // 4, K),), bitnet),
    "Q8_0": (lambda: (blocks(1, 32),), q8_0),
    "signed nibbles": (lambda: (octets(N, K // 2).view(torch.int8), steps(N, 1)), signed_nibbles),
    "the high half first": (
        lambda: (octets(N, K // 2), steps(N, 1)),
        lambda p, scales: torch.stack([p >> 4, p & 15], -1).flatten(1).float() * scales,
    ),
    "signs": (lambda: (octets(N, K // 8),), lambda p: (fields(p, 1, 1).flatten(1) * 2.0 - 1) / 16),
    "float8 in blocks": (lambda: (randn(N, K).to(torch.float8_e4m3fn), steps(2, 4)), by_blocks),
    "a padded last group": (
        lambda: (randint(-8, 8, (N, 3, 96)).char(), steps(N, 3, 1)),
        lambda codes, scales: (codes * scales).flatten(1)[:, :K],
    ),
    "groups of one value": (flat_groups, lambda q, s, least: (q * s + least).flatten(1)),
    "a difference that wraps": (
        lambda: (octets(N, K), steps(N, 1)),
        lambda codes, scales: (codes - 100).short() * scales,
    ),
}
OTHERS = {
    "a table of values": (
        lambda: (octets(N, K // 2), randn(16), steps(N, 1)),
        lambda packed, table, scales: table[fields(packed, 4, 1).flatten(1).long()] * scales,
    ),
    "NF4": (lambda: (octets(N, K // 2), randn(16), steps(N, 1)), nf4),
    "a curve": (lambda: (octets(N, K), steps(N, 1)), lambda q, s: (q * s).tanh()),
    "a scale for each column": (lambda: (octets(N, K), steps(K)), lambda q, s: q * s),
    "rounding to float16": (
        lambda: (octets(N, K), steps(N, 1, dtype=torch.float16)),
        lambda codes, scales: (codes * scales).float(),
    ),
}


class Layer(nn.Module):
    def __init__(self, name):
        super().__init__()
        make, self.weight = (STORAGES | OTHERS)[name]
        for at, tensor in enumerate(make()):
            self.register_buffer(f"stored_{at}", tensor)

    def forward(self, x):
        return F.linear(x, self.weight(*self.buffers())).relu()


@pytest.mark.parametrize("name", [*STORAGES, *OTHERS])
@torch.no_grad()
def test_a_storage_is_fused_if_it_can_be_and_never_grows(name):
    model, x = Layer(name), randn(3, K)
    result = rewrite.optimize(model, (x,), freeze=True, check=False)
    assert result.report.counts["quantized_linear"] == (name in STORAGES)
    assert_close(result.module(x), model(x), atol=1e-4, rtol=1e-4)
    held = {**result.program.state_dict, **result.program.constants}.values()
    # Five bits take a byte, and each row has a scale and a zero, which may be floats.
    growth = 1.6 if name == "Q5_1" else 1.1
    assert sum(t.nbytes for t in held) <= growth * sum(t.nbytes for t in model.buffers()) + 4 * N


@pytest.mark.parametrize("name", ["GPTQ in another order", "AWQ", "Q8_0", "HQQ in place"])
@torch.no_grad()
def test_other_weights_are_folded_by_the_same_steps(name):
    torch.compiler.reset()
    x = randn(3, K)
    for _ in range(2):  # the second finds the first's program
        model = Layer(name)
        want = model(x)
        rewrite.accelerate(model, freeze=True, check=False)(x)
        with rewrite.record_kernels() as calls:
            assert_close(model(x), want, atol=1e-4, rtol=1e-4)
        assert [call.operator for call in calls] == ["quantized_linear"]
    model.stored_0.copy_(Layer(name).stored_0)
    assert_close(model(x), rewrite.restore(model)(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "weight",
    [
        lambda q, s: torch.add(q * s, s, alpha=3),
        lambda q, s: torch.div(q, 2, rounding_mode="floor") * s,
        lambda q, s: (q * s * 64).to(torch.float8_e4m3fn).bfloat16() / 64,
        lambda q, s: (q * s).clamp(max=1.3),
    ],
)
@torch.no_grad()
def test_a_step_that_half_precision_would_hide_is_not_lost(weight):
    model = Layer("a curve")
    model.stored_0, model.stored_1 = model.stored_0.view(torch.int8), model.stored_1.bfloat16()
    model.weight, x = lambda q, s: weight(q.bfloat16(), s), torch.eye(K, dtype=torch.bfloat16)
    module = rewrite.optimize(model, (x,), freeze=True, check=False).module
    assert_close(module(x), model(x), atol=0, rtol=2**-7)
