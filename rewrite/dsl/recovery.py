"""Read past syntax errors, so that one run can report those of every rule in a file."""

from __future__ import annotations

import re

from rewrite.diagnostics import Diagnostic, RuleError, Source
from rewrite.dsl import syntax
from rewrite.dsl.parser import parse_source

MAX_ERRORS = 20

_START = re.compile(r"@|(?:rule|pattern|from|param)[ \t]+(\w+)")


def parse_leniently(
    source: Source, most: int = MAX_ERRORS
) -> tuple[syntax.File, list[Diagnostic], set[str]]:
    """The items that parse, the faults of the others, and the names that those would define."""
    faults: list[Diagnostic] = []
    lost: set[str] = set()
    lines = list(source.lines)
    starts = [
        at
        for at, line in enumerate(lines)
        if _START.match(line) and not (at and lines[at - 1].startswith("@"))
    ]
    remaining = source
    while len(faults) < most:
        try:
            return parse_source(remaining), faults, lost
        except RuleError as error:
            if faults and str(faults[-1].span) == str(error.diagnostics[0].span):
                break
            faults += error.diagnostics
            first = max((at for at in starts if at < error.line), default=0)
            end = min((at for at in starts if at >= error.line), default=len(lines))
        for line in lines[first:end]:
            if line.startswith(("pattern", "from")):
                lost.update(re.findall(r"\w+", line.partition("(")[0]))
        lines[first:end] = [""] * (end - first)
        remaining = Source(source.name, "\n".join(lines))
    return syntax.File(source, ()), faults, lost
