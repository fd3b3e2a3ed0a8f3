"""Lay out the parts of a rule as lines of text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Sequence

from rewrite.diagnostics import printable
from rewrite.dsl.printer import print_expression
from rewrite.tools.printer.blocks import Block, Line

INDENT = " " * 4
_WIDTH = 100


def comment(text: str, depth: int = 0) -> list[str]:
    start = f"{INDENT * depth}# "
    lines = textwrap.wrap(text, _WIDTH - len(start), break_long_words=False, break_on_hyphens=False)
    return [start + printable(line) for line in lines]


def head(name: str, params: Sequence[str]) -> list[str]:
    line = f"rule {name}({', '.join(params)}):"
    if len(line) <= _WIDTH:
        return [line]
    return [f"rule {name}(", *(f"{INDENT}{param}," for param in params), "):"]


def block(
    keyword: str,
    body: Block,
    type_of: Callable[[Line], str] = lambda line: "",
    notes: Callable[[Line], Iterable[str]] = lambda line: (),
) -> list[str]:
    """`notes` gives the comments that go above a line."""
    found = []
    for line in body.lines:
        found += [f"{INDENT * 2}# {printable(note)}".rstrip() for note in notes(line)]
        names = ": ".join(filter(None, [", ".join(line.names), type_of(line)]))
        found.append(INDENT * 2 + " = ".join(filter(None, [names, print_expression(line.value)])))
    if body.results:
        found.append(f"{INDENT * 2}return {', '.join(map(print_expression, body.results))}")
    short = f"{INDENT}{keyword}: {found[0].strip()}"
    is_short = len(found) == 1 and not any(line.names for line in body.lines)
    return [short] if is_short and len(short) <= _WIDTH else [f"{INDENT}{keyword}:", *found]
