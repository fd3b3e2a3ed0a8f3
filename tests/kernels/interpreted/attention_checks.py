from math import inf

import pytest
import torch

from benchmarks.gpu_parts.chips import CHIPS
from rewrite.kernels.gpu.attention import attention, configs
from tests.kernels import oracle
from tests.kernels.hard_cases import CASES, LOWEST, PLAIN
from tests.kernels.interpreted.inputs import Inputs, far_apart, for_random_inputs


def check(memory, args, options, **launch):
    got = memory.run(attention, *args, **options, **launch)
    want = oracle.attention(*args, **options)
    if launch.get("token_major"):
        got, want = got.transpose(1, 2), want.swapaxes(1, 2)
    oracle.assert_matches(got, want, args[0].dtype)


def random_call(draw):
    batch, kv_heads, group = draw.one_of((1, 1, 1), (2, 1, 1), (1, 2, 2), (2, 1, 2), (1, 1, 3))
    decoding = draw.chance(0.3)
    queries, keys = draw.size(16 if decoding else 160), draw.size(600 if decoding else 280)
    width = draw.one_of(1, 4, 8, 16, 20, 32, 64, 64, 80, 96, 128, 256)
    v_width = width if draw.chance(0.7) else draw.one_of(3, 8, 48, 128)
    if max(width, v_width) > 64:  # their tiles are small, and each costs the interpreter the same
        queries, keys = min(queries, 70), min(keys, 140)
    q = draw.randn(batch, kv_heads * group, queries, width)
    kv_batch = draw.one_of(batch, batch, 1)
    k, v = (draw.randn(kv_batch, kv_heads, keys, size) for size in (width, v_width))
    scores = (*q.shape[:3], keys)
    lowest = torch.finfo(draw.dtype).min

    def mask_shape():
        return [draw.one_of(size, 1) for size in scores[:3]] + [draw.one_of(*[keys] * 5, 1)]

    bias = keep = None
    if draw.chance(0.4):
        bias = draw.randn(*mask_shape(), dtype=draw.one_of(None, None, torch.float32))
        bias.masked_fill_(torch.rand(bias.shape) < draw.one_of(0, 0.5), draw.one_of(lowest, -inf))
    if draw.chance(0.3):
        keep = draw.scattered(torch.rand(mask_shape()) < draw.one_of(0.1, 0.8))
    if draw.chance(0.4):  # a band, as padding, windows and causal masks have
        rows = torch.arange(queries)[:, None] * draw.one_of(0, 1, 2)
        start, length = draw.one_of(-keys, draw.randrange(keys)), draw.size(2 * keys)
        band = (torch.arange(keys) - rows - start).remainder(3 * keys)[None, None] < length
        if draw.chance(0.5):
            keep = band
        else:
            bias = torch.where(band, q.new_zeros(()), draw.one_of(lowest, -inf, -1e4))
    if draw.chance(0.3):
        draw.spoil(q, k, v, bias)
    if draw.chance(0.3):
        bias, keep = (None if mask is None else mask.expand(scores) for mask in (bias, keep))
    options = dict(
        fill=draw.one_of(-inf, -inf, lowest, -1e4, 0.5),
        scale=draw.one_of(1.0, 1.0, 2.0, -1.0, 0.0) * width**-0.5,
        causal=draw.chance(0.35),
        causal_bias=draw.one_of(-inf, lowest, -1.5) if draw.chance(0.3) else 0.0,
        cap=draw.one_of(2.0, 50.0, -3.0) if draw.chance(0.2) else None,
        low=-0.7 if draw.chance(0.1) else None,
        high=0.9 if draw.chance(0.1) else None,
        floor=draw.one_of(lowest, -1.0) if draw.chance(0.15) else None,
        safe=draw.chance(0.5),
    )
    return (q, k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1), bias, keep), options


@for_random_inputs(15)
def test_any_call_matches_the_oracle(memory, seed):
    draw = Inputs(seed)
    args, options = random_call(draw)
    config = draw.choice(configs(draw.chip, *args, **options))
    check(memory, args, options, config=config, chip=draw.chip, token_major=draw.chance(0.3))


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("queries", [3, 40], ids=["decoding", "prefill"])
@pytest.mark.parametrize("name", CASES)
def test_hard_case(memory, name, queries):
    call = CASES[name](queries)
    check(memory, call.args(), call.options)


def qkv(heads, kv_heads, queries, keys, dtype=torch.float16):
    shapes = ((heads, queries), (kv_heads, keys), (kv_heads, keys))
    return tuple(torch.randn(1, *shape, 16).to(dtype) for shape in shapes)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "options",
    [dict(causal=True), dict(causal=True, fill=-1e4), dict(causal_bias=-65504.0)],
    ids=["infinite fill", "finite fill", "added"],
)
def test_tiles_above_the_diagonal_are_skipped(memory, options, arch):
    q, k, v = qkv(1, 1, 384, 384)
    padding = torch.zeros(1, 1, 1, 384, dtype=q.dtype).index_fill(3, torch.tensor([383]), -inf)
    bias = padding if arch == "sm_80" else None
    check(memory, (q, k, v, bias, None), PLAIN | options, chip=CHIPS[arch])
    tiles = memory.launches[-1][1]
    # One pass looks for values that are not finite; then tile i of n reads i/n of them.
    assert tiles > 1 and memory.passes_over(v) == pytest.approx(1 + (tiles + 1) / 2)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("hiding", ["keep", "lowest", "minus infinity", "standard keep"])
@pytest.mark.parametrize(
    ("seen", "share"),
    [
        (lambda rows, keys: keys[None] < 200, 256 / 512),
        (lambda rows, keys: keys[None] >= 400, 128 / 512),
        (lambda rows, keys: keys <= rows, (128 + 256) / 2 / 512),
        (lambda rows, keys: (keys - rows - 128).abs() < 60, 256 / 512),
    ],
    ids=["right padding", "left padding", "causal", "window"],
)
def test_tiles_that_a_mask_tensor_hides_are_skipped(memory, seen, share, hiding):
    q, k, v = qkv(1, 1, 256, 512)
    keep = seen(torch.arange(256)[:, None], torch.arange(512))[None, None]
    bias = torch.where(keep, q.new_zeros(()), -65504 if hiding == "lowest" else -inf)
    masks = (None, keep) if "keep" in hiding else (bias, None)
    check(memory, (q, k, v, *masks), PLAIN, standard="standard" in hiding)
    # One pass looks for values that are not finite. Then each of two tiles reads its share.
    assert memory.passes_over(v) == 1 + 2 * share


def test_a_mask_that_hides_nothing_is_read_once_for_all_heads(memory):
    q, k, v = qkv(4, 4, 128, 256)
    bias = q.new_zeros(1, 1, 128, 256)
    check(memory, (q, k, v, bias, None), PLAIN)
    assert memory.passes_over(bias) == 1


@pytest.mark.parametrize("queries", [3, 40], ids=["decoding", "prefill"])
def test_pytorch_s_own_boolean_mask_does_not_hide_a_nan_key(memory, queries):
    q, k, v = qkv(2, 2, queries, 300)
    keep, k[0, 0, -1, 0] = (torch.arange(300) < 100)[None, None, None], torch.nan
    got = memory.run(attention, q, k, v, None, keep, **PLAIN, standard=True)
    added = torch.where(keep, 0.0, -inf)
    oracle.assert_matches(got, oracle.attention(q, k, v, added, None, **PLAIN), q.dtype)
    assert got[0, 0].isnan().all() and got[0, 1].isfinite().all()


@pytest.mark.parametrize("keys", [20, 64, 200])
@pytest.mark.parametrize("causal", [False, True])
def test_an_overlapped_sweep_reads_each_tile_once(memory, keys, causal):
    args, options = (*qkv(1, 1, 130, keys), None, None), PLAIN | dict(causal=causal)
    passes = []
    for config in configs(CHIPS["sm_90"], *args, **options):
        if (config.block_m, config.block_n) == (128, 64):
            check(memory, args, options, config=config)
            passes.append((config.overlaps, memory.passes_over(args[2])))
    assert passes == [(False, passes[0][1]), (True, passes[0][1])]


def test_decoding_over_few_keys_takes_one_launch(memory):
    check(memory, (*qkv(4, 2, 2, 200), None, None), PLAIN, token_major=True)
    assert [launch[0] for launch in memory.launches] == ["attend"]


def test_plain_scores_are_computed_once_and_through_descriptors_on_hopper(memory):
    q, k, v = qkv(1, 1, 20, 256)
    check(memory, (q, k, v, None, None), PLAIN)
    assert memory.passes_over(k) == 1
    assert memory.launches[0][2].descriptors


def test_decoding_splits_the_keys_and_reads_them_once_for_a_group(memory):
    q, k, v = qkv(8, 1, 1, 1100)
    check(memory, (q, k, v, None, None), PLAIN)
    assert [launch[:2] for launch in memory.launches] == [("attend", 5), ("merge_splits", 8)]
    assert memory.passes_over(k) == 1


def test_a_fill_beyond_half_precision_stays_finite(memory):
    q, k, v = qkv(1, 1, 20, 20, torch.bfloat16)
    bias, keep = q.new_zeros(1, 1, 1, 20), torch.zeros(1, 1, 1, 20, dtype=torch.bool)
    got = memory.run(attention, q, k, v, bias, keep, **PLAIN | dict(fill=LOWEST))
    oracle.assert_matches(got, oracle.wide(v).mean(2, keepdims=True).repeat(20, 2), q.dtype)


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize(("queries", "arch"), [(1, "sm_80"), (20, "sm_80"), (20, "sm_90")])
@pytest.mark.parametrize("axis", ["batch", "head", "row"])
def test_offsets_past_two_to_the_31(memory, axis, queries, arch):
    shape, strides = {
        "batch": ((3, 1, 32, 16), (2**30 + 16, 0, 16, 1)),
        "head": ((1, 3, 32, 16), (0, 2**30 + 16, 16, 1)),
        "row": ((1, 1, 600, 16), (0, 0, 2**22, 1)),
    }[axis]
    kv = far_apart(torch.randn(shape).half(), *strides)
    q = kv[:, :, :: shape[2] // queries][:, :, :queries] if axis == "row" else kv[:, :, :queries]
    bias = None if axis == "row" else kv[:, :, :queries, :1]
    check(memory, (q, kv, kv, bias, None), PLAIN | dict(causal_bias=-inf), chip=CHIPS[arch])


@for_random_inputs(12)
def test_factors_and_sinks_match_the_oracle(memory, seed):
    draw = Inputs(seed)
    args, options = random_call(draw)
    rows, keys = [draw.one_of(size, 1) for size in args[0].shape[:3]], args[1].shape[2]
    before, after, sink = (draw.randn(*rows, columns) for columns in (keys, keys, 1))
    if draw.chance(0.3):
        draw.spoil(sink)
    extras = draw.one_of(
        (before > 0, None, None),
        (None, after, sink),
        (None, None, sink),
        (before.sigmoid(), after > 0, sink),
    )
    config = draw.choice(configs(draw.chip, *args, *extras, **options))
    check(memory, (*args, *extras), options, config=config, chip=draw.chip)
