"""Lay out the parts of a rule as lines of text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from rewrite.diagnostics import printable

INDENT = " " * 4
_WIDTH = 100


def comment(text: str) -> list[str]:
    lines = textwrap.wrap(text, _WIDTH - len("# "), break_long_words=False, break_on_hyphens=False)
    return [f"# {printable(line)}" for line in lines]


def head(name: str, params: Sequence[str]) -> list[str]:
    line = f"rule {name}({', '.join(params)}):"
    if len(line) <= _WIDTH:
        return [line]
    return [f"rule {name}(", *(f"{INDENT}{param}," for param in params), "):"]


def block(keyword: str, lines: Sequence[str]) -> list[str]:
    """A lone result or statement goes beside the keyword, unlike a step."""
    short = f"{INDENT}{keyword}: {lines[0]}"
    if len(lines) == 1 and " = " not in short and len(short) <= _WIDTH:
        return [short]
    return [f"{INDENT}{keyword}:", *(INDENT * 2 + line for line in lines)]
