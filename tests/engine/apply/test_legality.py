"""One test, at least, for each check. The rules here are careless; the engine is not."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch._subclasses.fake_tensor import FakeTensorMode

import rewrite
from tests.acceptance.cases import bump
from tests.engine.support import calls, optimized, refusals, rule, traced

NEGATION = rule("-(-x)", "x")
LOG_EXP = rule("log(exp(x))", "x + 0")


def assert_declined(check, program, *inputs, rules):
    result = optimized(program, *inputs, rules=rules)
    assert not result.report.applied
    assert refusals(result.report) == {check}


def test_work_that_is_needed_anyway_is_not_done_twice():
    assert_declined("shared", lambda x: ((y := x.exp()).log(), y), randn(3), rules=LOG_EXP)


def test_a_shared_view_stays_and_the_rest_is_replaced():
    rules = rule("log(exp(x.mT))", "x.mT + 0", "x: T[M, N]")
    result = optimized(lambda x: ((y := x.t()).exp().log(), y.sin()), randn(3, 4), rules=rules)
    assert "exp" not in calls(result.module)


def test_a_view_that_is_returned_is_passed_by_only_without_gradients():
    def program(x):
        return (y := x.t()).exp().log(), y

    rules = rule("log(exp(x.mT))", "x.mT + 0", "x: T[M, N]")
    assert_declined("shared", program, randn(3, 4), rules=rules)
    assert "exp" not in calls(optimized(program, randn(3, 4), rules=rules, freeze=True).module)


@pytest.mark.parametrize(
    "borrow", [torch.Tensor.expand_as, torch.Tensor.view_as, torch.Tensor.type_as]
)
def test_borrowing_a_shape_or_dtype_is_no_use_of_a_value(borrow):
    def program(x, z):
        y = x.exp()
        return borrow(z, y) * 2, borrow(y.log(), y)

    result = optimized(program, randn(3), torch.arange(3), rules=LOG_EXP)
    assert "exp" not in calls(result.module)


def test_a_random_draw_is_not_removed():
    rules = rule("dropout(x, 0.5, True) * 0", "x * 0")
    program = lambda x: (F.dropout(x, 0.5) * 0, torch.rand(2))  # noqa: E731
    assert_declined("effect", program, randn(3), rules=rules)


def test_a_size_that_depends_on_data_is_not_removed_if_it_is_read():
    def program(x, m):
        picked = x.masked_select(m)
        return picked.sum() / picked.shape[0]

    rules = rule("sum(masked_select(x, m))", "sum(x * m)", "x: T[N], m: Bool[N]")
    assert_declined("effect", program, randn(4), torch.arange(4) > 0, rules=rules)


def test_a_replacement_draws_no_random_numbers():
    rules = rule("x * 0", "rand_like(x) * 0.0 + 0")
    assert_declined("effect", lambda x: (x * 0, torch.rand(2)), randn(3), rules=rules)


def test_outputs_that_feed_each_other_are_not_merged():
    rules = rule("x + a, x - b", "a + x + 0, -(b - x)", "x: T[N], a: T[N], b: T[N]")
    assert_declined("order", lambda x, a: x - (x + a).sin(), randn(3), randn(3), rules=rules)


@pytest.mark.parametrize(
    "check, replacement",
    [("shape", "x.unsqueeze(0)"), ("dtype", "x.double()"), ("device", "_to_copy(x, device=meta)")],
)
def test_a_result_keeps_its_shape_dtype_and_device(check, replacement):
    assert_declined(check, lambda x: x.neg().neg(), randn(3), rules=rule("-(-x)", replacement))


def test_a_replacement_that_cannot_be_built_leaves_the_graph_as_it_was():
    module = traced(lambda x: x.neg().neg(), randn(2, 3))
    before = str(module.graph)
    report = rewrite.apply(module, rule("-(-x)", "mm(exp(x), x)"))
    assert (refusals(report), str(module.graph)) == ({"build"}, before)


@torch.library.custom_op("legality_tests::first", mutates_args=())
def first(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.clone()


first.register_fake(lambda x, y: torch.empty_like(x))


def test_devices_are_values_and_are_never_mixed():
    with FakeTensorMode():
        here, there = torch.empty(3), torch.empty(3, device="meta")

    def applied(rules, *inputs):
        return rewrite.apply(traced(lambda x, y: x + y.to(x.device), *inputs), rules)

    mixing = rule(
        "x + _to_copy(y, dtype=_, layout=_, device=_)", "legality_tests.first(x, y)", "x, y"
    )
    assert refusals(applied(mixing, here, there)) == {"device"}
    typed = "x: T[N] on D, y: T[N] on D"
    on_meta = rule("x + y", "x - -y", typed, 'require D.type == "meta" and D.index is None')
    assert applied(on_meta, there, there).applied
    assert refusals(applied(on_meta, here, here)) == {"condition"}


def test_a_write_to_an_input_is_not_matched_away():
    assert_declined("write", lambda x: x.exp_().log(), randn(3), rules=LOG_EXP)


def test_a_write_to_a_private_tensor_is():
    result = optimized(lambda x: (x * 2).exp_().log_(), randn(3), rules=LOG_EXP)
    assert result.report.applied


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x[1:].view(-1).zero_(),
        lambda x: torch.sin(x * 2, out=x),
        lambda x: F.dropout(x, training=False).mul_(2),
        lambda x: x.split(1)[1].add_(1),
        bump,
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_no_read_moves_across_a_write(write, inside):
    def program(x):
        z = x.cos()
        y = z.exp()
        write(y if inside else z)
        return y.log()

    result = optimized(program, torch.rand(3) + 1, rules=LOG_EXP)
    assert not result.report.applied


def test_a_matched_write_is_seen_through_an_earlier_view():
    rules = rewrite.parse("""
rule mine(x: T[N]):
    match:
        y = sin(x)
        return exp(y) * y.reshape(1, N)
    replace: return (exp(sin(x)) * sin(x)).reshape(1, N) + 0
""")

    def program(x):
        y = x.sin()
        view = y.view(1, 3)
        return y.exp_() * view

    assert_declined("write", program, randn(3), rules=rules)


def test_outputs_that_are_views_of_each_other_stay_so():
    rules = rule("exp(x), exp(x).mT", "expm1(x) + 1, expm1(x.mT) + 1", "x: T[M, N]")
    assert_declined("alias", lambda x: ((y := x.exp()), y.t()), randn(2, 3), rules=rules)


def test_a_matched_write_to_an_earlier_output_is_not_lost():
    rules = rule("sin(relu(-x)), -x", "sin(-clamp_max(x, 0)), x * -1")

    def program(x):
        y = -x
        view = y[1:]
        return y.relu_().sin(), view

    assert_declined("write", program, randn(8), rules=rules)


def test_two_inputs_may_be_one_tensor_at_run_time():
    def program(x, other):
        y = x.exp()
        other.add_(1)
        return y.log()

    module = optimized(program, randn(3), randn(3), rules=LOG_EXP).module
    x = torch.zeros(3)
    assert torch.equal(module(x, x), torch.zeros(3))


def test_opaque_python_in_the_middle_of_a_match_stops_it():
    module = traced(lambda x: x.exp().log(), randn(3))
    (log,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.log.default)
    with module.graph.inserting_before(log):
        module.graph.call_function(torch._C._set_grad_enabled, (False,))
    assert refusals(rewrite.apply(module, LOG_EXP)) == {"write"}


def test_a_result_does_not_become_an_alias_of_an_input():
    assert optimized(lambda x: x.neg().neg(), randn(3), rules=NEGATION).report.applied

    def written_later(x):
        z = x.sin()
        y = z.neg().neg()
        z.add_(1)
        return y * z

    assert optimized(written_later, randn(3), rules=NEGATION).report.applied


def test_that_copy_is_dropped_where_nothing_could_tell():
    result = optimized(lambda x: x.neg().neg().sin(), randn(3), rules=NEGATION)
    assert calls(result.module) == ["sin"]


@pytest.mark.parametrize("use", [lambda y: y, lambda y: y.add_(1).sum()])
def test_a_view_that_can_be_seen_stays_a_view(use):
    rules = rule("x.mT.mT", "x + 0", "x: T[M, N]")
    assert_declined("alias", lambda x: use(x.t().t()), randn(2, 3), rules=rules)


@pytest.mark.parametrize("use", [lambda y: y, lambda y: y.sin(), lambda y: y.view(-1).cumsum(0)])
def test_strides_that_can_be_seen_are_kept(use):
    rules = rule("mm(a, b)", "(b.mT @ a.mT).mT", "a: T[2, 3], b: T[3, 4]")
    result = optimized(lambda a, b: use(a.mm(b)), randn(2, 3), randn(3, 4), rules=rules)
    assert result.report.applied


def test_strides_that_cannot_be_given_back_decline():
    rules = rule("slice(-x, 1, 0, 2)", "-slice(x, 1, 0, 2)", "x: T[M, N]")
    assert_declined("strides", lambda x: (-x)[:, 0:2], randn(3, 4), rules=rules)


def test_a_sparse_result_is_not_replaced():
    module = traced(lambda x: x.to_sparse().neg().neg(), randn(3))
    assert refusals(rewrite.apply(module, rule("-(-x)", "x", "x"))) == {"result"}


def test_a_size_that_is_not_known_for_every_input_declines():
    rules = rule("-(-x)", "x * 1 if N > 4 else x * 1.0", "x: T[N]")
    shapes = [({0: torch.export.Dim("n")},)]
    report = optimized(lambda x: torch.neg(-x), randn(6), rules=rules, dynamic_shapes=shapes).report
    assert refusals(report) == {"size"} and not report.applied
