import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rewrite
from rewrite.compiler.canonical import texts

TREES = st.recursive(
    st.integers(0, 2),
    lambda inner: (
        st.tuples(st.sampled_from(["relu", "softmax", "sum"]), inner)
        | st.tuples(st.sampled_from(["add", "mul", "sub", "maximum", "matmul"]), inner, inner)
    ),
    max_leaves=8,
)
SPELLINGS = {
    "relu": ["relu({})", "({}).relu()", "aten.relu({})", "torch.relu(input={})"],
    "softmax": ["softmax({}, -1)", "({}).softmax(dim=-1)", "softmax({}, -1, dtype=None)"],
    "sum": ["sum({}, [0])", "({}).sum(0, keepdim=False)", "sum({}, dim=[0])"],
    "add": ["({0} + {1})", "({1} + {0})", "add({0}, {1}, alpha=1)", "({1}).add({0})"],
    "mul": ["({0} * {1})", "({1} * {0})", "multiply({0}, other={1})"],
    "sub": ["({0} - {1})", "sub({0}, {1})", "subtract({0}, {1})"],
    "maximum": ["maximum({0}, {1})", "maximum({1}, {0})"],
    "matmul": ["({0} @ {1})", "matmul({0}, {1})", "({0}).matmul({1})"],
}


def text_of(source):
    (rule,) = rewrite.parse(source)
    return texts(rule)[1]


def rule(match, replace="x", name="r", more=""):
    head = f"rule {name}(x: T[*B]):\n    match: return {match}\n"
    return f"{head}{more}    replace: return {replace}\n"


def respelled(tree, rng):
    names, steps = rng.sample(["x", "y", "z", "left", "right"], 3), []
    dtype, size = rng.sample(["T", "U", "N", "D"], 2)

    def spell(node):
        if isinstance(node, int):
            return names[node]
        text = rng.choice(SPELLINGS[node[0]]).format(*map(spell, node[1:]))
        if rng.random() < 0.3:
            steps.append(f"        s{len(steps)} = {text}\n")
            return f"s{len(steps) - 1}"
        return text

    result = spell(("sub", tree, 0))
    params = ", ".join(f"{name}: {dtype}[{size}, {size}]" for name in rng.sample(names, 3))
    tests = rng.sample([f"{size} > 1", rng.choice([f"{size} != 3", f"3 != {size}"])], 2)
    requires = rng.choice([" and ", "\n    require "]).join(tests)
    return (
        f"rule {rng.choice('fg')}({params}):\n    match:\n{''.join(steps)}        return {result}\n"
        f"    require {requires}\n    replace: return {names[0]}\n"
    )


@settings(max_examples=100)
@given(TREES, st.randoms(use_true_random=False))
def test_respelled_rules_have_one_canonical_text(tree, rng):
    assert text_of(respelled(tree, rng)) == text_of(respelled(tree, rng))


@pytest.mark.parametrize(
    "matches",
    [
        ["x * 1", "x * 1.0", "x * True"],
        ["x + 0", "x + 0.0", "x + -0.0", "x + False"],
        ["x - relu(x)", "relu(x) - x"],
        ["x @ relu(x)", "relu(x) @ x"],
        ["add(x, relu(x), alpha=2)", "add(relu(x), x, alpha=2)"],
        ["softmax(x, -1)", "softmax(x, 1)", "softmax(x, -1, float32)"],
    ],
)
def test_rules_that_differ_have_different_texts(matches):
    assert len({text_of(rule(match)) for match in matches}) == len(matches)
    named = (rule(match, name=f"r{at}") for at, match in enumerate(matches))
    assert len(rewrite.parse("".join(named))) > 1


def test_of_two_duplicates_the_first_is_kept():
    first, second = rule("x * relu(x)", name="first"), rule("relu(x).mul(x)", name="second")
    assert rewrite.parse(first + second).names == ["first"]
    assert (rewrite.parse(second) + rewrite.parse(first)).names == ["second"]
    assert len(rewrite.builtin() + rewrite.builtin()) == len(rewrite.builtin())


def test_a_conflict_names_both_rules():
    first = rewrite.parse(rule("abs(abs(x))", "abs(x)", "first"), "a.rules")
    second = rewrite.parse(rule("x.abs().abs()", "relu(x)", "second"), "b.rules")
    with pytest.raises(
        rewrite.RuleError, match=r"`second` at b.rules:1.*`first` at a.rules:1"
    ) as e:
        first + second
    assert e.value.code == "conflict"


def test_a_condition_settles_a_conflict():
    special = rule("abs(abs(x))", "relu(x)", "special", "    require len(B) == 1\n")
    assert rewrite.parse(special + rule("abs(abs(x))", "abs(x)")).names == ["special", "r"]


def doubling(steps, name):
    body = "".join(f"        {name}{n + 1} = {name}{n} + {name}{n}\n" for n in range(steps))
    head = f"rule {name}({name}0: T[*B]):\n    match:\n{body}        return {name}{steps}\n"
    return f"{head}    replace: return {name}0\n"


def calls_to_deduplicate(steps):
    text, count = doubling(steps, "a") + doubling(steps, "b"), 0

    def tally(frame, event, arg):
        nonlocal count
        count += 1

    before = sys.getprofile()
    sys.setprofile(tally)
    try:
        assert rewrite.parse(text).names == ["a"]
    finally:
        sys.setprofile(before)
    return count


def test_sixty_doubling_steps_print_and_deduplicate_in_linear_work():
    assert len(text_of(doubling(60, "a")).splitlines()) < 80
    assert calls_to_deduplicate(60) < 2.2 * calls_to_deduplicate(30)
