"""A search that is cut short says so, and long chains cost no more than their length."""

import pytest
import torch
from torch import randn

import rewrite
from rewrite.compiler.builtins import operators
from rewrite.engine import driver
from rewrite.engine.graph import constants
from rewrite.engine.match import budget, equality, search
from rewrite.engine.match.index import Index
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.steps import siblings
from tests.engine.support import optimized, refusals, rule, traced

LINKS = {
    "reshapes": lambda x: x.reshape(16, 8).reshape(2, 8, 8),
    "casts": lambda x: x.double().float(),
    "scalings": lambda x: x * 1.25 / 1.25,
    "copies": lambda x: x.clone().clone(),
    "transposes": lambda x: x.mT.mT,
}


def chained(link, count, x):
    for _ in range(count):
        x = link(x)
    return x


@pytest.fixture
def work(monkeypatch):
    """Steps of the matcher, and states of nodes that were computed, as a measure of time."""
    matchers, asked, ask = [], [], Index._computed

    def matcher(*args):
        matchers.append(Matcher(*args))
        return matchers[-1]

    def measure(model, **options):
        del matchers[:], asked[:]
        report = optimized(model, randn(2, 8, 8), **options).report
        return sum(matcher.steps for matcher in matchers) + len(asked), report

    monkeypatch.setattr(driver, "Matcher", matcher)
    monkeypatch.setattr(Index, "_computed", lambda *args: asked.append(1) or ask(*args))
    return measure


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("is_attention", [True, False])
def test_twice_the_chain_is_about_twice_the_work(link, is_attention, work):
    def measured(count):
        def model(x):
            scores = x @ x.mT if is_attention else x.sin()
            return chained(LINKS[link], count, scores).softmax(-1) @ x

        steps, report = work(model)
        assert report.counts["attention"] == is_attention and "limit" not in refusals(report)
        return steps

    assert measured(30) < 2.5 * measured(15)


def test_a_hopeless_chain_does_not_cost_the_limit_at_every_node(work, monkeypatch):
    for module in (search, driver):
        monkeypatch.setattr(module, "MAX_STEPS", 10_000)
    rules = rewrite.parse(
        "from builtin import scaled\nrule mine(x: T[7], a: Scalar, b: Scalar):\n"
        "    match: return scaled(scaled(x, a), b)\n    replace: return x * (a * b)\n"
    )
    steps, report = work(lambda x: chained(LINKS["scalings"], 30, x), rules=rules)
    assert refusals(report) == {"limit"}
    assert steps < 10_000 * (budget.WASTE_ALLOWED + 1 + 60 * budget.REDUCED_SHARE)


def test_a_rewrite_at_the_bottom_of_a_chain_is_seen_from_its_top():
    rules = rewrite.parse("""
from builtin import scaled
rule top(x: T[...], s: Scalar):
    match: return abs(scaled(relu(x), s))
    replace: return relu(x) * abs(s)
rule bottom(x: T[...]):
    match: return clamp_min(x, 0)
    replace: return relu(x)
""")
    result = optimized(
        lambda x: (x.sin().clamp_min(0) * 2 * 3 * 4).abs(),
        randn(3),
        rules=rules,
    )
    assert result.report.counts == {"top": 1, "bottom": 1}


def total(parts, add):
    half = len(parts) // 2
    return add(total(parts[:half], add), total(parts[half:], add)) if half else parts[0]


@pytest.mark.parametrize(("count", "check"), [(4, "condition"), (16, "limit")])
def test_matches_that_were_never_tried_are_not_called_false(count, check):
    names = [f"a{at}" for at in range(count)]
    match = total(names, "({} + {})".format)
    # It reads every operand, so no order of them can be skipped.
    test = " or ".join(f"{name}.ndim == 2" for name in names)
    required = f'require {test} else "`a0.ndim == 2` is false, and so for the others"'
    rules = rule(f"relu({match})", "a0", ", ".join(names), required)
    module = traced(lambda *xs: total(xs, torch.add).relu(), *(randn(3) for _ in names))
    (refusal,) = rewrite.apply(module, rules).declined
    assert refusal.check == check and "`a0.ndim == 2` is false" in refusal.reason


@pytest.mark.parametrize("how", ["require", "types", "case"])
@pytest.mark.parametrize("count", [16, 32])
def test_conditions_prune_the_orders_of_a_sum(count, how, monkeypatch):
    monkeypatch.setattr(search, "MAX_STEPS", 20 * count**2)
    names = [f"a{at}" for at in range(count)]
    match, head = total(names, "({} + {})".format), ""
    test = " and ".join(f"{name}.ndim == {at}" for at, name in enumerate(names))
    params, more = ", ".join(names), f"require {test}" * (how == "require")
    if how == "types":
        params = ", ".join(f"{name}: T[{'1, ' * at}]" for at, name in enumerate(names))
    elif how == "case":
        head = "".join(f"pattern p{n}(x):\n    case x if x.ndim == {n}\n" for n in range(count))
        match = total([f"p{at}({name})" for at, name in enumerate(names)], "({} + {})".format)
    rules = rewrite.parse(
        f"{head}rule mine({params}):\n    match: return relu({match})\n"
        f"    {more}\n    replace: return clamp_min({' + '.join(names)}, 0)"
    )

    def report(ranks):
        inputs = [randn((1,) * rank) for rank in ranks]
        return rewrite.apply(traced(lambda *xs: total(xs, torch.add).relu(), *inputs), rules)

    assert report(reversed(range(count))).counts == {"mine": 1}
    hopeless = report([*range(count - 1), 0])
    assert not hopeless.applied and refusals(hopeless) == ({"condition"} if more else set())


@pytest.mark.parametrize("extra", [0, 1])
def test_comparing_two_long_computations_is_limited(extra):
    def model(x):
        a, b = (chained(torch.tanh, equality.MAX_COMPARED + extra, x) for _ in range(2))
        return a.sin() * b.cos()

    report = optimized(model, randn(3), rules=rule("sin(x) * cos(x)", "sin(x * 2) / 2")).report
    assert (len(report.applied), refusals(report)) == ((0, {"limit"}) if extra else (1, set()))


def test_the_places_for_a_further_result_are_limited(monkeypatch):
    def model(x):
        return x.sin(), x + 2, x + 3, x + 4

    rules = rule("sin(x), x + x.ndim * 7", "sin(x), x - -7")
    assert not optimized(model, randn(3), rules=rules).report.declined
    monkeypatch.setattr(siblings, "MAX_CANDIDATES", 2)
    assert refusals(optimized(model, randn(3), rules=rules).report) == {"limit"}


@pytest.mark.parametrize("link", ["scalings", "copies"])
def test_a_further_result_is_found_at_the_end_of_any_chain(link):
    rules = rewrite.parse("""
from builtin import scaled
rule both(x: T[...], s: Scalar):
    match: return amin(x, [-1]), amax(scaled(x, s), [-1])
    require s > 0
    replace:
        low, high = aminmax(x, dim=-1)
        return low, high * s
""")
    result = optimized(
        lambda x: (x.amin(-1), chained(LINKS[link], 20, x).amax(-1)), randn(3, 4), rules=rules
    )
    assert result.report.counts == {"both": 1}


@pytest.mark.parametrize("items", ["range({})", "[0] * {}", "range({} - 1) + [0]"])
def test_the_length_of_a_list_is_limited(items):
    def report(count):
        rules = rule("-(-x)", "x * 1", more=f"require len({items.format(count)}) > 0")
        return optimized(lambda x: torch.neg(-x), randn(3), rules=rules).report

    assert report(operators.MAX_ITEMS).applied
    assert refusals(report(operators.MAX_ITEMS + 1)) == {"limit"}


@pytest.mark.parametrize(
    ("params", "condition", "constant"),
    [
        ("m: Tensor", "below_diagonal(m, 4, 4) == 1", lambda: torch.ones(4, 4).tril()),
        ("m: Scalar", "m == 16", lambda: torch.ones(4, 4).sum()),
    ],
)
def test_a_constant_that_is_too_large_to_read_is_a_limit(params, condition, constant, monkeypatch):
    rules = rule("-x * m", "-(x * m)", f"x: T[...], {params}", f"require {condition}")
    assert optimized(lambda x: -x * constant(), randn(4, 4), rules=rules).report.applied
    monkeypatch.setattr(constants, "size_in_bytes", lambda _: constants.MAX_READ_BYTES + 1)
    report = optimized(lambda x: -x * constant(), randn(4, 4), rules=rules).report
    assert refusals(report) == {"limit"}


@pytest.mark.parametrize("extra", [0, 1])
def test_a_limit_inside_a_condition_is_not_called_false(extra):
    def model(x):
        a, b = (chained(torch.tanh, equality.MAX_COMPARED + extra, x) for _ in range(2))
        return abs(-(a.sin() * b.cos()))

    rules = rule("abs(-x)", "abs(x)", "x, z = None", "require matches(x, sin(z) * cos(z))")
    report = optimized(model, randn(3), rules=rules).report
    assert (len(report.applied), refusals(report)) == ((0, {"limit"}) if extra else (1, set()))
