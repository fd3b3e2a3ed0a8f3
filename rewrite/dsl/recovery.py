"""Parse each item of a file alone, so that a syntax error in one hides no other."""

from __future__ import annotations

import re
from typing import Any

from rewrite.diagnostics import Diagnostic, RuleError, Source
from rewrite.dsl import syntax
from rewrite.dsl.parser import Parsed, parse_lines
from rewrite.dsl.sections import sections
from rewrite.dsl.source import MAX_CHARACTERS, too_large

MAX_ERRORS = 20

Trees = dict[str, Parsed]
"""The items of one file, by their text. An editor keeps them, and parses only what has changed."""


def parse_leniently(
    source: Source, most: int = MAX_ERRORS, trees: Trees | None = None
) -> tuple[syntax.File, list[Diagnostic], set[str]]:
    """The items that parse, the faults of the others, and the names that those would define."""
    if len(source.text) > MAX_CHARACTERS:  # an editor's text is not read from a file
        return syntax.File(()), list(too_large(source.name).diagnostics), set()
    items: list[Any] = []
    faults: list[Diagnostic] = []
    lost: set[str] = set()
    trees = {} if trees is None else trees
    earlier = dict(trees)
    trees.clear()
    for section in sections(source):
        lines = source.lines[section.start : section.stop]
        text = "\n".join(lines)
        try:
            trees[text] = earlier.get(text) or parse_lines(source, section)
            items += trees[text].items(source, section.start)
        except RuleError as error:
            faults += error.diagnostics
            if len(faults) >= most:
                return syntax.File(()), faults, lost
            for line in lines:
                if line.startswith(("pattern", "from")):
                    lost.update(re.findall(r"\w+", line.partition("(")[0]))
    return syntax.File(tuple(items)), faults, lost
