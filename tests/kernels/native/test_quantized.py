import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels import oracle
from tests.kernels.native.conftest import examples, on_targets
from tests.kernels.native.guards import guarded, tensors

quantized_linear = torch.ops.rewrite.quantized_linear
FLOAT, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16


@on_targets(
    "dtype,codes,zero,frozen",
    (FLOAT, "int8", torch.int8, True),
    (BRAIN, "int4", None, True),
    (FLOAT, "pairs", FLOAT, True),
    (HALF, "int8", None, False),
    (FLOAT, "int4", torch.int8, True),
    (FLOAT, "pairs", None, False),
)
@examples
@given(st.data())
def test_any_sizes_and_groups(target, dtype, codes, zero, frozen, data):
    rows, features = (data.draw(st.integers(1, 13) | st.integers(1, n)) for n in (110, 200))
    group = 2 * data.draw(st.integers(1, 20) | st.integers(1, 500))
    groups = data.draw(st.integers(1, max(1, 1700 // group)))
    depth = group * groups
    weight, scales, zeros = oracle.quantized(features, depth, groups, codes, dtype, zero)
    x, bias = data.draw(tensors((rows, depth), dtype)), data.draw(tensors((features,), dtype))
    stored = [t if t is None else guarded(t) for t in (weight, scales, zeros)]
    got = quantized_linear(x, *stored, bias, "relu", frozen=frozen)
    floats = oracle.dequantized(weight, scales, zeros)
    want = oracle.linear(x, floats, bias, None, None, activation="relu", gated=False)
    oracle.assert_matches(got, want, dtype)


def test_codes_that_outgrow_four_bits_are_packed_again():
    x, weight, scales = torch.ones(1, 2), torch.ones(3, 2, dtype=torch.int8), torch.ones(3, 1)
    for code in (-8, 7, 8, -9, 1):
        assert quantized_linear(x, weight.fill_(code), scales, frozen=True)[0, 2] == 2 * code
