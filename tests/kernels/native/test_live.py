"""With the hint `live`, each live row is what it is without, and a dead one is finite."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.native.conftest import examples, on_targets
from tests.kernels.native.guards import guarded, tensors, thinned

ops = torch.ops.rewrite


def flags(draw, shape):
    share = draw(st.sampled_from([0, 0.02, 0.5, 0.5, 1]))
    live = torch.rand(draw(thinned((*shape, 1)))) < share
    is_sorted = live.dim() > 1 and draw(st.booleans())
    return guarded(live.sort(-2, descending=True)[0] if is_sorted else live)


def check(op, live, *args, **kwargs):
    results = [op(*args, **kwargs, live=hint) for hint in (live, None)]
    for got, want in zip(*(y if isinstance(y, tuple) else [y] for y in results), strict=True):
        assert torch.equal(got.where(live, 0), want.where(live, 0)) and got.isfinite().all()
    return got


@on_targets("kind", ("packed",), ("rows",), ("codes",))
@examples
@given(st.data())
def test_products(target, kind, data):
    draw = data.draw
    rows, depth, features = (draw(st.integers(1, n)) for n in (150, 900, 200))
    x, residual = (draw(tensors((2, rows, n), torch.float32)) for n in (depth, features))
    weight, live = draw(tensors((features, depth), torch.float32, 0.1)), flags(draw, (2, rows))
    terms = dict(activation="gelu", residual=residual, frozen=kind != "rows")
    if kind == "codes":
        codes = (weight * 99).to(torch.int8), torch.rand(features, 1)
        got = check(ops.quantized_linear, live, x, *codes, **terms)
    else:
        got = check(ops.linear, live, x, weight, **terms)
    assert rows <= 16 or not got.where(~live, 0).any()


def test_one_live_row_of_a_quantised_layer_is_rounded_as_among_others():
    x, live = torch.randn(9, 64), torch.arange(9)[:, None] == 4
    codes = torch.randint(-99, 99, (40, 64), dtype=torch.int8), torch.rand(40, 1)
    check(ops.quantized_linear, live, x, *codes, frozen=True)


@on_targets("name", ("add_layer_norm",), ("add_rms_norm",))
@examples
@given(st.data())
def test_norms(target, name, data):
    shape = 2, data.draw(st.integers(1, 150)), data.draw(st.integers(1, 200))
    x, residual = (data.draw(tensors(shape, torch.float32)) for _ in range(2))
    live = flags(data.draw, shape[:2])
    assert not check(getattr(ops, name), live, x, residual).where(~live, 0).any()


@on_targets("is_causal", (False,), (True,))
@examples
@given(st.data())
def test_attention(target, is_causal, data):
    length = data.draw(st.integers(20, 200))
    q, k, v = (data.draw(tensors((2, 3, length, 20), torch.float32)) for _ in range(3))
    keep = guarded(torch.arange(length) < torch.randint(1, length + 1, (2, 1, 1, 1)))
    live = flags(data.draw, (2, 3, length))
    got = check(ops.attention, live, q, k, v, keep=keep, causal=is_causal)
    assert not got.where(~live.expand(2, 3, length, 1).any(2, keepdim=True), 0).any()


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_the_library_gathers_the_live_rows_of_a_product(share, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    x, weight, factor = torch.randn(3, 50, 8), torch.randn(12, 8), torch.randn(3, 1, 6)
    live = torch.rand(50, 1) < share
    got, want = (
        ops.linear(x, weight, None, "silu", factor, gated=True, live=h) for h in (live, None)
    )
    torch.testing.assert_close(got, want.where(live, 0))


@pytest.mark.parametrize("live", [torch.ones(3, 1), torch.ones(3, 4, dtype=torch.bool)])
def test_a_hint_is_one_boolean_for_each_row(live):
    with pytest.raises(RuntimeError, match="live"):
        ops.rms_norm(torch.randn(3, 4), live=live)
