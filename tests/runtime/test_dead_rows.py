import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import rewrite
from rewrite.runtime.liveness import flags
from tests.runtime import encoders

COUNT = int(os.environ.get("REWRITE_TEST_PROGRAMS", "2000"))
SEED = int(os.environ.get("REWRITE_TEST_SEED", "0"))
PADDED = torch.arange(40) < torch.tensor([[40], [9], [22]])
MASKS = dict(right=PADDED, left=PADDED.flip(1), holes=PADDED.roll(5, 1) | (torch.arange(40) == 30))
MASKS |= dict(empty=PADDED & torch.tensor([[True], [False], [True]]), full=PADDED | True)


@pytest.fixture(autouse=True)
def flagged(monkeypatch):
    """Even small calls skip rows here. Gives the flags of each run."""
    runs, call = [], flags.LiveRows.__call__
    monkeypatch.setattr(flags, "MIN_WORK_A_THREAD", 0)
    monkeypatch.setattr(flags.LiveRows, "__call__", lambda *a: runs.append(call(*a)) or runs[-1])
    return runs


class Encoder(nn.Module):
    def __init__(self, pool, fill=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(8))
        self.norm, self.pool, self.fill = nn.LayerNorm(16), pool, fill

    def forward(self, x, mask):
        for *projections, out in (self.layers[:4], self.layers[4:]):
            q, k, v = (layer(x).unflatten(2, (2, 8)).transpose(1, 2) for layer in projections)
            if self.fill is None:
                mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
            else:
                mixed = (q @ k.mT + torch.where(mask[:, None, None], 0, self.fill)).softmax(-1) @ v
            x = self.norm(x + out(mixed.transpose(1, 2).flatten(2)))
        return self.pool(x, mask)


def first(h, mask):
    return h[:, 0].tanh()


def mean(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def last(h, mask):
    return h[torch.arange(len(h)), mask.sum(1) - 1]


def optimized(model, freeze=True):
    return rewrite.optimize(model.eval(), (torch.randn(3, 40, 16), PADDED), freeze=freeze)


@pytest.mark.parametrize("fill", [None, -1e9, -torch.inf])
@pytest.mark.parametrize("pool", [first, mean, last])
@torch.no_grad()
def test_any_mask_gives_eager_s_result_and_only_what_is_read_is_live(pool, fill, flagged):
    model, x = Encoder(pool, fill), torch.randn(3, 40, 16)
    module = optimized(model).module
    for name, mask in MASKS.items():
        assert_close(module(x, mask), model(x, mask), equal_nan=True)
        live = flagged[-1][0][..., 0]
        if name == "right" or (pool is mean and name != "empty"):
            assert torch.equal(live, mask)
        # A query that sees no key takes the mean of all the values, or is NaN.
        if name == "empty" and fill is not None and (pool is not mean or fill == -torch.inf):
            assert live.all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
@torch.no_grad()
def test_a_padded_row_that_is_not_finite_or_is_huge_takes_the_full_path(bad, flagged):
    model, x = Encoder(mean), torch.randn(3, 40, 16)
    module = optimized(model).module
    x[1, 30, 2] = bad
    got, want = module(x, PADDED), model(x, PADDED)
    assert all(live.all() for live in flagged[-1])
    assert_close(got[::2], want[::2])
    assert bad == 1e30 or (got[1].isnan().all() and want[1].isnan().all())


@torch.no_grad()
def test_in_float16_a_large_score_may_outweigh_the_mask(flagged):
    lowest = torch.tensor(torch.finfo(torch.float16).min).half()
    model, x = Encoder(mean, lowest).half().eval(), torch.randn(3, 40, 16).half()
    module = rewrite.optimize(model, (x, PADDED), freeze=True).module
    module(x, PADDED)
    assert torch.equal(flagged[-1][0][..., 0], PADDED)
    module(x * 200, PADDED)
    assert all(live.all() for live in flagged[-1])


def weighted(h, mask):
    places = torch.arange(1.0, 41)[None, :, None].expand(h.shape)
    return (h * (mask[..., None].expand(h.shape).float() * places)).sum(1)


def unit_vectors(h, mask):
    return F.normalize(h, dim=-1) * mask[..., None]


def sparse(h, mask):
    return (h.relu().log1p() * mask[..., None]).amax(1)


def likelihood(h, mask):
    return (h.log_softmax(-1)[..., 0] * mask).sum(1)


def taken(h, mask):
    return h.take_along_dim(mask.sum(1)[:, None, None] - 1, 1)


@pytest.mark.parametrize("pool", [weighted, unit_vectors, sparse, likelihood, taken])
@torch.no_grad()
def test_other_poolings(pool, flagged):
    model, x = Encoder(pool), torch.randn(3, 40, 16)
    assert_close(optimized(model).module(x, PADDED), model(x, PADDED), rtol=1e-4, atol=1e-4)
    assert torch.equal(flagged[-1][0][..., 0], PADDED)


@torch.no_grad()
def test_a_cast_for_autocast_keeps_no_row_alive(flagged):
    def pool(h, mask):
        return mean(torch.ops.rewrite.autocast(h, torch.float32), mask)

    optimized(Encoder(pool)).module(torch.randn(3, 40, 16), PADDED)
    assert torch.equal(flagged[-1][0][..., 0], PADDED)


@torch.no_grad()
def test_rows_that_the_caller_gets_are_computed_and_explain_says_so(flagged):
    x = torch.randn(3, 40, 16)
    for pool, reason in ((lambda h, _: h, "the model returns"), (lambda h, _: h.amax(1), "`amax`")):
        model = Encoder(pool).eval()
        assert_close(optimized(model).module(x, PADDED), model(x, PADDED))
        assert reason in str(rewrite.explain(model, (x, PADDED), freeze=True)).split("dead rows")[1]
    assert not flagged
    told = str(rewrite.explain(Encoder(mean).eval(), (x, PADDED), freeze=True))
    assert "dead rows: 8 calls can skip them" in told and "in spite of" not in told


@pytest.mark.parametrize("wrt", ["weights", "mask"])
def test_gradients_are_those_of_eager_mode(wrt):
    x, weights = torch.randn(3, 40, 16), PADDED.float()

    class Weighted(Encoder):
        def forward(self, x, weights):
            return (super().forward(x, weights > 0) * weights[..., None]).sum(1)

    model = Weighted(lambda h, _: h).eval().requires_grad_(wrt == "weights")
    done = rewrite.optimize(model, (x, weights))
    assert "live_rows" in str(done.report.programs[0])
    sources = list(model.parameters()) if wrt == "weights" else [weights.requires_grad_()]
    got, want = (
        torch.autograd.grad(f(x, weights).sin().sum(), sources) for f in (done.module, model)
    )
    assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_pytorch_s_own_encoder_skips_its_padding_and_a_new_mask_traces_nothing(freeze, flagged):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 6).eval(), torch.randn(3, 40, 16)
    masks = [PADDED, torch.arange(40) < torch.tensor([[3], [40], [17]])]
    wanted = [model(x, src_key_padding_mask=~mask) for mask in masks]
    rewrite.compile_reports(clear=True)
    rewrite.accelerate(model, freeze=freeze)
    for mask, want in zip(masks, wanted, strict=True):
        assert_close(model(x, src_key_padding_mask=~mask), want, rtol=1e-4, atol=1e-4)
        assert torch.equal(flagged[-1][0][..., 0], mask)
    assert len(rewrite.compile_reports()) == 1


@torch.no_grad()
def test_a_program_with_hints_pickles_and_a_small_call_finds_no_rows(flagged, monkeypatch):
    model, x = Encoder(last), torch.randn(3, 40, 16)
    done = optimized(model)
    (program,) = done.report.programs
    assert str(pickle.loads(pickle.dumps(program))) == str(program)
    monkeypatch.setattr(flags, "MIN_WORK_A_THREAD", 1 << 29)
    assert_close(done.module(x, PADDED), model(x, PADDED))
    assert [live.shape for live in flagged[-1]] == [()] * len(flagged[-1])


def search(seeds):
    failures, hinted, selected = [], 0, 0
    for seed in seeds:
        try:
            reports = encoders.check(encoder := encoders.generate(seed), seed)
        except Exception as error:
            failures.append(f"seed {seed}: {error!r}\n{encoder.text}")
            continue
        hinted += any("live_rows" in str(p) for report in reports for p in report.programs)
        selected += any("select_first" in report.counts for report in reports)
    print(f"{len(seeds)} programs, {hinted} with hints, {selected} with moved selections")
    assert not failures, "\n\n".join(failures)
    assert hinted > len(seeds) / 2 and selected > len(seeds) / 5


def test_random_encoders_give_the_results_of_eager_mode():
    search(range(50))


@pytest.mark.long
def test_a_long_search_of_encoders_finds_nothing():
    search(range(SEED, SEED + COUNT))
