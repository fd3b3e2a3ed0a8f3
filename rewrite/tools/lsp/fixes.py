"""Edits that do what the hint of a finding says."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from rewrite.compiler.analysis import Analysis
from rewrite.diagnostics import Diagnostic, Source, Span
from rewrite.dsl import syntax
from rewrite.dsl.outline import item_at, outline
from rewrite.dsl.recovery import parse_leniently
from rewrite.patterns.loader import library
from rewrite.tools.lint.codes import CHECKS
from rewrite.tools.lsp.text import Edit, point

_QUOTED = re.compile(r"`([^`]+)`")
# A comment, a plain string, or a string in smart quotes, which may hold an apostrophe.
_PROSE = re.compile(
    r"""#.*|"[^"]*"|'[^']*'|[\u201c\u201d\u201e"]([^\u201c\u201d"]*)[\u201c\u201d"]"""
    r"""|[\u2018\u2019']((?:[^\u2018\u2019'"]|(?<=\w)['\u2019](?=\w))*)[\u2018\u2019']"""
)
_TAB_WIDTHS = (4, 8, 2)


class Fix(NamedTuple):
    title: str
    edit: Edit


def fixes(finding: Diagnostic, analysis: Analysis) -> Iterator[Fix]:
    """The likeliest first."""
    span, code, hint = finding.span, finding.code, finding.hint
    source, line = span.source, span.source.lines[span.line - 1]
    name = next(iter(_QUOTED.findall(finding.message)), "")
    lines = item_at(source, span.line).lines
    owner = next((item for item in analysis.tree.items if item.span.line - 1 in lines), None)
    if code == "unknown-operator" and any(name in module.patterns for module in library()):
        yield Fix(f"Import `{name}` from `builtin`", importing(source, name))
    if meant := re.match(r"did you mean `([\w-]+)`\?", hint):
        yield from _respelt(finding, meant[1])
    if given := re.search(r"write `given (.+)`", hint):
        yield from _declared(owner, span, given[1])
    elif code == "undeclared-variable" and finding.message.endswith("is not declared"):
        yield from _declared(owner, span, name)
    if code in ("unused-import", "unused-variable", "unused-step", "duplicate-rule"):
        yield from (Fix(f"Remove `{name}`", Edit(part, "")) for part in _removable(owner, span))
    if code == "fold-not-frozen":
        yield from _frozen(owner, span, _QUOTED.findall(finding.message)[-1])
    if "plain quote" in hint and (plain := _PROSE.sub(_in_plain_quotes, line)) != line:
        whole = Span(source, span.line, 1, span.line, len(line) + 1)
        yield Fix("Use plain quotes", Edit(whole, plain))
    if hint == "indent with spaces throughout":
        options = (_with_spaces(source, width) for width in _TAB_WIDTHS)
        spaced = min(options, key=lambda text: len(parse_leniently(text)[1])).text
        yield Fix("Indent with spaces", Edit(_lines(source, 1, len(source.lines)), spaced))
    if code in CHECKS:
        yield Fix(f"Silence `{code}` on this line", _silencing(span, code))


def importing(source: Source, name: str) -> Edit:
    """Add a built-in pattern to the file's imports."""
    for item in outline(source):
        module, names = item.imports
        if module == ["builtin"] and names:
            last = names[-1].span
            return Edit(point(source, last.line, last.end_column), f", {name}")
    # Below the comments that head the file, but above one that belongs to the first item.
    first = next((item for item in outline(source) if item.keyword), None)
    line = first.lines.start + 1 if first else 1
    while line > 1 and source.lines[line - 2].startswith("#"):
        line -= 1
    gap = "" if first and first.keyword == "from" else "\n"
    return Edit(point(source, line, 1), f"from builtin import {name}\n{gap}")


def _in_plain_quotes(prose: re.Match[str]) -> str:
    return f'"{prose[prose.lastindex]}"' if prose.lastindex else prose[0]


def _with_spaces(source: Source, width: int) -> Source:
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(width), source.text)
    return Source(source.name, text)


def _respelt(finding: Diagnostic, meant: str) -> Iterator[Fix]:
    """The wrong word is the last one that the message quotes."""
    span = finding.span
    wrong = re.escape(_QUOTED.findall(f"`?` {finding.message}")[-1].rpartition(".")[2])
    text = span.source.lines[span.end_line - 1]
    start = span.column - 1 if span.line == span.end_line else 0
    found = re.compile(rf"(?<![\w-]){wrong}(?![\w-])").finditer(text, 0, span.end_column - 1)
    for word in [word for word in found if word.start() >= start][-1:]:
        place = Span(span.source, span.end_line, word.start() + 1, span.end_line, word.end() + 1)
        yield Fix(f"Change to `{meant}`", Edit(place, meant))


def _declared(owner: syntax.Syntax | None, span: Span, declaration: str) -> Iterator[Fix]:
    if isinstance(owner, syntax.Rule | syntax.Pattern):
        body = (owner.match if isinstance(owner, syntax.Rule) else owner.cases[0]).span
        indent = span.source.lines[body.line - 1][: body.column - 1]
        edit = Edit(point(span.source, body.line, 1), f"{indent}given {declaration}\n")
        yield Fix(f"Add `given {declaration}`", edit)


def _frozen(owner: syntax.Syntax | None, span: Span, name: str) -> Iterator[Fix]:
    for param in syntax.declared(owner) if isinstance(owner, syntax.Rule) else ():
        if param.name.text == name:
            at = (param.type.name if param.type else param.name).span
            column = at.column if param.type else at.end_column
            text = "frozen " if param.type else ": frozen Tensor"
            yield Fix(f"Declare `{name}` frozen", Edit(point(at.source, at.line, column), text))


def _removable(owner: syntax.Syntax | None, name: Span) -> Iterator[Span]:
    """What to delete, so that the name at this place is no longer declared."""
    if isinstance(owner, syntax.Import):
        yield from _one_of(owner.names, name, owner)
    elif isinstance(owner, syntax.Setting | syntax.Rule) and owner.name.span == name:
        yield _whole_lines(owner)
    elif isinstance(owner, syntax.Rule | syntax.Pattern):
        for given in owner.givens:
            yield from _one_of(given.params, name, given)
        # A pattern's parameters stay: its callers pass them by position.
        if isinstance(owner, syntax.Rule):
            yield from _one_of(owner.params, name, None)
        blocks = (owner.match, owner.replace) if isinstance(owner, syntax.Rule) else owner.cases
        steps = (step for block in blocks for step in block.steps)
        yield from (_whole_lines(s) for s in steps if s.names and s.names[0].span == name)


def _one_of(
    parts: tuple[syntax.Name, ...] | tuple[syntax.Param, ...],
    name: Span,
    line: syntax.Syntax | None,
) -> Iterator[Span]:
    """An item of a list with its comma, or the whole `line` if it has no other item."""
    spans = [part.span for part in parts]
    for at, (part, span) in enumerate(zip(parts, spans, strict=True)):
        if (part.name if isinstance(part, syntax.Param) else part).span != name:
            continue
        lines = span.source.lines
        comma = re.match(r"\s*,", lines[span.end_line - 1][span.end_column - 1 :])
        end = span.end_column + (comma.end() if comma else 0)
        around = lines[span.line - 1][: span.column - 1] + lines[span.end_line - 1][end - 1 :]
        if not around.partition("#")[0].strip():  # so that the comments of the others stay
            yield _lines(span.source, span.line, span.end_line)
        elif at and spans[at - 1].end_line == span.line:
            last = spans[at - 1]
            yield Span(span.source, last.end_line, last.end_column, span.end_line, span.end_column)
        elif at + 1 < len(spans) and spans[at + 1].line == span.end_line:
            yield Span(span.source, span.line, span.column, span.end_line, spans[at + 1].column)
        elif line and len(spans) == 1:
            yield _whole_lines(line)
        else:
            yield Span(span.source, span.line, span.column, span.end_line, end)


def _whole_lines(node: syntax.Syntax) -> Span:
    return _lines(node.span.source, node.span.line, node.span.end_line)


def _lines(source: Source, first: int, last: int) -> Span:
    return Span(source, first, 1, last + 1, 1)


def _silencing(span: Span, code: str) -> Edit:
    text = span.source.lines[span.line - 1]
    if text.startswith("@"):  # a comment above a decorator speaks for the rule's heading
        return Edit(point(span.source, span.line, len(text) + 1), f"  # lint: ignore[{code}]")
    indent = text[: len(text) - len(text.lstrip())]
    return Edit(point(span.source, span.line, 1), f"{indent}# lint: ignore[{code}]\n")
