import random

import pytest
import torch
from torch import randn
from torch.utils._python_dispatch import TorchDispatchMode

from rewrite.replacements.backends.aten import attention as library
from rewrite.replacements.backends.aten import blocked, flash
from rewrite.replacements.operators.attention import Attention, reference

from .support import DTYPES, INF, NAN, assert_close, double, events, kernels, ops

FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"
LOWEST = torch.finfo(torch.float32).min


def chain(
    q, k, v, bias=None, keep=None, fill=-INF, scale=1.0, safe=False, causal=False,
    causal_bias=0.0, cap=None, low=None, high=None, floor=None,
):  # fmt: skip
    """The definition, as a model would spell it."""
    k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) if x.dim() > 2 else x for x in (k, v))
    s = q @ k.mT * scale
    if cap is not None:
        s = cap * torch.tanh(s / cap)
    if low is not None or high is not None:
        s = s.clamp(low, high)
    if keep is not None:
        s = s.masked_fill(~keep, fill)
    future = torch.ones(s.shape[-2:], dtype=torch.bool).triu(1)
    if causal:
        s = s.masked_fill(future, fill)
    s = s + torch.zeros(future.shape, dtype=s.dtype).masked_fill(future, causal_bias)
    if bias is not None:
        s = s + bias
    if floor is not None:
        s = torch.maximum(s, torch.tensor(floor, dtype=s.dtype))
    weights = s.softmax(-1)
    if safe:
        weights = weights.masked_fill((s == -INF).all(-1, keepdim=True), 0)
    return weights.to(v.dtype) @ v


def check(*args, **options):
    got = ops.attention(*args, **options)
    assert got.is_contiguous()
    assert_close(got, chain(*args, **options))
    return got


def qkv(length=5, keys=7, batch=(2, 3), width=8):
    return randn(*batch, length, width), randn(*batch, keys, width), randn(*batch, keys, width)


def left_padded(length, *pads):
    keep = torch.ones(len(pads), 1, length, length, dtype=torch.bool).tril()
    for row, pad in zip(keep, pads, strict=True):
        row[..., :pad] = False
    return keep


def as_bias(keep, value=LOWEST, dtype=torch.float32):
    return torch.zeros(keep.shape, dtype=dtype).masked_fill(~keep, value)


@pytest.mark.usefixtures("either_path", "either_backend")
class TestWherePyTorchDiffersFromTheChain:
    @pytest.mark.parametrize("safe", [False, True])
    def test_a_row_of_minus_infinity(self, safe):
        bias = randn(5, 7)
        bias[1] = -INF
        row = check(*qkv(), bias, safe=safe)[:, :, 1]
        assert (row == 0).all() if safe else row.isnan().all()

    @pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST, 0.0, -30.0])
    def test_a_row_hidden_by_a_finite_fill_averages_the_values(self, fill):
        q, k, v = qkv(7)
        got = check(q, k, v, None, left_padded(7, 0, 3), fill=fill)
        assert_close(got[1, :, 0], v[1].mean(-2))

    def test_a_fill_overwrites_a_nan_key(self):
        q, k, v = qkv()
        k[..., 6, :] = NAN
        assert check(q, k, v, None, torch.arange(7) != 6).isfinite().all()
        assert check(q, k, v, causal=True).isfinite().all()

    def test_an_added_mask_does_not_hide_a_nan_key(self):
        q, k, v = qkv(300, 300, (1, 2))
        k[..., -1, :] = NAN
        assert check(q, k, v, as_bias(left_padded(300, 0))).isnan().all()
        assert check(q, k, v, causal_bias=LOWEST).isnan().all()

    def test_no_mask_hides_a_nan_value(self):
        q, k, v = qkv(600, 600, (1, 1))
        v[..., -1, 0] = NAN
        assert check(q, k, v, causal=True)[..., 0].isnan().all()

    def test_a_nan_bias_shows_through_a_fill(self):
        bias = randn(5, 7)
        bias[0, 6] = NAN
        assert check(*qkv(), bias, causal=True)[:, :, 0].isnan().all()

    @pytest.mark.parametrize("keys", [1, 7, 16, 40])
    def test_a_nan_query(self, keys):
        q, k, v = qkv(keys=keys)
        q[0, 0, 1, 0] = NAN
        assert check(q, k, v).isnan().sum() == 8

    @pytest.mark.parametrize("scale", [0.0, -0.5, 1e-50])
    def test_causal_with_a_scale_of_zero_or_less(self, scale):
        assert check(*qkv(), scale=scale, causal=True).isfinite().all()

    @pytest.mark.parametrize("shape", [(), (1,), (7,), (5, 1), (3, 1, 7), (2, 1, 1, 1)])
    def test_masks_of_any_rank(self, shape):
        check(*qkv(), randn(shape), torch.rand(shape) > 0.3, fill=-1e4)

    def test_no_keys_and_a_broadcast_batch(self):
        got = check(randn(2, 3, 5, 8), randn(1, 3, 0, 8), randn(1, 3, 0, 4))
        assert got.shape == (2, 3, 5, 4)

    def test_transposed_arguments(self):
        check(randn(2, 5, 3, 8).transpose(1, 2), randn(2, 3, 8, 7).mT, randn(2, 3, 8, 7).mT)

    def test_huge_values_stay_finite(self):
        q, k, v = qkv()
        assert check(q * 0, k, torch.full_like(v, 2e38)).isfinite().all()

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    @pytest.mark.parametrize("value", [-1e4, "lowest"])
    def test_a_half_precision_mask_swallows_the_scores_of_a_hidden_row(self, dtype, value):
        q, k, v = (x.to(dtype) for x in qkv(7))
        bias = as_bias(
            left_padded(7, 0, 3), torch.finfo(dtype).min if value == "lowest" else value, dtype
        )
        assert_close(check(q, k, v, bias, scale=0.2)[1, :, 0], v[1].mean(-2))


@pytest.mark.usefixtures("either_backend")
def test_a_skipped_key_that_outweighs_its_mask_still_counts():
    q, k, v = qkv(300, 300, (1, 1))
    q[..., 0, :], k[..., -1, :] = 40.0, 40.0
    for options in ({"bias": as_bias(left_padded(300, 0), -1e4)}, {"causal_bias": -1e4}):
        assert_close(check(q, k, v, **options)[..., 0, :], v[..., -1, :])


@pytest.mark.usefixtures("either_backend")
def test_a_mask_that_is_causal_but_for_one_element():
    q, k, v = qkv(300, 300, (1, 2))
    keep = left_padded(300, 0)
    keep[..., 130, 256] = True
    check(q, k, v, None, keep)
    check(q, k, v, as_bias(keep))


@pytest.mark.usefixtures("either_backend")
def test_half_precision_scores_do_not_overflow():
    q, k, v = (x.half() for x in qkv())
    for options in ({}, {"fill": 0.0, "causal": True}):
        got = ops.attention(q * 200, k * 200, v, **options)
        assert_close(got, chain(*double(q * 200, k * 200, v), **options), torch.float16)


@pytest.mark.usefixtures("either_backend")
def test_padding_a_width_of_one_keeps_the_layout():
    check(randn(1, 1, 1, 6).permute(0, 3, 1, 2), randn(1, 1), randn(1, 8))


def test_a_width_of_zero_leaves_the_masks():
    check(randn(2, 5, 0), randn(2, 7, 0), randn(2, 7, 4), randn(5, 7))


def random_problem(rng):
    def maybe(*values):
        return rng.choice(values) if rng.random() < 0.3 else None

    def tensor(*shape):
        order = list(range(len(shape)))
        if rng.random() < 0.4:
            rng.shuffle(order)
        return torch.empty_permuted(shape, order, dtype=dtype).normal_()

    def thinned(shape):
        shape = [size if rng.random() < 0.7 else 1 for size in shape]
        return shape[rng.choice([0, 0, rng.randint(0, len(shape))]) :]

    def shared(*tail):
        lead = thinned(batch)
        if lead and lead[-1] == 6:
            lead[-1] = rng.choice([2, 3, 6])
        return tensor(*lead, *tail)

    def pattern():
        if rng.random() < 0.5:
            mask = torch.rand(thinned(full)) > rng.choice([-1, 0.3, 0.9])
        else:
            mask = torch.ones(*thinned(batch), length, keys, dtype=torch.bool)
            mask = mask.tril(rng.choice([0, keys - length]))
            mask[..., : rng.choice([0, 0, 3])] = False
        return mask.expand(full) if rng.random() < 0.2 else mask

    dtype = rng.choice([torch.float32, torch.float64])
    batch = rng.choice([(), (6,), (2, 6), (2, 6), (1, 1), (2, 3, 6), (2, 1, 2, 2)])
    length, width = rng.choice([1, 5, 17, 40]), rng.choice([1, 8])
    keys = rng.choice([length, length, 1, 9, 45])
    full = (*batch, length, keys)
    q, k, v = (
        tensor(*batch, length, width),
        shared(keys, width),
        shared(keys, rng.choice([1, 8, 11])),
    )
    # Only fp64 can add -1e4 to a score and keep enough digits to compare.
    hiding = [-INF, torch.finfo(dtype).min, -1e4 if dtype == torch.float64 else -1e12, -3.0]
    bias = rng.choice([None, tensor(*thinned(full)), as_bias(pattern(), rng.choice(hiding), dtype)])
    spoiled = maybe(q, k, v, bias)
    if spoiled is not None and rng.random() < 0.5:
        spoiled[tuple(map(rng.randrange, spoiled.shape))] = (
            NAN if spoiled is v else rng.choice([NAN, INF, -INF])
        )
    options = {
        "keep": maybe(pattern()),
        "fill": rng.choice(hiding),
        "scale": rng.choice([1.0, 0.3, 0.3, -0.5, 0.0]),
        "safe": maybe(True),
        "causal": maybe(True),
        "causal_bias": maybe(*hiding, 2.0),
        "cap": maybe(None, None, 2.0),
        "low": maybe(-5e4, -60.0, -1.0),
        "high": maybe(5e4, 60.0, 1.0),
        "floor": maybe(*hiding),
    }
    return (q, k, v, bias), {name: value for name, value in options.items() if value is not None}


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small problems take the paths of large ones."""
    for name, value in {
        "_FEW_ROWS": 4,
        "_COARSE": 20,
        "_MASK_BLOCK": 1,
        "_WORTH_A_LOOK": 99,
    }.items():
        monkeypatch.setattr(flash, name, value)
    monkeypatch.setattr(blocked, "_CPU_BLOCK", 600)
    monkeypatch.setattr(blocked, "_MIN_ROWS", 8)


@pytest.mark.parametrize("blocks", ["whole", "small"])
def test_random_problems_agree_with_the_chain(blocks, request, monkeypatch):
    if blocks == "small":
        request.getfixturevalue("small_blocks")
    outcomes, attempt = [], flash.attempt

    def spy(*args):
        outcomes.append(attempt(*args))
        return outcomes[-1]

    monkeypatch.setattr(flash, "attempt", spy)
    rng = random.Random(blocks)
    for _ in range(600):
        args, options = random_problem(rng)
        assert_close(reference(Attention(*args, **options)), check(*args, **options))
    assert 0.3 < sum(out is not None for out in outcomes) / len(outcomes) < 0.8


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"cap": 3.0}], ids=str)
@pytest.mark.parametrize("bias_dtype", DTYPES)
def test_every_dtype_with_every_dtype_of_bias(dtype, bias_dtype, options):
    args = [*(x.to(dtype) for x in qkv()), randn(5, 7).to(bias_dtype)]
    got = ops.attention(*args, scale=0.3, **options)
    assert_close(got, chain(*double(*args), scale=0.3, **options), dtype)


ORDINARY = {
    "plain": lambda: (qkv(), {}),
    "rank 2": lambda: (qkv(batch=()), {}),
    "rank 3": lambda: (qkv(batch=(6,)), {"bias": randn(6, 1, 7)}),
    "rank 5": lambda: (qkv(batch=(2, 2, 3)), {}),
    "grouped": lambda: ((randn(2, 6, 5, 8), randn(1, 2, 7, 8), randn(1, 2, 7, 8)), {}),
    "narrow values": lambda: ((*qkv()[:2], randn(2, 3, 7, 4)), {}),
    "wide values": lambda: ((*qkv()[:2], randn(2, 3, 7, 12)), {}),
    "causal": lambda: (qkv(), {"causal": True, "fill": -1e4}),
    "causal bias": lambda: (qkv(), {"causal_bias": -1e4}),
    "idle clamps": lambda: (qkv(), {"low": -5e4, "high": 5e4, "floor": LOWEST}),
    "left padding": lambda: (qkv(7), {"bias": as_bias(left_padded(7, 0, 3))}),
    "bfloat16": lambda: ([x.bfloat16() for x in qkv()], {}),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_inputs_run_on_the_flash_kernel_alone(name):
    args, options = ORDINARY[name]()
    ran = kernels(lambda: ops.attention(*args, **options))
    assert FLASH in ran
    assert not ran & {"aten::_scaled_dot_product_attention_math", "aten::_softmax", "aten::bmm"}
    assert "aten::repeat_interleave" not in ran


def test_only_padded_rows_leave_the_flash_kernel():
    args = (*qkv(64, 64), None, left_padded(64, 0, 3), LOWEST)
    ran = events(lambda: ops.attention(*args))
    assert [e.input_shapes[0][2] for e in ran if e.name == FLASH] == [64]
    assert [e.input_shapes[0][2] for e in ran if e.name == "aten::_softmax"] == [3]


@pytest.mark.parametrize("spelling", ["bias", "keep", "causal"])
def test_a_causal_mask_skips_later_keys(spelling):
    q, k, v = qkv(384, 384, (1, 2))
    keep = left_padded(384, 0)
    options = {spelling: {"bias": as_bias(keep), "keep": keep, "causal": True}[spelling]}
    check(q, k, v, **options)
    ran = events(lambda: ops.attention(q, k, v, **options))
    assert [e.input_shapes[1][2] for e in ran if e.name == FLASH] == [128, 256, 384]


def test_a_mask_of_zeros_is_dropped():
    q, k, v = qkv(384, 384, (1, 2))
    ran = events(lambda: ops.attention(q, k, v, torch.zeros(1, 1, 384, 384)))
    assert [e.input_shapes[5] for e in ran if e.name == FLASH] == [[]]


def on_the_library(call):
    return library.prepare(call)(*call[:5])


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.largest = max(self.largest, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    "options",
    [
        {"cap": 30.0},
        {"causal": True},
        {"causal_bias": -3.0, "bias": torch.ones(2, 1, 4096)},
        {"keep": torch.ones(4096, 1, dtype=torch.bool).tril(-9), "fill": -1e4},
        {"keep": torch.zeros((), dtype=torch.bool), "fill": -1e4},
    ],
    ids=["capped", "causal", "built mask", "row mask", "every row redone"],
)
def test_the_score_matrix_never_exists(options):
    q, k, v = qkv(4096, 4096, (1, 2), width=4)
    options = dict(options)
    masks = [options.pop(name, None) for name in ("bias", "keep")]
    with Allocations() as seen:
        on_the_library(Attention(q, k, v, *masks, **options))
    assert q.nbytes <= seen.largest <= 2 * 4096 * 4096 * 4 // 8


def test_the_path_for_accelerators_never_reads_the_data():
    # Meta tensors have no data, so anything that would synchronise with the host raises.
    q, k, v = (x.to("meta") for x in qkv(4096, 4096))
    bias, keep = torch.empty(2, 1, 1, 4096, device="meta"), q.new_empty(4096, 4096, dtype=bool)
    options = -1e4, 0.3, True, True, -3.0, 30.0, -9.0, 9.0, -1e9
    assert on_the_library(Attention(q, k, v, bias, keep, *options)).shape == q.shape
