"""Comments such as `# lint: ignore[shadowed]`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rewrite.compiler.analysis import Analysis
from rewrite.diagnostics import Diagnostic, Source, Span, did_you_mean
from rewrite.dsl import parser
from rewrite.tools.lint.codes import CHECKS, FAULTS, check

_IGNORE = re.compile(r"#\s*lint:\s*ignore\[([^\]]*)\]")


def silenced_places(text: Source) -> Iterator[tuple[int, str, Span]]:
    """Each code that a comment names, with the line that it speaks for and the comment's place.

    A comment speaks for its own line. Alone or after a decorator, also for the next line of code.
    """
    if not _IGNORE.search(text.text):
        return
    for number, comment in parser.comments(text).items():
        if found := _IGNORE.search(comment):
            line = number
            while line < len(text.lines) and text.lines[line - 1].lstrip()[:1] in ("", "#", "@"):
                line += 1
            span = Span(text, number, comment.column or 1, number, comment.end_column or 1)
            yield from ((n, c.strip(), span) for c in found[1].split(",") for n in {number, line})


@check(Analysis, "unknown-code")
def unknown_codes(analysis: Analysis) -> Iterator[Diagnostic]:
    for _, code, span in silenced_places(analysis.source):
        if code in FAULTS:
            message, hint = f"`{code}` cannot be silenced", "with it the file does not load"
            yield Diagnostic("unknown-code", message, span, hint, "warning")
        elif code not in CHECKS:
            hint = did_you_mean(code, CHECKS, "a finding shows its code in brackets")
            yield Diagnostic("unknown-code", f"no lint code `{code}`", span, hint, "warning")
