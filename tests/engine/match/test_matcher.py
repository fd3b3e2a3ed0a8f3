import pytest
import torch
import torch.nn.functional as F
from torch import randn

import rewrite
from tests.engine.support import calls, optimized, refusals, rule, traced

ADDMM = "b: T[N], x: T[M, K], y: T[K, N]"


@pytest.mark.parametrize(
    "spelling, fires",
    [
        (lambda b, x, y: torch.addmm(b, x, y), 1),
        (lambda b, x, y: b.addmm(x, y, alpha=1.0, beta=1.0), 1),
        (lambda b, x, y: torch.addmm(input=b, mat2=y, mat1=x, alpha=1), 1),
        (lambda b, x, y: torch.addmm(b, x, y, alpha=2), 0),
    ],
)
@pytest.mark.parametrize("pattern", ["addmm(b, x, y)", "b.addmm(mat1=x, mat2=y, beta=1.0)"])
def test_an_omitted_argument_equals_its_default(pattern, spelling, fires):
    rules = rule(pattern, "mm(x, y) + b", ADDMM)
    result = optimized(spelling, randn(4), randn(2, 3), randn(3, 4), rules=rules)
    assert result.report.counts["mine"] == fires


@pytest.mark.parametrize("axis, fires", [(2, 1), (-1, 1), (1, 0), (-2, 0)])
def test_an_axis_counts_from_either_end(axis, fires):
    rules = rule("log(softmax(x, -1))", "log_softmax(x, -1)", numerics="exact")
    result = optimized(lambda x: x.softmax(axis).log(), randn(3, 3, 3), rules=rules)
    assert result.report.counts["mine"] == fires


def test_the_axes_of_a_reduction_may_come_in_any_order():
    rules = rule("sum(x, [0, -1])", "sum(sum(x, [-1]), [0])")
    assert optimized(lambda x: x.sum((2, 0)), randn(2, 3, 4), rules=rules).report.counts["mine"]


@pytest.mark.parametrize(
    "spelling, fires",
    [
        (lambda x, y: x.exp() + y, 1),
        (lambda x, y: y + x.exp(), 1),
        (lambda x, y: x.exp().add_(y), 1),
        (lambda x, y: torch.add(y, x.exp(), alpha=2), 0),
        (lambda x, y: y - x.exp(), 0),
    ],
)
def test_only_commutative_operands_change_places(spelling, fires):
    rules = rule("exp(x) + y", "expm1(x) + 1 + y", "x: T[...], y: T[...]")
    assert optimized(spelling, randn(3), randn(3), rules=rules).report.counts["mine"] == fires


@pytest.mark.parametrize(
    "between, fires",
    [
        (lambda y: y.view(6, 4), 1),
        (lambda y: y.flatten().clone().unsqueeze(0).expand(1, 24).reshape(6, 4).contiguous(), 1),
        (lambda y: y.permute(1, 2, 0).permute(2, 0, 1).reshape(6, 4), 1),
        (lambda y: y.transpose(0, 1).reshape(6, 4), 0),
    ],
)
def test_any_chain_of_reshapes_is_one_and_a_permutation_is_not(between, fires):
    params = "x: T[...], M: Int, N: Int"
    rules = rule("-(-x).reshape(M, N)", "x.reshape(M, N)", params, numerics="exact")
    result = optimized(lambda x: -between(-x), randn(2, 3, 4), rules=rules)
    assert result.report.counts["mine"] == fires


def test_a_variable_used_twice_is_one_value():
    rules = rule("sin(x) * cos(x)", "sin(x * 2) / 2")
    same = optimized(lambda x: x.exp().sin() * x.clone().exp().cos(), randn(3), rules=rules)
    other = optimized(lambda x, y: x.sin() * y.cos(), randn(3), randn(3), rules=rules)
    assert (same.report.counts["mine"], other.report.counts["mine"]) == (1, 0)


def test_two_random_draws_are_not_one_value():
    rules = rule("x - x", "x * 0")
    assert not optimized(
        lambda x: torch.rand(3) - torch.rand(3), randn(3), rules=rules
    ).report.applied


def test_a_float_is_not_an_integer_where_it_promotes():
    rules = rule("(x * 2) / 4", "x / 2")
    for x, fires in ((randn(3), 1), (torch.arange(3), 0)):
        assert optimized(lambda x: x * 2.0 / 4, x, rules=rules).report.counts["mine"] == fires


def test_a_scalar_matches_a_literal_tensor_but_not_an_input():
    rules = rule("x / s", "x * (1 / s)", "x: T[...], s: Scalar")
    assert optimized(lambda x: x / torch.tensor(4.0).sqrt(), randn(3), rules=rules).report.applied
    assert not optimized(lambda x, s: x / s, randn(3), randn(()), rules=rules).report.applied


NEGATIONS = """
pattern negated(x, out n: Int):
    given m: Int
    case -negated(x, m) with n = m + 1
    case x with n = 0
rule collapse(x: T[...], n: Int):
    match: return negated(x, n).relu()
    require n > 1
    replace: return relu(x if n % 2 == 0 else -x)
"""


def test_a_recursive_pattern_takes_a_chain_deeper_than_the_python_stack():
    def deep(x):
        for _ in range(1501):
            x = -x
        return x.relu()

    module, x = traced(deep, randn(3)), randn(3)
    assert rewrite.apply(module, rewrite.parse(NEGATIONS)).counts == {"collapse": 1}
    assert calls(module) == ["neg", "relu"]
    assert torch.equal(module(x), deep(x))


def test_a_declined_match_gives_way_to_a_smaller_one():
    def shared(x):
        first = -x
        return torch.neg(torch.neg(first)).relu(), first

    result = optimized(shared, randn(3), rules=rewrite.parse(NEGATIONS))
    assert calls(result.module) == ["neg", "relu"]


def test_sixty_doubling_steps_match_and_build_without_unfolding():
    def doubled(x):
        for _ in range(60):
            x = x + x
        return x

    matched, built = (
        "".join(f"        y = {step}\n" for _ in range(59))
        for step in ("y + y", "maximum(y, y) * 2")
    )
    rules = rewrite.parse(
        f"rule double(x: T[...]):\n    match:\n        y = x + x\n{matched}        return y\n"
        f"    replace:\n        y = x * 2\n{built}        return y"
    )
    assert optimized(doubled, randn(3), rules=rules).report.counts == {"double": 1}


def test_a_search_without_end_is_given_up():
    rules = rewrite.parse("""
pattern any_way(x):
    case -any_way(x)
    case neg(any_way(x)).reshape(...)
    case x
rule hopeless(x: T[7]):
    match: return relu(any_way(x))
    replace: return x
""")

    def deep(x):
        for _ in range(40):
            x = -x
        return x.relu()

    assert refusals(rewrite.apply(traced(deep, randn(3)), rules)) == {"limit"}


def test_a_rule_may_have_several_outputs():
    rules = rewrite.parse("""
rule both(x: T[M, N]):
    match: return amin(x, [-1]), amax(x, [-1])
    replace:
        low, high = aminmax(x, dim=-1)
        return low, high
""")
    result = optimized(lambda x: (x.amin(1).exp(), x.amax(-1)), randn(3, 4), rules=rules)
    assert calls(result.module) == ["aminmax", "exp"]


@torch.library.custom_op("matcher_tests::softplus", mutates_args=())
def softplus(x: torch.Tensor) -> torch.Tensor:
    return F.softplus(x)


softplus.register_fake(torch.empty_like)


def test_rules_match_and_call_any_registered_operator():
    forth = rule("log1p(exp(x))", "matcher_tests.softplus(x)")
    back = rule("matcher_tests.softplus(x)", "log1p(exp(x))")
    assert calls(optimized(lambda x: x.exp().log1p(), randn(3), rules=forth).module) == ["softplus"]
    assert calls(optimized(lambda x: softplus(x), randn(3), rules=back).module) == ["exp", "log1p"]


@pytest.mark.parametrize(
    "call, declared, function",
    [
        ("tile({}, a)", "a: Ints", lambda x, y: x.tile(2, 3)),
        ("diag_embed({}, 0, a, b)", "a: Int, b: Int", lambda x, y: x.diag_embed(0, 0, 2)),
        (
            "cosine_similarity({}, y, a)",
            "y: T[...], a: Int",
            lambda x, y: torch.cosine_similarity(x, y, 1),
        ),
    ],
)
def test_a_bound_axis_means_in_the_replacement_what_it_meant(call, declared, function):
    rules = rule("-" + call.format("x"), call.format("-x"), f"x: T[...], {declared}")
    result = optimized(lambda x, y: -function(x, y), randn(3, 3), randn(3, 3, 3), rules=rules)
    assert result.report.counts == {"mine": 1}


@pytest.mark.parametrize("axes, count", [((-2, -1), 1), ((-1, -2), 0)])
def test_the_order_of_axes_counts_where_the_operator_minds_it(axes, count):
    rules = rule("linalg_matrix_norm(x, 1, [-2, -1])", "amax(sum(abs(x), [-2]), [-1])")
    result = optimized(lambda x: torch.linalg.matrix_norm(x, 1, axes), randn(3, 3), rules=rules)
    assert result.report.counts["mine"] == count


@pytest.mark.parametrize("sign", ["<", "<=", ">", ">=", "==", "!="])
def test_a_number_may_come_first_in_a_comparison(sign):
    rules = rule(f"(1 {sign} x) * x", f"where(1 {sign} x, x, 0)", "x: Float[...]")
    model = eval(f"lambda x: (1 {sign} x) * x")
    assert optimized(model, torch.arange(4.0), rules=rules).report.counts == {"mine": 1}
