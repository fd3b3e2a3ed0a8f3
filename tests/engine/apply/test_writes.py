"""Rules with statements: one rule for each form of graph, and no write that can be seen is lost."""

import pytest
import torch
from torch import randn
from torch._inductor import config
from torch.testing import assert_close

import rewrite
from tests.acceptance.cases import Plain
from tests.acceptance.check import compare
from tests.engine.programs import USER_RULES, bend, double, gather
from tests.engine.support import calls, optimized, refusals

RULES = rewrite.parse(USER_RULES)


@torch.library.custom_op("programs::bend_and_sum", mutates_args=("dest",))
def bend_and_sum(dest: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return dest.copy_(x.tanh()).sum()


bend_and_sum.register_fake(lambda dest, x: x.new_empty(()))


def chain(x, y, before=None, between=None, after=None):
    tmp, dest, seen = y + 1, y - 1, []
    for step, action in (
        (before, lambda: double(tmp, x)),
        (between, lambda: bend(dest, tmp)),
        (after, lambda: None),
    ):
        seen += [step(x, tmp, dest)] if step else []
        action()
    return dest, *seen


def running_total(x, total):
    dest = torch.empty_like(x)
    gather(total, x)
    bend(dest, total)
    return dest


def functional(function, version):
    with config.patch(enable_auto_functionalized_v2=version == 2):
        return torch.export.export(Plain(function), tuple(randn(2, 3, 3))).run_decompositions({})


@pytest.mark.parametrize("version", [0, 1, 2], ids=["writing", "first", "second"])
@pytest.mark.parametrize(
    ("function", "rule"), [(chain, "drops_a_write"), (running_total, "keeps_both_writes")]
)
def test_one_rule_covers_every_form(function, rule, version):
    inputs = randn(3, 3), randn(3, 3)
    program = (
        functional(function, version) if version else torch.export.export(Plain(function), inputs)
    )
    result = rewrite.optimize(program, rules=RULES)
    assert result.report.counts == {rule: 1}
    assert compare(Plain(function), result.module, inputs) == []
    wrappers = {
        str(n.target) for n in result.program.graph.nodes if "functionalized" in str(n.target)
    }
    assert wrappers == {
        str(n.target) for n in program.graph.nodes if "functionalized" in str(n.target)
    }
    assert bool(wrappers) == bool(version) and "clone" not in calls(result.module)


@pytest.mark.parametrize(
    ("place", "step", "fires"),
    [
        ("before", lambda x, tmp, dest: tmp.sum(), True),
        ("between", lambda x, tmp, dest: dest.sum(), True),
        ("after", lambda x, tmp, dest: x.add_(1).sum(), True),
        ("before", lambda x, tmp, dest: tmp.mT, False),
        ("between", lambda x, tmp, dest: tmp.sum(), False),
        ("after", lambda x, tmp, dest: tmp[0] + 1, False),
        ("between", lambda x, tmp, dest: tmp[0].add_(1).sum(), False),
        ("between", lambda x, tmp, dest: x.add_(1).sum(), False),
    ],
)
def test_a_write_is_dropped_only_if_nothing_can_tell(place, step, fires):
    result = optimized(
        lambda x, y: chain(x, y, **{place: step}), randn(3, 3), randn(3, 3), rules=RULES
    )
    assert result.report.counts["drops_a_write"] == fires
    assert fires or refusals(result.report) == {"write"}


def test_a_read_before_the_write_is_not_one_after_it():
    def wrong_order(x, y):
        tmp, dest = y + 1, y - 1
        bend(dest, tmp)
        double(tmp, x)
        return dest

    assert not optimized(wrong_order, randn(3), randn(3), rules=RULES).report.applied


def test_a_kept_write_does_not_move_past_a_reader():
    def program(x, y):
        total, dest = y + 1, y - 1
        gather(total, x)
        seen = total.sum()
        bend(dest, total)
        return dest, seen

    assert refusals(optimized(program, randn(3), randn(3), rules=RULES).report) == {"write"}


@pytest.mark.parametrize(
    ("function", "fires"),
    [
        (lambda x: (x * 2).asinh(), 1),
        (lambda x: x.asinh(), 0),
        (lambda x: (y := x * 2).asinh() + y, 0),
    ],
)
def test_a_replacement_overwrites_only_what_is_never_read_again(function, fires):
    assert optimized(function, randn(3), rules=RULES).report.counts["overwrites"] == fires


@pytest.mark.parametrize("version", [0, 2])
def test_a_call_may_write_and_give_a_result(version):
    rules = rewrite.parse("""
@assume(no_grad)
rule apart(dest: T[*S], x: T[*S]):
    match:
        total = programs.bend_and_sum(dest, x)
        return total
    replace:
        programs.bend(dest, x)
        return sum(dest)
""")

    def function(x, y):
        return bend_and_sum(dest := y + 1, x), dest

    inputs = randn(3, 3), randn(3, 3)
    program = functional(function, 2) if version else torch.export.export(Plain(function), inputs)
    result = rewrite.optimize(program, rules=rules)
    assert result.report.counts == {"apart": 1}
    assert compare(Plain(function), result.module, inputs) == []
    rewrite.verify(rules, examples=10)


@pytest.mark.parametrize("position", ["joint", "post_grad"])
@torch.no_grad()
def test_inductor_takes_the_new_writes(position):
    inputs = randn(3, 3), randn(3, 3)
    copies = [x.clone() for x in inputs]
    with config.patch(fx_graph_cache=False), rewrite.install_inductor_pass(RULES, position):
        got = torch.compile(running_total)(*copies)
    assert rewrite.compile_reports()[-1].counts == {"keeps_both_writes": 1}
    assert_close((got, copies), (running_total(*inputs), inputs))


@pytest.mark.parametrize(
    ("replacement", "complaint"),
    [
        ("programs.gather(total, x * 2)", "`total` afterwards"),
        ("programs.gather(total, x)\n        programs.unbend(total)", "`total` afterwards"),
    ],
)
def test_verify_compares_what_is_written(replacement, complaint):
    text = "rule r(total: T[*S], x: T[*S]):\n    match: total.add_(x)\n    replace:\n        "
    rewrite.verify(rewrite.parse(text + "programs.gather(total, x)"), examples=10)
    with pytest.raises(AssertionError, match=complaint):
        rewrite.verify(rewrite.parse(text + replacement), examples=10)


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        (["programs.bend(x * 2, y)"], "writes"),
        (["v = x.mT", "programs.bend(v, y)"], "writes"),
        (["v = x.mT", "programs.bend(x, y)", "programs.bend(y, v)"], "writes"),
        (["relu(x)"], "misplaced"),
    ],
)
def test_a_write_that_would_mean_two_things_is_an_error(lines, code):
    body = "".join(f"        {line}\n" for line in lines)
    with pytest.raises(rewrite.RuleError) as error:
        rewrite.parse(f"rule r(x, y):\n    match: programs.double(x, y)\n    replace:\n{body}")
    assert error.value.diagnostics[0].code == code


BUFFERS = rewrite.parse("""
rule two_buffers(x: T[...]):
    match:
        tmp = empty_like(x)
        dest = empty_like(x)
        programs.double(tmp, x)
        programs.bend(dest, tmp)
        return dest
    replace: return tanh(x * 2)

rule the_other(x: T[...], y: T[...]):
    match:
        a = zeros_like(x)
        b = zeros_like(x)
        a.add_(x)
        b.add_(y)
        return b
    replace: return y + 0

rule less_zeros(x: T[...]):
    match:
        a = zeros_like(x)
        a.add_(x)
        return a - zeros_like(x)
    replace: return x + 0
""")
IN_PLACE = rewrite.parse("""
@numerics(rounding)
rule in_place(t: T[*S], x: T[*S]):
    match: return t + 2 * x
    replace:
        t.add_(x, alpha=2)
        return t
""")


def test_steps_that_read_alike_are_separate_buffers():
    def two(x):
        tmp, dest = torch.empty_like(x), torch.empty_like(x)
        double(tmp, x)
        bend(dest, tmp)
        return dest

    def one(x, y):
        a = torch.zeros_like(x)
        a += x
        a += y
        return a

    def itself(x):
        a = torch.zeros_like(x)
        a += x
        return a - a

    assert optimized(two, randn(3), rules=BUFFERS).report.counts == {"two_buffers": 1}
    assert not optimized(one, randn(3), randn(3), rules=BUFFERS).report.counts
    assert not optimized(itself, randn(3), rules=BUFFERS).report.counts


@pytest.mark.parametrize(
    ("view", "fires"),
    [
        (lambda t: t[:5].unfold(0, 3, 1), False),
        (lambda t: t[:7].unfold(0, 3, 2), False),
        (lambda t: t[:3].expand(3, 3), False),
        (lambda t: t.view(3, 4)[:, :3], True),
    ],
)
def test_nothing_is_written_to_elements_that_overlap(view, fires):
    def program(v, y):
        return (view(v * 3) + 2 * y).cos()

    assert (
        optimized(program, randn(12), randn(3, 3), rules=IN_PLACE).report.counts["in_place"]
        == fires
    )


def test_a_functional_graph_copies_no_overlapping_tensor_to_write_to():
    rules = rewrite.parse(
        "rule k(t: T[*S], x: T[*S]):\n    match: t.add_(x)\n    replace: programs.gather(t, x)"
    )

    def program(v):
        return (v.sin().unfold(0, 3, 1) + v.cos().unfold(0, 3, 1)).sin()

    v = randn(5)
    assert_close(torch.compile(program, backend="rewrite", options={"rules": rules})(v), program(v))


@pytest.mark.parametrize(
    ("program", "fires"),
    [
        (lambda x, y: (x.sigmoid() + 2 * y).sin(), False),
        (lambda x, y: (t := x * 3).sin() * (t + 2 * y), False),
        (lambda x, y: (t := x * 3).sum() * (t + 2 * y), True),
    ],
)
def test_nothing_is_overwritten_that_a_gradient_needs(program, fires):
    inputs = randn(3, requires_grad=True), randn(3, requires_grad=True)
    result = rewrite.optimize(Plain(program), inputs, rules=IN_PLACE)
    assert result.report.counts["in_place"] == fires
    got, want = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (result.module, program))
    assert_close(got, want)
    frozen = rewrite.optimize(Plain(program), inputs, rules=IN_PLACE, freeze=True)
    assert frozen.report.counts == {"in_place": 1}
