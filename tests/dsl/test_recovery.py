"""Parsing item by item gives what parsing the whole file gives."""

from dataclasses import fields

import pytest

from rewrite.diagnostics import Source
from rewrite.dsl import parser, recovery, syntax

TRICKY = '''\
# A heading.
from a import b
@stage(1)
# Between.
@variant(v, (a
@ b))
rule first(x):
    """Like
rule no(x):
@this (
    """
    match: return (x  # (
@ x + [
rule if x else (
pattern in x)])
    replace: return f("(")

param n: Int
pattern last(x):
    case (x)
'''
RULE = "@stage(1)\nrule whole(x):\n    match: return -x\n    replace: return x\n"


def spans(node):
    """Those of expressions. In a whole file, that of a block runs on into the next item."""
    if isinstance(node, tuple):
        return [span for part in node for span in spans(part)]
    if not isinstance(node, syntax.Syntax):
        return []
    own = [node.span] * isinstance(node, syntax.Expression)
    return own + spans(tuple(getattr(node, part.name) for part in fields(node)))


def test_kept_trees_serve_at_other_lines_and_only_changed_items_are_parsed(monkeypatch):
    parsed, trees = [], {}
    monkeypatch.setattr(
        recovery, "parse_lines", lambda *args: parsed.append(args) or parser.parse_lines(*args)
    )
    for text, count in ((TRICKY, 5), (TRICKY.replace("import b", "import b,\n  c\n\n"), 1)):
        parsed.clear()
        source = Source("mine", text)
        file, faults, _ = recovery.parse_leniently(source, trees=trees)
        whole = parser.parse_source(source)
        assert faults == [] and file == whole and spans(file.items) == spans(whole.items)
        assert len(parsed) == count and len(trees) == 5


@pytest.mark.parametrize(
    "half", ["rule a(x):", "rule a(x", "pattern p(x):\n    given b,", "from a import", "rule"]
)
def test_a_half_written_item_is_one_fault_at_its_own_line(half):
    file, (fault,), _ = recovery.parse_leniently(Source("mine", f"{RULE}{half}\n{RULE}{RULE}"))
    assert fault.span.line == 5 + half.count("\n")
    assert [len(rule.decorators) for rule in file.items] == [1, 1, 1]
