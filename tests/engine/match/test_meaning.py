"""A rule matches no more than it says: unpacking counts, and an axis is one position."""

import pytest
import torch
from torch import randn

import rewrite
from tests.engine.support import optimized, refusals, rule

ROWS = """
rule rows(x: Float[_, N]):
    match:
        a, b = {}
        return a + b
    replace: return sum(x, [0]).reshape({})
"""


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize(
    ("call", "shape", "parts"),
    [("unbind(x, 0)", "N", torch.unbind), ("split(x, 1)", "1, N", lambda x: x.split(1))],
)
def test_unpacking_matches_only_as_many_results_as_names(call, shape, parts, rows):
    def model(x):
        a, b, *_ = parts(x)
        return a + b

    result = optimized(model, randn(rows, 4), rules=rewrite.parse(ROWS.format(call, shape)))
    assert result.report.counts["rows"] == (rows == 2)


@pytest.mark.parametrize("call", ["native_layer_norm(x, [N], None, None, 1e-5)", "[N, N, N]"])
def test_a_wrong_count_that_the_text_shows_is_an_error(call):
    with pytest.raises(rewrite.RuleError, match="2 names cannot take 3 values"):
        rewrite.parse(ROWS.format(call, "N"))


@pytest.mark.parametrize(
    ("step", "result", "right", "wrong"),
    [
        ("a, b = unbind(x, 0)", "a + b", (2, 4), (3, 4)),
        ("a, b = x.shape", "mean(x, [0]) * a", (2, 4), (2, 4, 1)),
    ],
)
def test_unpacking_counts_in_a_replacement_too(step, result, right, wrong):
    rules = rewrite.parse(
        "rule mine(x: Float[...]):\n    match: return sum(x, [0])\n"
        f"    replace:\n        {step}\n        return {result}\n"
    )
    assert optimized(lambda x: x.sum(0), randn(right), rules=rules).report.applied
    assert refusals(optimized(lambda x: x.sum(0), randn(wrong), rules=rules).report) == {"build"}


def axes_taken(condition):
    rules = rule(
        "log(softmax(x, d))", "log_softmax(x, d)", "x: T[*S], d: Int", f"require {condition}"
    )

    def fires(axis):
        result = optimized(lambda x: x.softmax(axis).log(), randn(2, 3, 4), rules=rules)
        return bool(result.report.applied)

    taken = [axis for axis in range(3) if fires(axis)]
    assert taken == [axis for axis in range(3) if fires(axis - 3)]
    return taken


@pytest.mark.parametrize(
    ("condition", "axes"),
    [
        ("d == 1", [1]),
        ("d in [0, -1]", [0, 2]),
        ("d < 1", [0]),
        ("d == 1 and d < 1", []),
        ("0 < d and d < -1", [1]),
        ("d < len(S) - 1", [0, 1]),
        ("d + len(S) == 1", [1]),
        ("d + 1 == 0", [2]),
        ("(d + len(S) if d < 0 else d) * 2 == 2", [1]),
        ("d != 0 and S[d] == 4", [2]),
    ],
)
def test_an_axis_is_one_position_however_the_graph_writes_it(condition, axes):
    assert axes_taken(condition) == axes


@pytest.mark.parametrize("other", ["d + 0 != 1", "d + 1 == 2", "-d > 0", "abs(d) != 1", "d < 0"])
def test_an_axis_cannot_be_counted_from_both_ends_at_once(other):
    with pytest.raises(rewrite.RuleError) as caught:
        axes_taken(f"d == 1 and {other}")
    assert caught.value.code == "ambiguous-axis"


def test_a_number_that_is_no_axis_may_be_compared_in_any_way():
    rules = rule("x ** n", "x * x", "x: T[N], n: Int", "require n == 2 and n % 2 == 0")
    assert optimized(lambda x: x**2, randn(3), rules=rules).report.applied


@pytest.mark.parametrize("condition", ["j == i + 1", "j >= i + 1"])
@pytest.mark.parametrize(("i", "j", "fired"), [(0, 1, 1), (1, 2, 1), (2, 0, 0)])
def test_no_axis_follows_the_last(condition, i, j, fired):
    match, replace = "cumsum(flip(x, [i]), j)", "flip(cumsum(x, j), [i])"
    rules = rule(match, replace, "x: T[...], i: Int, j: Int", f"require {condition}")
    result = optimized(lambda x: x.flip(i).cumsum(j), randn(2, 3, 4), rules=rules)
    assert result.report.counts["mine"] == fired


RESHAPED = """
@numerics(exact)
rule r(x: Float[...]):
    match:
        y: Float[*S] = sin(x).reshape(...)
        return cos(y)
    replace: return cos(-sin(x.reshape(*S)))
"""


@pytest.mark.parametrize(
    ("views", "count"),
    [
        (lambda y: y.mT.reshape(4, 3, 3).mT, 1),
        (lambda y: y[..., None].permute(0, 1, 4, 3, 2).reshape(4, 3, 3).mT, 1),
        (lambda y: y.mT.reshape(3, 4, 3).mT, 0),
        (lambda y: y.transpose(0, 1).reshape(4, 3, 3).mT, 0),
        (lambda y: y.permute(1, 0, 3, 2).reshape(4, 3, 3).mT, 0),
    ],
)
def test_permutations_cancel_across_a_reshape_of_the_batch(views, count):
    rules = rewrite.parse(RESHAPED)
    result = optimized(lambda x: views(x.sin()).cos(), randn(2, 2, 3, 3), rules=rules)
    assert result.report.counts["r"] == count
