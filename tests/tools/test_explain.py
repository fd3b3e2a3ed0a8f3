import re
import textwrap
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import rewrite
from tests.acceptance.cases import CASES, Plain, cubes

NAMES = list(CASES)
NEAR_MISSES = NAMES[NAMES.index("softmax_over_queries") : NAMES.index("bn_is_training")]
CAUSES = {
    "softmax_over_queries": "wants softmax over the last axis; found softmax(dim=-2)",
    "mask_widens_the_batch": "a mask widens the batch",
    "weights_are_returned": "the result of `softmax` is also used outside the match",
    "dropout_is_live": "with dropout(p=0.5, train=True) after it",
    "query_written_mid_pattern": "`mul_` may write to what `matmul` reads",
}
ATTENTION = rewrite.builtin().only("attention")


class Head(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        scores = x @ x.mT / 2
        weights = scores.softmax(self.axis)
        return weights @ x


def heads():
    return nn.Sequential(Head(-1), Head(-2), Head(-1)).eval(), cubes(1)


def explained(text, function, *args):
    return str(rewrite.explain(function, args, rules=rewrite.parse(textwrap.dedent(text))))


@pytest.mark.parametrize("name", [*NEAR_MISSES, "query_written_mid_pattern"])
def test_attention_that_does_not_fuse_is_given_its_true_cause(name):
    explanation = rewrite.explain(*CASES[name].build(), rules=ATTENTION)
    reasons = [found.reason for found in (*explanation.near_misses, *explanation.report.declined)]
    if name in CAUSES:
        assert (explanation.counts["attention"], len(reasons)) == (0, 1)
        assert CAUSES[name] in reasons[0]
        assert CAUSES[name] in str(explanation)
    else:
        assert (explanation.counts["attention"], reasons) == (1, [])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("core", [False, True], ids=["export", "core"])
def test_a_near_miss_names_the_module_and_both_source_lines(core):
    program = torch.export.export(*heads())
    explanation = rewrite.explain(program.run_decompositions() if core else program)
    (miss,) = explanation.near_misses
    line = Head.forward.__code__.co_firstlineno + 2
    assert (miss.rule, str(miss.place)) == ("attention", f"1 (test_explain.py:{line})")
    number = int(re.match(r"attention\.rules:(\d+) wants softmax over the last", miss.reason)[1])
    assert "softmax" in next(iter(ATTENTION)).span.source.lines[number - 1]
    assert "attention: 2 rewrites, 1 near miss" in str(explanation)
    assert "3 of 4 steps matched" in str(explanation)


def test_the_report_is_that_of_optimize():
    assert rewrite.explain(*heads()).report == rewrite.optimize(*heads()).report


RULE = """
    pattern halved(x):
        given s: Scalar
        case x * s if s == 0.5

    rule mine(x: Float[M, N], y: Float[M, N]):
        match: return cumsum(tanh(halved(sin(x))), 1) * x + y
        require N > 2 else "rows must be long"
        replace: return x + y
"""


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, y, s: (x.sin() * 0.5).tanh().cumsum(0) * x + y, "dim=1; found cumsum(dim=0)"),
        (lambda x, y, s: (x.sin() * 0.25).tanh().cumsum(1) * x + y, "it is false with s = 0.25"),
        (lambda x, y, s: (x.sin() * s).tanh().cumsum(1) * x + y, "`s` to be a constant number"),
        (lambda x, y, s: (x.sin() * 0.5).tanh().cumsum(1) * y + y, "wants `x` to be `"),
        (lambda x, y, s: (x.sin() * 0.5).tanh().cumsum(1) * x + y[:1], "`M` to be"),
        (lambda x, y, s: (x.sin() * 0.5).tanh().abs().cumsum(1) * x + y, "with abs after it"),
        (lambda x, y, s: (x.sin() * 0.5).relu().cumsum(1) * x + y, "(x)))`; found relu"),
    ],
    ids=["argument", "condition", "tensor", "other tensor", "size", "extra call", "other call"],
)
def test_each_kind_of_mismatch_is_put_in_words(function, words):
    text = explained(RULE, function, torch.randn(3, 3), torch.randn(3, 3), torch.randn(()))
    assert "mine: 1 near miss" in text
    assert words in text


def test_a_condition_that_declines_is_quoted_with_its_line():
    def model(x, y):
        return (x.sin() * 0.5).tanh().cumsum(1) * x + y

    text = explained(RULE, model, torch.randn(3, 2), torch.randn(3, 2))
    assert "<string>:8 requires `N > 2`: rows must be long" in text


def test_two_faults_or_a_faint_likeness_are_no_near_miss():
    def model(x, y):
        return (x.sin() * 0.25).tanh().cumsum(0) * x + y

    assert explained(RULE, model, *torch.randn(2, 3, 3)) == "nothing resembles: mine"
    mlp = rewrite.explain(lambda x, a, b: (x @ a).relu() @ b, cubes(), rules=ATTENTION)
    assert mlp.near_misses == ()


def test_names_and_docstrings_stay_text_in_svg_and_on_a_terminal():
    name = '<script>&"[bold]\x1b[2J'
    rules = rewrite.parse('''
rule twice(x: T[*B]):
    """</text><script>alert(1)</script>\x00"""
    match: return abs(abs(x))
    replace: return abs(x)
''')

    class Twice(nn.Module):
        def forward(self, x):
            return x.abs().abs()

    program = torch.export.export(Twice(), cubes(1))
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default):
        node.meta["nn_module_stack"] = {"key": (name, "Twice")}
    explanation = rewrite.explain(program, rules=rules)
    drawing = ElementTree.fromstring(explanation.svg())
    assert {part.tag.partition("}")[2] for part in drawing} == {"rect", "text", "path"}
    texts = "\n".join(drawing.itertext())
    assert "</text><script>alert(1)</script>" in texts
    assert '<script>&"[bold]\\x1b[2J' in texts
    assert '<script>&"[bold]\\x1b[2J' in str(explanation)


def test_the_command_draws_and_holds_counts(command, saved):
    model = f"{__name__}:heads"
    result = command("explain", model, "--svg", "out.svg", "--expect", "attention=2")
    assert (result.exit_code, "1 near miss" in result.output) == (0, True)
    labels = list(ElementTree.parse("out.svg").getroot().itertext())
    assert (
        labels.index("softmax(dim=-1)")
        < labels.index("after")
        < labels.index("attention(scale=0.5)")
    )
    result = command("explain", model, "--expect", "attention=3")
    assert (result.exit_code, "expected attention=3, found 2" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.pt2"], "missing.pt2"),
        ([f"{__name__}:heads", "--rules", "missing.rules"], "missing.rules: No such file"),
        ([f"{__name__}:heads", "--expect", "atention=1"], "did you mean `attention`?"),
        ([f"{__name__}:heads", "--expect", "attention"], "a rule and a count"),
        ([f"{__name__}:heads", "--svg", "missing/out.svg"], "out.svg cannot be written: No such"),
    ],
)
def test_wrong_usage_is_status_2(args, message, command, saved):
    result = command("explain", *args)
    assert (result.exit_code, message in result.output) == (2, True)


@pytest.mark.parametrize(
    ("function", "rule", "reason"),
    [
        (lambda x: (x @ x.mT).sin().cos().softmax(-1) @ x, "attention", "; found cos"),
        (lambda x: x.softmax(-1).log(), "attention", "after the softmax; found log"),
        (lambda x: x.cos() * (x.abs().pow(3).mean(-1, True) + 1).rsqrt(), "_norm", "exponent=3"),
        (
            lambda x: torch.batch_norm(x.sin(), *[x[0, 0]] * 4, False, 0, 1, False),
            "_bn",
            "found sin",
        ),
        (lambda x: torch.group_norm(x, 1).cos(), "group_norm", "found cos"),
    ],
    ids=["scores", "weights", "norm", "batch norm", "group norm"],
)
def test_a_softmax_or_a_norm_that_is_left_gets_its_nearest_rule(function, rule, reason):
    misses = rewrite.explain(function, (torch.rand(2, 4, 4),)).near_misses
    assert any(miss.rule.endswith(rule) and reason in miss.reason for miss in misses), misses


def test_a_near_miss_is_seen_through_another_order_of_axes():
    def channels_first(x):
        return x * (x.pow(3).mean(1, keepdim=True) + 1e-6).rsqrt()

    rules = rewrite.builtin().only("rms_norm")
    (miss,) = rewrite.explain(channels_first, (torch.rand(2, 4, 3, 5),), rules=rules).near_misses
    assert "exponent" in miss.reason and "3" in miss.reason


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_near_miss_is_seen_through_a_decomposition():
    rules = rewrite.parse(
        "rule mine(x, y):\n    match: return softplus(x, 2) * sin(y)\n    replace: return x"
    )
    model = Plain(lambda x, y: nn.functional.softplus(x, 2) * y.cos())
    program = torch.export.export(model, tuple(torch.randn(2, 3))).run_decompositions()
    assert "softplus" not in str(program.graph)
    (miss,) = rewrite.explain(program, rules=rules).near_misses
    assert "sin" in miss.reason and "cos" in miss.reason
