"""An editor's text and positions, and the compiler's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from lsprotocol import types
from pygls.workspace import PositionCodec

from rewrite.diagnostics import Source, Span

_LINE_END = re.compile(r"\r\n?|\n")


class Edit(NamedTuple):
    span: Span
    text: str


def point(source: Source, line: int, column: int) -> Span:
    return Span(source, line, column, line, column)


def edited(source: Source, edits: Iterable[Edit]) -> Source:
    """The edits are each within one line, and do not overlap."""
    lines = list(source.lines)
    for span, text in sorted(edits, key=lambda edit: -edit.span.column):
        old = lines[span.line - 1]
        lines[span.line - 1] = old[: span.column - 1] + text + old[span.end_column - 1 :]
    return Source(source.name, "\n".join(lines))


class Text:
    """An editor counts from 0, in UTF-16 or other units, and may count a byte-order mark."""

    def __init__(self, name: str, raw: str, codec: PositionCodec) -> None:
        self._codec = codec
        self._mark = int(raw.startswith("\ufeff"))
        lines = _LINE_END.split(raw)
        self._lines = [f"{line}\n" for line in lines]
        end = _LINE_END.search(raw)
        self._line_end = end[0] if end else "\n"
        self.source = Source(name, "\n".join(lines)[self._mark :])

    def point(self, position: types.Position) -> Span:
        found = self._codec.position_from_client_units(self._lines, position)
        column = found.character - self._mark * (found.line == 0)
        column = max(0, min(column, len(self.source.lines[found.line])))
        return point(self.source, found.line + 1, column + 1)

    def range(self, span: Span) -> types.Range:
        start, end = (span.line, span.column), (span.end_line, span.end_column)
        return types.Range(self._position(*start), self._position(*end))

    def edit(self, edit: Edit) -> types.TextEdit:
        return types.TextEdit(self.range(edit.span), edit.text.replace("\n", self._line_end))

    def _position(self, line: int, column: int) -> types.Position:
        if line > len(self._lines):
            line, column = len(self._lines), len(self._lines[-1])
        before = self._lines[line - 1][:-1][: column - 1 + self._mark * (line == 1)]
        return types.Position(line - 1, self._codec.client_num_units(before))
