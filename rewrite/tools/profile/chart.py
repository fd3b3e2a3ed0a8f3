"""A profile as SVG: for each row one bar for the time before, and one for the time after."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rewrite.diagnostics import printable
from rewrite.tools.explain.drawing import LETTER, MARGIN, document, text

_BARS, _LINE = 480, 18
_BEFORE, _FUSED, _OTHER = "#adb5bd", "#2b8a6e", "#e8893c"
_BOLD = 'font-weight="bold"'


def plain(name: str) -> str:
    """A module may have any name."""
    return printable(name).replace("\n", r"\n")


def svg(heading: str, tables: Mapping[str, Mapping[str, Any]], notes: Sequence[str]) -> str:
    rows = [(plain(name), row) for table in tables.values() for name, row in table.items()]
    left = 2 * MARGIN + LETTER * max(len(name) for name, _ in rows)
    scale = _BARS / max(max(row.before, row.after) for _, row in rows)
    width, y = left + _BARS + 100, MARGIN + 2 * _LINE
    parts = [text(MARGIN, MARGIN + 12, heading, _BOLD)]
    legend = {"before": _BEFORE, "after, fused": _FUSED, "after, not fused": _OTHER}
    for at, (name, colour) in enumerate(legend.items()):
        x = left + 140 * at
        parts += [_bar(x, y - 9, 10, colour), text(x + 16, y, name, "")]
    for title, table in tables.items():
        parts.append(text(MARGIN, y := y + _LINE, title, _BOLD))
        for name, row in table.items():
            parts.append(text(MARGIN + 12, y + 24, plain(name), ""))
            bars = (10, row.before, _BEFORE), (22, row.after, _OTHER)
            for down, seconds, colour in (bar for bar in bars if bar[1]):
                parts.append(_bar(left, y + down, scale * seconds, colour))
                time = f"{1e3 * seconds:,.2f} ms"
                parts.append(text(left + scale * seconds + 6, y + down + 9, time, 'font-size="10"'))
            parts.append(_bar(left, y + 22, scale * row.fused, _FUSED))
            y += 30
        y += _LINE // 2
    for note in notes:
        indent, style = (12, "") if note.startswith(" ") else (0, _BOLD)
        for line in textwrap.wrap(note.strip(), int((width - 3 * MARGIN) / LETTER)):
            parts.append(text(MARGIN + indent, y := y + _LINE, line, style))
    return document(parts, width, y + MARGIN)


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="10" fill="{colour}"/>'
