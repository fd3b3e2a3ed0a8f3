"""A write to a slice, after which the whole tensor is read."""

import copy

import pytest
import torch
from torch import randn
from torch.testing import assert_close

import rewrite
from tests.acceptance.cases import Plain
from tests.engine.support import calls, refusals


@torch.library.custom_op("slices::store", mutates_args=["cache"])
def store(cache: torch.Tensor, k: torch.Tensor, a: int, b: int) -> torch.Tensor:
    cache[:, a:b] = k
    return cache[:, :b].sum(1)


store.register_fake(lambda cache, k, a, b: cache[:, :b].sum(1))

STORE = rewrite.parse("""
@assume(no_grad)
rule r(cache: T[B, S, D], k: T[B, L, D], a: Int, b: Int):
    match:
        cache[:, a:b].copy_(k)
        return sum(cache[:, :b], [1])
    replace:
        y = slices.store(cache, k, a, b)
        return y
""")


def write_then_read(cache, k):
    cache[:, 3:5] = k
    return cache[:, :5].sum(1)


def read_then_write(cache, k):
    total = cache[:, :5].sum(1)
    cache[:, 3:5] = k
    return total


def reads_a_copy(cache, k):
    old = cache.clone()
    cache[:, 3:5] = k
    return old[:, :5].sum(1)


def reads_in_between(cache, k):
    cache[:, 3:5] = k
    seen = cache * 2
    return cache[:, :5].sum(1), seen


def writes_twice(cache, k):
    cache[:, 3:5] = k
    cache[:, 0:1] = 7
    return cache[:, :5].sum(1)


def rewritten(function, rules, inputs, form):
    """The report, once results and written inputs agree with the original's."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    with torch.no_grad():
        if form == "accelerate":
            rewrite.compile_reports(clear=True)
            got = rewrite.accelerate(Plain(function), rules=rules)(*ours)
            (report,) = rewrite.compile_reports()
        else:
            program = torch.export.export(Plain(function), copy.deepcopy(inputs))
            program = program.run_decompositions({}) if form == "functional" else program
            result = rewrite.optimize(program, rules=rules)
            got, report = result.module(*ours), result.report
        assert_close((got, ours), (function(*theirs), theirs))
    return report


@pytest.mark.parametrize("form", ["writing", "functional", "accelerate"])
def test_a_read_after_the_write_is_matched(form):
    inputs = randn(2, 8, 4), randn(2, 2, 4)
    assert rewritten(write_then_read, STORE, inputs, form).counts == {"r": 1}


@pytest.mark.parametrize("form", ["writing", "functional"])
@pytest.mark.parametrize("function", [read_then_write, reads_a_copy, writes_twice])
def test_a_read_of_other_contents_is_not(function, form):
    assert not rewritten(function, STORE, (randn(2, 8, 4), randn(2, 2, 4)), form).applied


def test_a_read_between_the_two_is_declined():
    report = rewritten(reads_in_between, STORE, (randn(2, 8, 4), randn(2, 2, 4)), "writing")
    assert not report.applied and refusals(report) == {"write"}


JOINED = rewrite.parse("""
@assume(no_grad)
rule r(a: T[M, D], b: T[N, D]):
    match: return cat([a, b]).sin()
    replace:
        out = a.new_empty([M + N, D])
        top = out[:M]
        top.copy_(a)
        top.mul_(1)
        out[M:].copy_(b)
        return out.sin()
""")


@pytest.mark.parametrize("form", ["writing", "functional", "accelerate"])
def test_a_replacement_fills_a_buffer_slice_by_slice(form):
    report = rewritten(
        lambda a, b: torch.cat([a, b]).sin(), JOINED, (randn(2, 4), randn(3, 4)), form
    )
    assert report.counts == {"r": 1}


ROW = rewrite.parse("""
@assume(no_grad)
rule r(table: T[M, N], x: T[K], i: Int, a: Int, b: Int):
    match: table[i][a:b].add_(x * 2)
    replace: table[i][a:b].add_(x, alpha=2)
""")


@pytest.mark.parametrize("form", ["writing", "functional"])
def test_both_sides_write_to_a_slice_of_a_row(form):
    def update(table, x):
        table[1][2:5].add_(x * 2)
        return table.sum()

    assert rewritten(update, ROW, (randn(3, 6), randn(3)), form).counts == {"r": 1}
    result = rewrite.optimize(update, (randn(3, 6), randn(3)), rules=ROW)
    assert "mul" not in calls(result.module)


def test_a_slice_from_before_the_write_is_still_refused():
    with pytest.raises(rewrite.RuleError, match="take the view after the statement"):
        rewrite.parse("""
rule r(cache: T[S], k: T[L]):
    match:
        seen = cache[:5]
        cache[3:5].copy_(k)
        return sin(seen)
    replace: return sin(cache[:5])
""")
