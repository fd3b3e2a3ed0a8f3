"""Which calls `accelerate` traces, and `rewrite.tracing`."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rewrite
from rewrite.frontends.compile import accelerate
from tests.frontends.compile.test_accelerate import Gated, language_model
from tests.frontends.support import Block, gradients, tokens


@pytest.fixture(autouse=True)
def by_default():
    with rewrite.tracing("recurring"), torch.no_grad():
        yield


class Chunked(Gated):
    """It needs a graph for each number of rows."""

    def forward(self, x):
        return torch.stack([Gated.forward(self, row) for row in x])


def rewritten_calls(plain):
    """A function that makes a call, checks its result, and says whether it ran a graph."""
    fast = rewrite.accelerate(copy.deepcopy(plain))

    def call(*shape):
        with rewrite.record_kernels() as kernels:
            assert_close(fast(x := randn(*shape, 8)), plain(x))
        return bool(kernels)

    return call


def test_each_further_graph_waits_for_more_calls_of_its_kind():
    call = rewritten_calls(Gated())
    assert call(3) and call(5)
    assert [call(2, rows) for rows in (3, 4, 5, 6)] == [False, False, True, True]
    assert [call(1) for _ in range(7)] == [False] * 5 + [True] * 2
    assert call(4) and len(rewrite.compile_reports()) == 3


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_call_in_another_mode_is_of_another_kind(mode):
    model = rewrite.accelerate(Gated())
    model(randn(3, 8))
    with mode():
        for rows in (4, 5, 6):
            model(randn(rows, 8))
    assert len(rewrite.compile_reports()) == 2


def test_kinds_that_come_once_do_not_add_up():
    call = rewritten_calls(Gated())
    assert call(3)
    assert not any([call(1), call(2, 3), call(1, 3), call(3, 1), call(2, 3, 4), call()])


def test_where_sizes_need_graphs_of_their_own_those_that_recur_get_one():
    call = rewritten_calls(Chunked())
    assert call(2)
    assert not any(map(call, range(3, 12)))
    assert [call(3), call(4), call(3)] == [False, False, True]


def test_a_kind_whose_sizes_never_repeat_is_traced_in_the_end():
    class Windowed(Gated):
        def forward(self, x):
            return super().forward(x if len(x) < 4 else x[-4:])

    call = rewritten_calls(Windowed())
    assert call(2)
    assert [call(rows) for rows in range(9, 34)] == [False] * 23 + [True] * 2


def test_one_generate_traces_its_prompt_and_its_step_and_a_second_turn_nothing():
    plain, ids = language_model("decoder"), torch.randint(3, 99, (1, 9))
    fast = rewrite.accelerate(copy.deepcopy(plain))
    options = dict(min_new_tokens=6, max_new_tokens=6, return_dict_in_generate=True)
    caches = [None, None]
    for _ in range(2):
        got, want = (
            model.generate(ids, past_key_values=cache, output_logits=True, **options)
            for model, cache in zip((fast, plain), caches, strict=True)
        )
        assert_close(got.logits, want.logits, atol=1e-4, rtol=1e-4)
        assert len(rewrite.compile_reports()) == 2
        caches = got.past_key_values, want.past_key_values
        ids = torch.cat([want.sequences, ids], 1)


def test_a_server_warms_up_and_then_forbids_traces_in_every_thread():
    call = rewritten_calls(Gated())
    with rewrite.tracing("all"):
        assert call(3) and call(1) and call(2, 3)
    assert not call(1, 3)
    rewrite.tracing("none")
    with ThreadPoolExecutor(1) as pool:
        assert not any(pool.map(torch.no_grad()(call), [2] * 30, [3] * 30, [4] * 30))
    assert call(7) and not rewritten_calls(Gated())(3)
    assert len(rewrite.compile_reports()) == 3


def test_threads_that_start_together_share_one_trace(monkeypatch):
    def compile_frame(*args, original=accelerate._compile_frame):
        together.wait(60)
        return original(*args)

    call, together = rewritten_calls(Gated()), threading.Barrier(4)
    monkeypatch.setattr(accelerate, "_compile_frame", compile_frame)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(call), [3] * 4))
    assert call(3) and len(rewrite.compile_reports()) == 1


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'recurring', 'all' or 'none', not 'never'"):
        rewrite.tracing("never")


def test_a_bad_first_call_does_not_make_the_next_wait():
    model = rewrite.accelerate(Gated())
    with pytest.raises(RuntimeError, match="shapes"):
        model(randn(3, 5))
    model(randn(3, 8))
    assert rewrite.compile_reports()


def test_a_call_that_raises_has_used_up_its_trace():
    class Refusing(Chunked):
        def forward(self, x):
            if super().forward(x).abs().sum() >= 0:
                raise KeyError("its own")

    model = rewrite.accelerate(Refusing())
    for rows in range(2, 6):
        with pytest.raises(KeyError):
            model(randn(rows, 8))
    assert len(rewrite.compile_reports()) == 1


def test_bad_calls_are_traced_ever_more_rarely(monkeypatch):
    model, tried = rewrite.accelerate(Gated()), set()
    model(randn(3, 8))
    original = accelerate._compiled_frame
    monkeypatch.setattr(accelerate, "_compiled_frame", lambda *a: tried.add(at) or original(*a))
    for at in range(1, 12):  # noqa: B007
        with pytest.raises(RuntimeError, match="shapes"):
            model(randn(3, 5))
    assert tried == {3, 9}


@pytest.mark.parametrize("is_inside", [False, True])
def test_both_runs_of_a_checkpoint_go_the_same_way(is_inside):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    plain = Checkpointed(Block())
    fast = copy.deepcopy(plain)
    rewrite.accelerate(fast if is_inside else fast[0])(tokens())
    with torch.enable_grad():
        for _ in range(4):
            x = tokens()
            assert_close(gradients(fast, fast, x), gradients(plain, plain, x), atol=1e-4, rtol=1e-4)
    assert len(rewrite.compile_reports()) > 1
