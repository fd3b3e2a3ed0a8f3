import torch

from rewrite.kernels.gpu.quantized import configs, quantized_linear
from tests.kernels import oracle
from tests.kernels.interpreted.inputs import Inputs, for_random_inputs


@for_random_inputs(12)
def test_any_call_matches_the_oracle(memory, seed):
    draw = Inputs(seed)
    m, n = draw.size(20) if draw.chance(0.6) else 64 + draw.size(70), draw.size(100)
    group, groups = draw.one_of(2, 10, 32, 64, 150), draw.one_of(1, 3, 5)
    x, bias, residual = draw.randn(m, group * groups), draw.randn(n), draw.randn(m, n)
    codes, zero = draw.one_of("int8", "pairs"), draw.one_of(None, torch.int8, x.dtype)
    stored = oracle.quantized(n, group * groups, groups, codes, x.dtype, zero)
    launch = dict(config=draw.choice(configs(draw.chip, x)), chip=draw.chip)
    got = memory.run(
        quantized_linear, x, *stored, bias, None, residual, activation="silu", **launch
    )
    floats = oracle.dequantized(*stored).to(x.dtype)
    want = oracle.linear(x, floats, bias, None, residual, activation="silu", gated=False)
    oracle.assert_matches(got, want, x.dtype)


def test_the_operator_reaches_the_kernel(monkeypatch):
    import rewrite

    monkeypatch.setenv("REWRITE_KERNELS", "triton")
    x, stored = torch.randn(2, 3, 64), oracle.quantized(5, 64, 2, "pairs", torch.float32, None)
    with rewrite.record_kernels() as calls:
        got = torch.ops.rewrite.quantized_linear(x, *stored, factor=x[..., :5], frozen=True)
    torch.testing.assert_close(got, x @ oracle.dequantized(*stored).float().T * x[..., :5])
    assert [call.backend for call in calls] == ["triton"]
