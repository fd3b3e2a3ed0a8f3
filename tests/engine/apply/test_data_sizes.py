"""Matches with a size that depends on the data."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

import rewrite
from tests.engine.support import calls, optimized

EXPERT = """
rule r(x: T[M, D], choice: int64[M], w: T[D, D], total: T[M, D], e: Int):
    match:
        rows = where(choice == e)[0]
        return index_add(total, 0, rows, linear(aten.index(x, [rows]), w))
    replace: return where(unsqueeze(choice == e, 1), total + linear(x, w), total)
"""
INPUTS = randn(5, 4), torch.tensor([0, 1, 1, 0, 1]), randn(4, 4), randn(5, 4)


def expert(x, choice, w, total, more=lambda rows: ()):
    (rows,) = torch.where(choice == 1)
    extra = more(rows)
    return total.index_add(0, rows, F.linear(x[rows], w)), extra


def test_a_size_that_stays_inside_goes_with_its_range_checks(tmp_path):
    result = optimized(expert, *INPUTS, rules=rewrite.parse(EXPERT))
    assert result.report.counts == {"r": 1} and not result.report.applied[0].waivers
    assert not {"_assert_scalar", "sym_size"} & set(calls(result.module))
    torch.export.save(result.program, saved := tmp_path / "expert.pt2")
    for choice in (torch.zeros(5, dtype=torch.int64), torch.ones(5, dtype=torch.int64)):
        inputs = INPUTS[0], choice, *INPUTS[2:]
        for module in (result.module, torch.export.load(saved).module()):
            assert_close(module(*inputs), expert(*inputs))


@pytest.mark.parametrize("more", [lambda rows: rows + 1, lambda rows: torch.ones(rows.shape[0])])
def test_a_size_that_is_needed_outside_is_declined(more):
    report = optimized(lambda *x: expert(*x, more), *INPUTS, rules=rewrite.parse(EXPERT)).report
    assert not report.applied and "needed outside the match" in report.declined[0].reason


def test_a_result_of_that_size_is_declined():
    rules = rewrite.parse("""
rule r(x: Float[N], m: bool[N]):
    match: return sin(masked_select(x, m))
    replace: return masked_select(sin(x), m)
""")
    report = optimized(lambda x: x.masked_select(x > 0).sin(), randn(6), rules=rules).report
    assert not report.applied and "needed outside the match" in report.declined[0].reason


def test_a_sum_of_selected_elements():
    rules = rewrite.parse("""
rule r(x: Float[N], m: bool[N]):
    match: return sum(aten.index(x, [m]))
    replace: return sum(where(m, x, 0))
""")
    assert optimized(lambda x: x[x > 0].sum(), randn(6), rules=rules).report.counts == {"r": 1}


@pytest.mark.parametrize("test", [lambda n: n >= 1, lambda n: n <= 4])
def test_a_check_of_the_models_own_goes_only_with_the_waiver(test):
    def checked(*inputs):
        return expert(*inputs, lambda rows: torch._check(test(rows.shape[0])))[0]

    report = optimized(checked, *INPUTS, rules=rewrite.parse(EXPERT)).report
    assert not report.applied and "@waive(asserts" in report.declined[0].reason
    rules = rewrite.parse('@waive(asserts, "the router sees to it")' + EXPERT)
    (applied,) = optimized(checked, *INPUTS, rules=rules).report.applied
    assert applied.waivers == (("asserts", "the router sees to it"),)
