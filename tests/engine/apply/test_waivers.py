"""The waivers `asserts` and `dtype`."""

import pytest
import torch
from torch import randn
from torch.testing import assert_close

import rewrite
from tests.acceptance.cases import Plain
from tests.engine.support import calls, refusals

DROP = """
rule r(ok: Tensor, message: Str):
    match: _assert_async(ok, message)
    replace: pass
"""
WAIVED = '@waive(asserts, "inputs are checked earlier")'


def checked(x):
    torch._assert_async((x > 0).all(), "x must be positive")
    return x.sin()


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_assert_goes_with_what_only_it_reads(is_functional):
    program = torch.export.export(Plain(checked), (torch.rand(3) + 1,))
    program = program.run_decompositions({}) if is_functional else program
    result = rewrite.optimize(program, rules=rewrite.parse(WAIVED + DROP))
    assert result.report.applied[0].waivers == (("asserts", "inputs are checked earlier"),)
    assert calls(result.module) == ["sin"]
    assert_close(result.module(-torch.ones(3)), -torch.ones(3).sin())


@torch.no_grad()
def test_an_assert_goes_under_accelerate():
    fast = rewrite.accelerate(Plain(checked), rules=rewrite.parse(WAIVED + DROP))
    assert_close(fast(-torch.ones(3)), -torch.ones(3).sin())


def test_without_the_waiver_an_assert_stays():
    result = rewrite.optimize(checked, (torch.rand(3) + 1,), rules=rewrite.parse(DROP))
    assert "@waive(asserts" in result.report.declined[0].reason
    with pytest.raises(RuntimeError, match="must be positive"):
        result.module(-torch.ones(3))


def test_a_rule_may_keep_an_assert_on_a_value_that_it_removes():
    rules = rewrite.parse("""
@waive(asserts, "it is the same test")
rule r(x: Float[...], message: Str):
    match:
        y = -(-x)
        _assert_async(all(y > 0), message)
        return sin(y)
    replace:
        _assert_async(all(x > 0), message)
        return sin(x)
""")
    result = rewrite.optimize(lambda x: checked(x.neg().neg()), (torch.rand(3) + 1,), rules=rules)
    assert result.report.counts == {"r": 1} and "neg" not in calls(result.module)
    with pytest.raises(RuntimeError, match="must be positive"):
        result.module(-torch.ones(3))


NARROW = """
rule r(x: Float[...], d: Int):
    match:
        y: int64[...] = argmax(x, d)
        return y
    require x.shape[d] < 2 ** 31 and not matches(x, amax(_, _))
    replace: return max(x, d)[1].to(int32)
"""
WIDE = """
rule r(x: bfloat16[...]):
    match: return sin(x.to(float32))
    replace: return sin(x)
"""
LOWER = '@waive(dtype, "bfloat16 is enough here")'


def test_the_calls_after_a_result_take_its_dtype():
    def model(x, table):
        index = x.argmax(-1)
        return index + 1, table.index_select(0, index).cos(), index.to(torch.float32)

    rules, inputs = rewrite.parse('@waive(dtype, "no int64 here")' + NARROW), randn(2, 3, 3)
    result = rewrite.optimize(model, tuple(inputs), rules=rules)
    assert result.report.applied[0].waivers == (("dtype", "no int64 here"),)
    first, *others = model(*inputs)
    for module in (result.module, result.program.module()):
        assert_close(module(*inputs), (first.int(), *others))
    assert refusals(rewrite.optimize(model, tuple(inputs), rules=rewrite.parse(NARROW)).report) == {
        "dtype"
    }


def test_later_rules_see_the_new_dtype():
    later = """
@stage(1)
rule later(x: bfloat16[...]):
    match: return x * 2
    replace: return x + x
"""
    x, rules = randn(5).bfloat16(), rewrite.parse(LOWER + WIDE + later)
    result = rewrite.optimize(lambda x: x.float().sin().view(5, 1) * 2, (x,), rules=rules)
    assert result.report.counts == {"r": 1, "later": 1}
    assert_close(result.module(x), x.sin().view(5, 1) * 2)


@pytest.mark.parametrize("grad", [False, True])
def test_another_dtype_under_accelerate(grad):
    x, rules = randn(5).bfloat16().requires_grad_(grad), rewrite.parse(LOWER + WIDE)
    fast = rewrite.accelerate(Plain(lambda x: (x.float().sin() * 2).double()), rules=rules)
    with torch.set_grad_enabled(grad):
        assert_close(got := fast(x), want := (x.sin() * 2).double())
    if grad:
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))


@pytest.mark.parametrize(
    "use",
    [
        lambda y, w: torch.nn.functional.linear(y, w),
        lambda y, w: y.view(torch.int32),
        lambda y, w: y.to(torch.bfloat16).add_(1) + y,
    ],
)
def test_a_call_that_cannot_take_the_dtype_declines(use):
    inputs = randn(4, 4).bfloat16(), randn(4, 4)

    def model(x, w):
        return use(x.float().sin(), w)

    result = rewrite.optimize(model, inputs, rules=rewrite.parse(LOWER + WIDE))
    assert not result.report.applied and refusals(result.report) == {"dtype"}
    assert_close(result.module(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "use", [torch.nn.functional.cross_entropy, lambda x, index: x.index_fill(0, index, 1.0)]
)
def test_a_kernel_that_needs_int64_declines_though_its_fake_does_not(use):
    x, rules = randn(4, 4), rewrite.parse('@waive(dtype, "no int64 here")' + NARROW)
    result = rewrite.optimize(lambda x: use(x, x.argmax(1)), (x,), rules=rules)
    assert not result.report.applied and refusals(result.report) == {"dtype"}
