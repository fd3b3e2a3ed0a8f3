import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rewrite.kernels.cpu.attention import tiled as kernel
from rewrite.kernels.cpu.attention.masks import Block
from rewrite.kernels.cpu.jit import machine, targets
from rewrite.kernels.options import Extras
from tests.kernels import oracle
from tests.kernels.hard_cases import CASES, LOWEST, PLAIN
from tests.kernels.native.conftest import DOTS, TWINS, examples, on_targets
from tests.kernels.native.guards import guarded, tensors, thinned

attention = torch.ops.rewrite.attention
FLOAT, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16


def check(q, k, v, bias=None, keep=None, token_major=False, **options):
    got = attention(q, k, v, bias, keep, **options, token_major=token_major)
    assert (got.transpose(1, 2) if token_major else got).is_contiguous()
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    want = oracle.attention(q, k, v, bias, keep, **PLAIN | options)
    oracle.assert_matches(got.contiguous(), want, q.dtype)


@st.composite
def patterns(draw, shape):
    """Masks whose blocks hide all, nothing or some."""
    *_, queries, keys = shape
    rows, columns = torch.arange(queries)[:, None], torch.arange(keys)
    edge, reach = draw(st.integers(0, keys)), draw(st.integers(1, 120))
    kinds = [columns < edge, columns >= edge, columns <= rows, (columns - rows).abs() < reach]
    return (draw(st.sampled_from(kinds)) & torch.ones(shape, dtype=torch.bool)).clone()


@on_targets(
    "dtype,bias_dtype,keeps,dense,cap",
    (FLOAT, FLOAT, True, True, None),
    (FLOAT, None, True, True, None),
    (BRAIN, BRAIN, False, True, None),
    (FLOAT, None, False, True, 3.0),
    (HALF, FLOAT, True, True, None),
    (FLOAT, HALF, True, False, None),
    (BRAIN, None, True, True, None),
    (BRAIN, FLOAT, False, False, None),
    among=(*targets.TARGETS, *targets.TARGETS, DOTS, TWINS),
)
@examples
@given(st.data())
def test_any_sizes_strides_and_options(target, dtype, bias_dtype, keeps, dense, cap, data):
    draw = data.draw

    def choose(*values):
        return draw(st.sampled_from(values))

    batch, heads = choose(1, 2), choose(1, 2, 6)
    queries, keys = (draw(st.integers(1, 20) | st.integers(1, most)) for most in (300, 600))
    width, v_width = draw(st.integers(1, 64)), draw(st.integers(1, 64))
    q = draw(tensors((batch, heads, queries, width), dtype, dense=dense))
    k, v = (
        draw(
            tensors((choose(batch, 1), math.gcd(heads, choose(6, 2, 1)), keys, n), dtype, 1, dense)
        )
        for n in (width, v_width)
    )
    hiding, full = (-math.inf, torch.finfo(dtype).min, -3.0), (batch, heads, queries, keys)
    bias = keep = None
    if bias_dtype:
        bias = draw(tensors(draw(thinned(full)), bias_dtype, choose(0.0, 1.0), dense))
        value = choose(-math.inf, -3.0, *[torch.finfo(dtype).min] * (bias_dtype == dtype))
        bias.masked_fill_(~draw(patterns(bias.shape)), value)
    if keeps:
        keep = draw(tensors(draw(thinned(full)), torch.bool, dense=dense))
        keep = keep.copy_(draw(patterns(keep.shape))) if choose(True, True, False) else keep
    spoiled = choose(None, None, None, q, k, v, bias)
    if spoiled is not None:
        place = tuple(draw(st.integers(0, size - 1)) for size in spoiled.shape)
        spoiled[place] = choose(math.nan, *[math.inf, -math.inf] * (spoiled is not v))
    options = dict(
        scale=choose(1.0, 1.0, -1.0, 0.0) * width**-0.5,
        fill=choose(*hiding[:: 1 if dtype == FLOAT else 2]),
        causal=choose(False, True),
        causal_bias=choose(0.0, 0.0, 0.0, -math.inf, 2.0),
        safe=choose(False, True),
        low=choose(None, None, None, -1.0),
        high=choose(None, None, None, 1.0),
        floor=choose(None, None, None, *hiding),
    )
    check(q, k, v, bias, keep, choose(False, True), cap=cap, **options)


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("name", CASES)
def test_hard_cases(name, queries):
    call = CASES[name](queries)
    check(*call.args(), **call.options)


@pytest.mark.parametrize("target", [str(DOTS), str(TWINS)], indirect=True)
def test_every_tail_in_pairs(target):
    for size in range(1, 66):
        shapes = (size + 16, min(size, 64)), (size, min(size, 64)), (size, 65 - min(size, 64))
        check(*(guarded(torch.randn(1, 1, *shape, dtype=BRAIN)) for shape in shapes), scale=0.2)


@pytest.mark.parametrize("target", [str(DOTS)], indirect=True)
@pytest.mark.parametrize("sizes", [(120, -128, 0), (-124, 120, 0), (0, 0, -128), (0, 0, 125)])
def test_pairs_keep_denormals_that_matter(target, sizes):
    q, k, v = ((torch.randint(-3, 4, (1, 1, 33, 5)).double() * 2.0**n).to(BRAIN) for n in sizes)
    got = attention(q, k, v, scale=64.0 if sizes[0] else 1.0)
    scores = q.double() @ k.double().mT * (64 if sizes[0] else 1)
    want = scores.softmax(-1) @ v.double()
    torch.testing.assert_close(got.double(), want, rtol=0, atol=0.04 * 2.0 ** sizes[2])


def test_an_infinite_last_value_stays_infinite_in_pairs():
    q, k, v = (torch.randn(1, 1, 33, 4, dtype=BRAIN) for _ in range(3))
    v[..., -1, 0] = math.inf
    assert attention(q, k, v)[..., 0].isposinf().all()


def test_every_tail(target):
    for size in range(1, max(target.width, 32) + 2):
        width = min(size, 64)
        q, k, v = (guarded(torch.randn(1, 1, n, width)) for n in (size, size + 90, size + 90))
        bias, keep = (
            guarded(torch.randn(size, size + 90)),
            guarded(torch.rand(size, size + 90) > 0.2),
        )
        check(q, k, v, bias, keep, scale=0.2)


@pytest.mark.parametrize("queries", [1, 40])
def test_the_widest_head_and_huge_values(queries):
    q, k = (guarded(torch.randn(1, 1, n, kernel.MAX_HEAD_WIDTH)) for n in (queries, 700))
    check(q, k, guarded(torch.randn(1, 1, 700, 1000)), scale=0.03)
    check(q * 0, k, torch.full_like(k, 2e38))


@pytest.mark.parametrize("spelling", ["causal", "causal_bias", "keep", "bias", "sdpa"])
def test_blocks_above_the_diagonal_are_skipped(spelling, monkeypatch, tmp_path):
    """A kernel that spoils each block whose keys all lie ahead must still be right."""
    apply = Block.apply

    def spoiling(block, scores, highest):
        apply(block, scores, highest)
        with block.k.when(block.left >= block.top + block.height):
            scores.store(0, block.k.vector(math.nan))

    monkeypatch.setattr(Block, "apply", spoiling)
    monkeypatch.setattr(machine, "compiled", machine.compiled.__wrapped__)
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    (q, k, v), keep = torch.randn(3, 1, 2, 320, 16), torch.ones(320, 320, dtype=torch.bool).tril()
    options = {
        "causal": dict(causal=True),
        "causal_bias": dict(causal_bias=-1e4),
        "keep": dict(keep=keep, fill=LOWEST),
        "bias": dict(bias=torch.zeros(320, 320).masked_fill(~keep, LOWEST)),
        "sdpa": dict(keep=keep, sdpa=True),
    }[spelling]
    want = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(attention(q, k, v, scale=0.25, **options), want)
    if spelling == "causal":
        assert attention(q, k, v, scale=0.25).isnan().any()


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("dtype", [FLOAT, BRAIN])
def test_sdpa_keeps_pytorch_s_meaning(dtype, queries):
    q, (k, v) = torch.randn(2, 4, queries, 16).to(dtype), torch.randn(2, 2, 2, 200, 16).to(dtype)
    keep = (torch.arange(200) < 90).expand(2, 1, queries, 200).clone()
    keep[0, 0, 1] = False  # zeros, and not NaN
    k[1, 0, -1, 0] = math.nan  # a boolean mask is added, so it does not hide this
    for mask in (keep, torch.zeros(keep.shape, dtype=dtype).masked_fill(~keep, -math.inf)):
        masks = (None, mask) if mask is keep else (mask, None)
        got = attention(q, k, v, *masks, scale=0.25, sdpa=True)
        want = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        assert (got[0, :, 1] == 0).all() and got[1, :2].isnan().all()
        oracle.assert_matches(got, oracle.wide(want), dtype)


@on_targets(
    "dtype,kinds",
    (FLOAT, (FLOAT, torch.bool, FLOAT)),
    (BRAIN, (torch.bool, BRAIN, None)),
    (FLOAT, (None, None, HALF)),
)
@examples
@given(st.data(), st.booleans(), st.booleans())
def test_factors_and_sinks(target, dtype, kinds, data, causal, safe):
    draw = data.draw
    queries, keys = (draw(st.integers(1, 5) | st.integers(1, most)) for most in (100, 600))
    q, k, v = (draw(tensors((2, 2, length, 9), dtype)) for length in (queries, keys, keys))
    shapes = [(*draw(thinned((2, 2, queries))), columns) for columns in (keys, keys, 1)]
    extras = [
        kind
        and guarded(torch.randn(shape) > 0 if kind == torch.bool else torch.randn(shape).to(kind))
        for kind, shape in zip(kinds, shapes, strict=True)
    ]
    if kinds[2]:
        extras[2].view(-1)[0] = draw(st.sampled_from([0, 200, -math.inf, math.inf, math.nan]))
    keep, options = draw(patterns((1, 1, queries, keys))), dict(scale=0.3, causal=causal, safe=safe)
    got = attention(q, k, v, None, keep, **options, **Extras(*extras)._asdict())
    want = oracle.attention(q, k, v, None, keep, *extras, **PLAIN | options)
    oracle.assert_matches(got, want, dtype)
