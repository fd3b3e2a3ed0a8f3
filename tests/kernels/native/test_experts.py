import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rewrite.replacements.operators.experts import OPERATOR
from tests.kernels import oracle
from tests.kernels.native.conftest import DOTS, TWINS, examples, on_targets, targets
from tests.kernels.native.guards import guarded, tensors

FLOAT, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16
NAMES = OPERATOR.tensors(OPERATOR.call._fields)
SWIGLU = dict(activation="silu", gated=True)
CLAMPED = dict(activation="quick_gelu", gated=True, interleaved=True, limit=1.0, offset=1.0)


def run(given, **options):
    held = (t if t is None else guarded(t) for t in given)
    return torch.ops.rewrite.experts(**dict(zip(NAMES, held, strict=True)), **options)


@on_targets(
    "dtype,codes,frozen,biased,gate",
    (BRAIN, None, True, True, CLAMPED),
    (BRAIN, None, False, False, SWIGLU),
    (FLOAT, None, True, False, SWIGLU),
    (FLOAT, None, False, True, CLAMPED),
    (HALF, "int4", True, True, dict(activation="gelu", gated=False)),
    (FLOAT, "uint4", False, False, SWIGLU),
    (FLOAT, "int8", False, True, SWIGLU),
    (FLOAT, torch.float8_e4m3fn, True, False, SWIGLU),
    among=(DOTS, TWINS, *targets.TARGETS),
)
@examples
@given(st.data())
def test_any_sizes_and_layouts(target, dtype, codes, frozen, biased, gate, data):
    def size(most):
        return data.draw(st.integers(1, 9) | st.integers(1, most))

    def stack(shape):
        is_turned = data.draw(st.booleans())
        found = data.draw(tensors((shape[0], *shape[:0:-1]) if is_turned else shape, dtype))
        return found.mT if is_turned else found

    hidden = size(150)
    sizes = size(9), size(1700), hidden, hidden * (1 + gate["gated"]), size(150), size(9)
    given = oracle.mixture(stack, dtype, codes, biased, size(3), size(140), sizes)
    oracle.assert_matches(run(given, frozen=frozen, **gate), oracle.experts(*given, **gate), dtype)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_a_token_reads_only_its_own_experts(frozen, tokens):
    given = oracle.mixture(torch.randn, FLOAT, None, True, 2, tokens, (6, 40, 24, 48, 40, 1))
    x, up, down, chosen, shares, *_ = given
    chosen[:, 0], chosen[:, 1] = 4, torch.tensor([4, 1, 6, -1]).repeat(tokens)[:tokens]
    want = oracle.experts(*given, **SWIGLU)
    up[[0, 2, 3, 5]] = down[[0, 2, 3, 5]] = shares[(chosen > 5) | (chosen < 0)] = torch.nan
    oracle.assert_matches(run(given, frozen=frozen, **SWIGLU), want, FLOAT)
    x[0, 3] = torch.nan
    spoilt = run(given, frozen=frozen, **SWIGLU).isnan()
    assert spoilt[0].all()
    assert not spoilt[1:].any()


def test_a_stack_that_grows_in_secret_is_not_read_as_it_was_packed():
    x, ups, downs = torch.randn(3, 16), torch.randn(4, 64, 16) / 4, torch.randn(4, 16, 64) / 8
    up, down, shares = ups[:2].data, downs[:2].data, torch.ones(3, 1)
    torch.ops.rewrite.experts(x, up, down, torch.full((3, 1), 1), shares, frozen=True)
    up.data, down.data = ups, downs
    got = torch.ops.rewrite.experts(x, up, down, torch.full((3, 1), 3), shares, frozen=True)
    torch.testing.assert_close(got, x @ ups[3].T @ downs[3].T)
