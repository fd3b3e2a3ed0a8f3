"""Any thread may rewrite, and the others notice as little as can be."""

import gc
import logging
import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from rewrite.engine.driver import Observer, rewrite_graph
from tests.acceptance.cases import Net, conv_bn
from tests.engine.support import rule, traced

PATIENCE = 120  # seconds, after which a thread is taken to be stuck


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def state():
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    return (
        *(torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, gc.isenabled()),
        *(torch.compiler.is_compiling(), torch.compiler.is_exporting()),
        *(nn.Module.__call__, nn.Module.__getattr__, logger.disabled, list(logger.filters)),
    )


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(PATIENCE)


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()


def test_every_entry_point_at_once(tmp_path):
    # PyTorch takes no lock when it first looks a back end up by name.
    torch._dynamo.lookup_backend("rewrite")
    (path := tmp_path / "mine.rules").write_text(
        "rule twice(x: Float[N]):\n    match: return x + x\n    replace: return x * 2\n"
    )
    sizes = {"args": ({0: torch.export.Dim("batch")},)}
    graph = traced(lambda x: x * x.sigmoid(), randn(4))

    def optimize():
        model, x = conv_bn(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), randn(2, 3, 5, 5)
        result = rewrite.optimize(model, (x,), dynamic_shapes=sizes, freeze=True)
        assert_close(result.module(x), model(x))
        return result.report.counts == {"conv_bn": 1, "conv": 1}

    def branch():  # export takes Dynamo's lock for a `cond`
        model = Net(lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)), a=layers(), b=layers())
        result = rewrite.optimize(model, (x := randn(4, 8),))
        with torch.no_grad():  # for a gradient `cond` would trace, and not under the lock
            assert_close(result.module(x), (model.a if x.sum() > 0 else model.b)(x))
        return result.report.counts == {"linear": 2}

    @torch.no_grad()
    def compiled():
        model, x = layers(), randn(4, 8)
        assert_close(torch.compile(model, backend="rewrite", options={"freeze": True})(x), model(x))
        return True

    jobs = [
        *(optimize, optimize, branch, compiled, compiled),
        lambda: "linear" in str(rewrite.explain(layers(), (randn(4, 8),))),
        lambda: rewrite.apply(graph).counts == {"silu": 1},
        lambda: not rewrite.verify(rewrite.load(path), examples=5).failures,
    ]
    barrier, before = threading.Barrier(len(jobs)), state()

    def run(job):
        barrier.wait(PATIENCE)
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert all(pool.map(run, jobs, timeout=PATIENCE))
    assert state() == before


@pytest.mark.parametrize("as_method", [False, True])
def test_a_model_stays_right_in_another_thread_while_it_is_traced(as_method):
    seen, tracer = queue.SimpleQueue(), threading.get_ident()

    def program(m, x):
        y = m.inner(x)
        if threading.get_ident() == tracer and torch.compiler.is_exporting():
            seen.put(in_another_thread(lambda: (model(example), fast(example))))
        return m.again(y) * m.gain

    # A module under two names makes export hand out proxies for modules.
    model, example = Net(program, inner=(inner := layers()), again=inner), randn(4, 8)
    model.gain = nn.Parameter(randn(8))
    fast, tables = rewrite.optimize(inner, (example,)).module, model._parameters
    result = rewrite.optimize(model.forward if as_method else model, (example,))
    assert_close(seen.get_nowait(), (model(example), inner(example)))
    assert result.report.counts == {"linear": 2} and model._parameters is tables
    assert_close(result.module(example), model(example))
    assert torch.autograd.grad(result.module(example).sum(), model.gain)[0].any()


def test_a_failed_export_leaves_the_model_and_the_process_as_they_were():
    model, before = Net(lambda m, x: m.fc(x) if x.sum() > 0 else x, fc=nn.Linear(8, 8)), state()
    with pytest.raises(rewrite.ExportError):
        rewrite.optimize(model, (randn(8),))
    assert state() == before and type(model.fc._parameters) is dict
    assert in_another_thread(lambda: rewrite.optimize(layers(), (randn(4, 8),))).report.applied


def test_other_threads_keep_their_settings_and_their_logs_during_a_rewrite():
    logger, seen = logging.getLogger("torch._subclasses.fake_tensor"), []

    def look():
        is_heard = bool(logger.filter(logging.makeLogRecord({}))) and not logger.disabled
        return is_heard, gc.isenabled(), torch.backends.mkldnn.enabled

    class Spy(Observer):
        def before_rewrite(self, plan, facts):
            seen.extend([look(), in_another_thread(look)])

    rewrite_graph(traced(lambda x: x * x.sigmoid(), randn(4)), list(rewrite.builtin()), None, Spy())
    assert seen == [(False, True, True), (True, True, True)]


def test_verify_leaves_other_threads_their_draws_warnings_and_compiled_functions():
    compiled, x = torch.compile(lambda x: x * x.sigmoid(), backend="rewrite"), randn(4)
    wanted, draws = compiled(x), []
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings():
        warnings.filterwarnings("error", "mine")
        verified = pool.submit(rewrite.verify, rule("x + x", "x * 2", "x: Float[N]"), examples=10)
        while not verified.done():
            assert_close(compiled(x), wanted)
            draws.append(torch.rand((), dtype=torch.float64).item())
            with pytest.raises(UserWarning):
                warnings.warn("mine", stacklevel=1)
    assert not verified.result().failures and len(set(draws)) == len(draws)
