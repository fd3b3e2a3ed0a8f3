"""`rewrite.draft` and `rewrite draft`.

Drafts are verified on fewer examples here. Set REWRITE_TEST_DRAFTS=full for the usual number.
"""

import copy
import functools
import math
import os
import sys
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.fx.experimental.proxy_tensor import make_fx

import rewrite
from rewrite.compat.graphs import pytree
from rewrite.diagnostics import Source
from rewrite.dsl.formatter import format_source
from rewrite.tools.lint.run import lint
from rewrite.tools.verify import runner
from tests.tools.pairs import PAIRS

X = torch.linspace(-2, 3, 12).reshape(3, 4)

pytestmark = pytest.mark.filterwarnings("error:.*[Tt]his rule")


@pytest.fixture(autouse=True)
def fewer_examples(monkeypatch):
    if os.environ.get("REWRITE_TEST_DRAFTS") != "full":
        monkeypatch.setattr(runner, "EXAMPLES", 16)


def fires(text, function, *args):
    """Whether the rule rewrites the function on these arguments. If so, nothing may change."""
    leaves, layout = pytree.tree_flatten(args)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        return function(*pytree.tree_unflatten([given.get(*p) for p in enumerate(leaves)], layout))

    ours, theirs = ([leaves[at].clone() for at in places] for _ in range(2))
    graph = make_fx(call, tracing_mode="fake", pre_dispatch=True)(*copy.deepcopy(ours))
    report = rewrite.apply(graph, rewrite.parse(text))
    torch.testing.assert_close((graph(*ours), ours), (call(*theirs), theirs))
    return bool(report.applied)


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_becomes_a_rule_that_verifies_and_fires_at_other_sizes(name, saved):
    before, after, inputs, shows = PAIRS[name]
    text = rewrite.draft(before, after, inputs(3, 4, 5))
    assert shows in text and format_source(Source("draft", text)) == text
    assert lint([saved(text)]) == []
    rewrite.verify(rewrite.parse(text), runner.EXAMPLES // 2, seed=1)
    wider = pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs(6, 7, 2)
    )
    assert fires(text, before, *wider)


def test_there_are_enough_pairs():
    assert len(PAIRS) >= 25


def test_sizes_that_are_one_or_equal_only_in_the_example_are_free():
    def before(a, b):
        return (a @ b).neg()

    text = rewrite.draft(before, lambda a, b: -a @ b, (randn(1, 4, 4), randn(4, 4)))
    assert fires(text, before, randn(2, 3, 5), randn(5, 6))
    assert fires(text, before, randn(3, 5), randn(5, 6))


def test_a_size_that_broadcasts_or_that_the_functions_need_stays():
    text = rewrite.draft(
        lambda x, b: (x + b).sum(-1) / 4, lambda x, b: (x + b).mean(-1), (X, X[:1])
    )
    assert "(x: T[*B, 4], b: T[1, 4])" in text


def test_a_product_and_a_transpose_match_in_other_spellings():
    text = rewrite.draft(lambda a, b: torch.mm(a.t(), b.T), lambda a, b: (b @ a).T, (X, X.T))
    assert fires(text, lambda a, b: a.permute(1, 0) @ b.mT, randn(2, 5), randn(6, 2))


def test_a_branch_on_a_size_or_a_number_is_a_condition():
    def before(x, s):
        return x.relu().relu() * s if x.shape[0] > 2 and s < 8 else x

    text = rewrite.draft(before, lambda x, s: x.relu() * s, (X, 2.0))
    assert "require M > 2\n    require s < 8\n" in text


def test_numbers_that_cannot_be_variables_are_named_and_unused_parameters_dropped():
    text = rewrite.draft(
        lambda x, y, p, s: x**p, lambda x, y, p, s: x * x, (X, X, 2, 0.5), name="sq"
    )
    assert text.startswith("# Drafted only for where `p` is 2.\nrule sq(x: Float[*B]):\n")


@pytest.mark.parametrize("whole", [round, int, lambda s: s // 1])
def test_a_number_that_is_rounded_stays(whole):
    text = rewrite.draft(lambda x, s: x * s * 3, lambda x, s: x * (whole(s) * 3), (X, 2.0))
    assert text.startswith("# Drafted only for where `s` is 2.0.\n") and "x * 6" in text


def test_a_copying_reshape_may_become_another_copy():
    def before(x, n):
        b, h, d = x.shape
        return x[:, :, None].expand(b, h, n, d).reshape(b, h * n, d)

    text = rewrite.draft(before, lambda x, n: x.repeat_interleave(n, 1), (randn(2, 3, 4), 5))
    assert "declined" not in text and "unsqueeze(x, 2)" in text
    assert fires(text, lambda x: before(x, 3), randn(4, 2, 6))
    graph = make_fx(lambda x: before(x, 3).sin(), tracing_mode="symbolic")(randn(4, 2, 6))
    assert rewrite.apply(graph, rewrite.parse(text)).applied


def test_a_rule_that_only_an_output_of_the_graph_declines_is_no_failure():
    def before(x):
        return x.t().t()

    text = rewrite.draft(before, lambda x: x * 1, X)
    assert text.startswith("# This rule is declined where its result is an output of the graph")
    assert fires(text, lambda x: before(x).sin(), randn(4, 6))
    assert not fires(text, before, randn(4, 6))


def by_root(x):
    return x / sqrt(x.shape[-1])


class Scaled(nn.Module):
    def forward(self, x):
        return x / math.sqrt(x.shape[-1])


class Inherited(Scaled):
    pass


@pytest.mark.parametrize("before", [by_root, Scaled(), Inherited(), nn.Sequential(Scaled())])
def test_sizes_are_followed_through_math_and_nothing_is_patched(before):
    seen = set()

    def after(x):
        seen.add(sys.modules["math"].sqrt)
        return x * x.shape[-1] ** -0.5

    text = rewrite.draft(before, after, X)
    assert seen == {sqrt}
    assert fires(text, before, randn(5, 9))


def test_a_write_to_a_cast_is_no_write_through_a_view():
    def before(x):
        y = x.sin()
        return y.double().add_(1) + y

    text = rewrite.draft(before, lambda x: x.sin().double() * 2 + 1, X)
    assert fires(text, before, randn(5))


def test_a_step_does_not_hide_a_constant_that_the_rule_needs():
    def before(x):
        channels_last = x.relu()
        return channels_last + channels_last

    def after(x):
        return (x.relu() * 2).clone(memory_format=torch.channels_last)

    assert fires(rewrite.draft(before, after, randn(2, 3, 4, 5)), before, randn(3, 2, 5, 4))


def test_a_function_that_does_nothing_is_pass():
    def before(x):
        x.add_(0)

    with pytest.warns(UserWarning):  # the caller can see that write
        text = rewrite.draft(before, lambda x: None, X)
    assert text.endswith("    match: add_(x, 0)\n    replace: pass\n")


def test_a_condition_on_a_computed_scalar_holds_for_the_example():
    def before(x, s):
        return (x * (s - 1)).relu()

    text = rewrite.draft(before, lambda x, s: x.relu() * (s - 1), (X, 1.0005))
    assert "require c > 0" in text and fires(text, before, X, 1.0005)


def test_a_dtype_that_the_functions_ask_about_stays():
    def before(x):
        return (-x).neg() + torch.finfo(x.dtype).eps

    assert "x: float32[*B]" in rewrite.draft(before, lambda x: x + torch.finfo(x.dtype).eps, X)


def test_keywords_and_inputs_that_are_only_passed_on():
    def before(x, other, *, scale):
        return {"y": x * scale * -1, "other": other}

    def after(x, other, scale):
        return x * -scale, other

    text = rewrite.draft(before, after, (X, X), {"scale": 1})
    assert text == rewrite.draft(before, after, {"x": X, "other": X, "scale": 1})
    assert "(x: Float[*B], scale: Scalar)" in text
    assert fires(text, functools.partial(before, scale=0.3), randn(7), randn(2))


def test_weights_and_captured_tensors_become_variables():
    layer, gain = nn.Linear(4, 5), randn(5)
    twin = copy.deepcopy(layer)
    text = rewrite.draft(lambda x: layer(x).neg() * gain, lambda x: twin(x) * -gain, (X,))
    assert "layer_weight: T[N, M], layer_bias: T[N], gain: T[N]" in text
    assert fires(text, lambda x, w, b: -F.linear(x, w, b) * b, randn(3), randn(2, 3), randn(2))


def test_the_examples_and_the_math_module_are_left_as_they_were():
    total, sqrt = X.clone(), math.sqrt
    rewrite.draft(lambda t, x: t.add_(x * 2), lambda t, x: t.add_(x, alpha=2), (total, X))
    assert torch.equal(total, X) and math.sqrt is sqrt


@pytest.mark.parametrize(
    "before, after, why",
    [
        (lambda x: x + x, lambda x: x * 3, "wrong: on the example inputs, the results differ by 3"),
        (lambda x: x.clamp(max=3) * 2, lambda x: x + x, "fails `verify` for x: float"),
        (lambda x: F.dropout(x) * 2, lambda x: F.dropout(x * 2), "`verify` cannot test this rule"),
    ],
)
def test_a_rule_that_does_not_pass_says_why(before, after, why):
    with pytest.warns(UserWarning, match=why):
        text = rewrite.draft(before, after, (X,))
    assert why in text and len(rewrite.parse(text)) == 1


def branching(x):
    if x.sum() > 0:
        return x.relu()
    return -x


def through_a_view(x):
    y = x * 2
    y[0] = 0
    return y


@pytest.mark.parametrize(
    "before, after, message",
    [
        (
            branching,
            torch.abs,
            r"control flow of `before` depends on the data.*`if x.sum\(\) > 0:`",
        ),
        (torch.abs, lambda x: x * x.max().item(), "`after` depends on the data"),
        (through_a_view, torch.abs, "writes through a view"),
        (torch.abs, lambda x: (x, x), "`before` returns 1 tensor, and `after` 2"),
        (torch.abs, lambda x: x.T, r"shape \[3, 4\] in `before`, and \[4, 3\] in `after`"),
        (torch.abs, lambda x: x.double(), "dtype torch.float32 in `before`"),
        (torch.abs, lambda x: x.shape[0], "`after` returns a value of type int"),
        (torch.abs, lambda x: x @ x, r"`after` cannot be traced \(test_draft.py"),
        (torch.abs, lambda x: x * X, "needs the tensor `X`"),
        (torch.abs, lambda x: x * torch.tensor([1.0, 2, 3, 4]), "pass that as an argument"),
        (lambda x: x, torch.abs, "there is no match"),
    ],
)
def test_functions_that_no_rule_can_express_are_an_error(before, after, message):
    with pytest.raises(ValueError, match=message):
        rewrite.draft(before, after, (randn(3, 4),))


def test_arguments_of_the_wrong_kind_are_an_error():
    with pytest.raises(TypeError, match="`after` cannot be called on the example inputs"):
        rewrite.draft(torch.abs, lambda x, y: x, (X,))
    with pytest.raises(TypeError, match="must be a function or a module, not a class"):
        rewrite.draft(nn.ReLU, torch.relu, (X,))
    with pytest.raises(ValueError, match="cannot be the name of a rule"):
        rewrite.draft(torch.abs, torch.abs, (X,), name="my rule")


def test_the_command_prints_only_the_rule_and_its_status_says_how_it_went(command, saved):
    saved(
        """
        import torch

        def slow(x, dim): print("tracing"); return -(-x).amax(dim)
        def fast(x, dim): return x.amin(dim)
        def wrong(x, dim): return x.amax(dim)
        def inputs(): return torch.randn(3, 4), -1
        """,
        "drafted_pair.py",
    )

    def draft(after, *inputs):
        return command("draft", "drafted_pair:slow", f"drafted_pair:{after}", *inputs)

    good = draft("fast", "float32[3, 4]", "dim=-1")
    assert good.exit_code == 0 and good.stdout.startswith("rule fast(x: Float[*B, N], dim: Int):")
    bad = draft("wrong", "drafted_pair:inputs")
    assert bad.exit_code == 1 and bad.stdout.startswith("# This rule is wrong")
    for arguments, message in [
        (("fast", "flaot32[3]", "0"), "did you mean `float32`?"),
        (("fast", "x"), "`x` is not an example"),
        (("fast", "{[1]}"), "`{[1]}` is not an example"),
        (("fast", "float32[3]"), "missing a required argument: 'dim'"),
        (("missing", "float32[3]", "0"), "drafted_pair has no `missing`"),
    ]:
        result = draft(*arguments)
        assert result.exit_code == 2 and message in result.stderr and not result.stdout
