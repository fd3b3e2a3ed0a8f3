"""Where each rule, pattern, import and `param` starts, in text that need not parse."""

from __future__ import annotations

import re

from rewrite.diagnostics import Source

# No valid expression has a name after `rule`, so such a line starts an item even inside brackets.
_MARKS = re.compile(
    r"""
    \#[^\n]* | \"\"\"[\s\S]*?\"\"\" | "[^"\n]*" | '[^'\n]*'
    | (?P<open>[(\[]) | (?P<close>[)\]]) | (?P<decorator>^@)
    | (?P<item>^(?:rule|pattern|from|param)
        [ \t]+(?!(?:if|else|for|and|or|not|in|is|with)\b)[A-Za-z_])
    | (?P<unnamed>^(?:rule|pattern|from|param)[ \t]*$)
    """,
    re.MULTILINE | re.VERBOSE,
)


def sections(source: Source) -> list[range]:
    """The lines of each item, counted from 0. Together they are the whole text."""
    starts, line, read, depth, is_decorated = [0], 0, 0, 0, False
    for mark in _MARKS.finditer(source.text):
        kind = mark.lastgroup
        if kind in ("open", "close"):
            depth = depth + 1 if kind == "open" else max(0, depth - 1)
        elif kind == "item" or (kind and not depth):
            line += source.text.count("\n", read, mark.start())
            read, first = mark.start(), line
            # A bracket that was left open above has hidden this rule's decorators.
            while depth and first > starts[-1] and source.lines[first - 1].startswith("@"):
                first -= 1
            if not is_decorated and first > starts[-1]:
                starts.append(first)
            depth, is_decorated = 0, kind == "decorator"
    return list(map(range, starts, [*starts[1:], len(source.lines)]))
