import pytest
import torch
from torch import nn, randn
from torch._dynamo.source import ConstantSource
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import rewrite
from rewrite.ops.shapes import Sizes
from tests.acceptance.cases import Net, Plain
from tests.acceptance.check import compare, count_ops
from tests.engine.support import attention, calls, optimized, rule


def exported(function, inputs, axes, **options):
    return torch.export.export(Plain(function), inputs, dynamic_shapes=(tuple(axes),), **options)


def guards_of(program):
    held = program.graph.find_nodes(op="placeholder")[0].meta["val"]
    environment = held.fake_mode.shape_env
    return list(environment.guards), dict(environment.var_to_range), dict(environment.replacements)


@pytest.mark.parametrize("core", [False, True])
def test_one_module_serves_every_size_and_gains_no_guard(core):
    def flat(q, k, v, mask):
        batch, heads, length, width = q.shape
        q, k, v = (x.reshape(batch * heads, -1, width) for x in (q, k, v))
        scores = q.bmm(k.mT)
        scores = (scores.view(batch, heads, length, -1) + mask).view(scores.shape)
        return scores.softmax(-1).bmm(v), torch.arange(scores.size(1))

    def inputs(batch, length, keys):
        k, v = randn(2, batch, 3, keys, 8)
        return randn(batch, 3, length, 8), k.clone(), v.clone(), randn(batch, 1, length, keys)

    b, n, s = (Dim(name, min=1, max=64) for name in "bns")
    axes = [{0: b, 2: n}, *[{0: b, 2: s}] * 2, {0: b, 2: n, 3: s}]
    # Older versions cannot prove that min(8n, 24n) is 8n, and export this only with an assert.
    defer = torch.__version__ < (2, 13)
    program = exported(
        flat, inputs(2, 5, 7), axes, prefer_deferred_runtime_asserts_over_guards=defer
    )
    program = program.run_decompositions() if core else program
    before = guards_of(program)
    result = rewrite.optimize(program)
    assert result.report.counts == {"attention": 1}
    assert guards_of(program) == before
    assert result.program.range_constraints == program.range_constraints
    for sizes in [(2, 5, 7), (1, 1, 1), (4, 1, 9), (1, 6, 1), (3, 33, 64)]:
        assert compare(Plain(flat), result.module, inputs(*sizes)) == []


@pytest.mark.parametrize(
    "condition, verdict",
    [
        ("N >= 1 and N <= 9", True),
        ("2 * N > N", True),
        ("N > 9", False),
        ("N != 1", None),
        ("N > 1", None),
        ("N % 2 == 0", None),
        ("not N == 4", None),
        ("N == 4 or N < 10", True),
        ("N == 4 and N > 9", False),
    ],
)
def test_a_condition_is_true_false_or_unknown(condition, verdict):
    program = exported(lambda x: x.neg().neg(), (randn(4),), [{0: Dim("n", min=1, max=9)}])
    report = rewrite.optimize(
        program, rules=rule("-(-x)", "x", "x: T[N]", f"require {condition}")
    ).report
    assert bool(report.applied) == (verdict is True)
    assert ("not known to hold" in str(report)) == (verdict is None)


def test_a_replacement_that_would_add_a_guard_is_declined():
    program = exported(lambda x: x.neg().neg(), (randn(4),), [{0: Dim("n", max=9)}])
    before = guards_of(program)
    report = rewrite.optimize(program, rules=rule("-(-x)", "x + x.new_zeros([4])")).report
    assert not report.applied and guards_of(program) == before


def test_a_replacement_computes_the_sizes_that_it_names():
    rules = rule("mean(x)", "sum(x.reshape(M * N)) / (M * N)", "x: T[M, N]")
    program = exported(
        lambda x: x[1:].mean(), (randn(7, 3),), [{0: 2 * Dim("m", min=2) + 1, 1: Dim("n")}]
    )
    result = rewrite.optimize(program, rules=rules)
    assert result.report.applied
    x = randn(11, 5)
    torch.testing.assert_close(result.module(x), x[1:].mean())


def test_a_batch_of_one_is_an_mm_and_an_inner_size_of_one_is_a_multiplication():
    assert "mm" in calls(optimized(torch.bmm, randn(1, 3, 4), randn(1, 4, 5)).module)
    outer = optimized(torch.matmul, randn(2, 3, 1), randn(1, 5))
    assert calls(outer.module) == ["mul", "autocast"]
    assert calls(optimized(torch.bmm, randn(2, 3, 4), randn(2, 4, 5)).module) == ["bmm"]


def test_a_size_that_merely_may_be_one_takes_the_general_path():
    b, k = Dim("b", min=1), Dim("k", min=1)
    program = exported(torch.bmm, (randn(2, 3, 4), randn(2, 4, 5)), [{0: b, 2: k}, {0: b, 1: k}])
    assert calls(rewrite.optimize(program).module) == ["bmm"]


def test_a_size_that_depends_on_data_takes_the_general_path():
    def program(x, chosen):
        rows = x[chosen]
        return rows.t() @ rows, attention(rows, x, x)

    source = exported(program, (randn(5, 4), randn(5) > 0), [None, None])
    before = guards_of(source)
    result = rewrite.optimize(source)
    assert result.report.counts == {"attention": 1}
    assert guards_of(source) == before and count_ops(result.module, "matmul") == 1
    for count in (0, 1, 3):
        assert compare(Plain(program), result.module, (randn(5, 4), torch.arange(5) < count)) == []


@pytest.mark.parametrize("axes", [(), (0,), ((0, 1),)])
def test_a_squeeze_still_drops_a_dynamic_size_of_one(axes):
    model = Net(lambda m, x: m.fc(x).squeeze(*axes).relu(), fc=nn.Linear(4, 5))
    shapes = (({0: Dim("batch", min=1)},),)
    module = rewrite.optimize(model, (randn(3, 4),), dynamic_shapes=shapes).module
    x = randn(1, 4)
    torch.testing.assert_close(module(x), model(x))


@pytest.mark.parametrize(
    ("match", "more", "replace", "function"),
    [
        ("sum(x, [3]) / D", "require D > 0", "mean(x, [3])", lambda x: x.sum(3) / x.shape[3]),
        ("sin(x)[:, -1]", "", "sin(x[:, -1])", lambda x: x.sin()[:, -1].softmax(-1)),
        (
            "scaled_dot_product_attention(x, x, x)",
            "",
            "softmax(x @ x.mT / sqrt(D), -1) @ x",
            lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x) + 1,
        ),
        ("abs(-x)", "", "abs(x)", lambda x: (y := -x).abs() + torch.ones_like(y)),
    ],
    ids=["a positive size", "the last token", "the root of a size", "a query"],
)
@torch.no_grad()
def test_the_back_end_matches_on_dynamic_sizes(match, more, replace, function):
    torch.compiler.reset()
    rewrite.compile_reports(clear=True)
    options = {"rules": rule(match, replace, "x: T[B, H, L, D]", more)}
    fast = torch.compile(function, backend="rewrite", dynamic=True, options=options)
    for x in (torch.randn(2, 3, 5, 8), torch.randn(3, 2, 4, 6)):
        torch.testing.assert_close(fast(x), function(x))
    assert [report.counts for report in rewrite.compile_reports()] == [{"mine": 1}]


@torch.no_grad()
def test_two_halves_that_are_guarded_to_be_equal_make_an_even_size():
    def turn(x, cos, sin):
        a, b = x[..., ::2], x[..., 1::2]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    rewrite.compile_reports(clear=True)
    fast = rewrite.accelerate(Plain(turn))
    for pairs in (8, 5):
        inputs = torch.randn(3, 9, 2 * pairs), torch.randn(9, pairs), torch.randn(9, pairs)
        torch.testing.assert_close(fast(*inputs), turn(*inputs))
    assert [report.counts for report in rewrite.compile_reports()] == [{"rotary": 1}]
    with pytest.raises(RuntimeError, match="size"):
        fast(torch.randn(3, 9, 11), *inputs[1:])


def test_a_guarded_quotient_with_no_remainder_fixes_the_size():
    env = ShapeEnv()
    size = env.create_symintnode(env.create_symbol(6, ConstantSource("s")), hint=6)
    assert size % 3 == 0 and size // 3 == 2
    assert Sizes(env, "guarded").equal(size, 6)
