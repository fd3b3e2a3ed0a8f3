"""What `analyse` keeps of a file: every fault, and the place of every use."""

from pathlib import Path

import pytest

from rewrite.dsl import source
from rewrite.patterns.loader import Loader


def analysed(text):
    return Loader().analyse(source.from_text(text, "mine.rules"), Path())


def softmax_rule(params, axis):
    return (
        f"rule mine({params}):\n"
        "    match:\n"
        "        y = x * 1.5\n"
        f"        return softmax(y, {axis})\n"
        "    replace: return x\n"
    )


@pytest.mark.parametrize(("params", "axis"), [("x", "1.5"), ("x, s: Str", "s")])
def test_the_caret_is_under_the_use_that_is_wrong(params, axis):
    text = softmax_rule(params, axis)
    (found,) = analysed(text).faults
    assert (found.code, found.span.line) == ("wrong-type", 4)
    assert text.splitlines()[3][found.span.column - 1 :] == f"{axis})"


def test_each_use_of_a_name_leads_to_its_definition():
    analysis = analysed(softmax_rule("x", "-1"))
    (x,) = analysis.rules[0].variables
    assert {link.span.line for link in analysis.links if link.target == x.span} >= {3, 5}
    (y,) = (link.target for link in analysis.links if link.span.text == "y" and link.span.line == 4)
    assert (y.text, y.line) == ("y", 3)


def test_a_fault_leaves_the_other_rules_whole():
    analysis = analysed(softmax_rule("x", "-1").replace("mine", "good") + softmax_rule("x", "1.5"))
    assert [rule.name for rule in analysis.rules] == ["good"] and len(analysis.faults) == 1
