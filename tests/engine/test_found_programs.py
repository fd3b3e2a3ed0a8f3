"""Programs that the random test once found to go wrong."""

import pytest

from tests.engine.differential import check
from tests.engine.programs import Program

FOUND = {
    "a_frozen_result_that_is_an_updated_input_stays_that_input": Program(
        "out.append(into(bend, x2, into(double, x2 * 2, x2)))", tracer="core", freeze=True
    ),
    "two_rewrites_to_an_input_keep_one_copy": Program("out.append(x1 * 1 * 1)", tracer="aten"),
    "two_double_negations_keep_one_copy": Program(
        "out.append(-(-(-x1).neg_()))", tracer="pre_dispatch"
    ),
    "a_transposed_layout_of_dynamic_size_is_restored": Program(
        "out.append((x0 * 1).add_(x0).bmm(x1))", batch=3, transposed=True, dynamic=True
    ),
    "a_view_of_a_projection_is_not_another_projection": Program(
        "a = F.linear(x1, m.w, m.b)\nb = a.mT\nc = F.linear(x1, m.w2)\n"
        "torch.neg(a * 2, out=a)\nout.append(b * c)",
        n=1,
        tracer="aten",
        freeze=True,
    ),
    "a_repeated_call_is_another_value_once_its_input_is_written": Program(
        "mean = x1.mean(-1, keepdim=True)\nspread = (x1 - mean).pow(2).mean(-1, keepdim=True)\n"
        "x2.mul_(-2)\nout.append((x1 - mean) * (spread + 0.1).rsqrt() * m.g)\nout.append(x0 * 1)",
        aliased=True,
        tracer="aten",
    ),
    "a_repeated_view_of_dynamic_size_needs_no_guard": Program(
        "a = x1 * x2 + torch.cat([-x1[..., n // 2 :], x1[..., : n // 2]], -1) * x1\n"
        "s = (((x0 * 0.5) @ a).reshape(a.shape).mul_(0.7) + m.causal).add_(x1)\n"
        "s.double().softmax(-1).to(x0.dtype).bmm(x0)\nout.append(x2[..., :1] @ x1[:, :1])",
        batch=3,
        transposed=True,
        freeze=True,
        dynamic=True,
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_found_program(name):
    assert any(report.applied for report in check(FOUND[name]))
