"""Fragments before and after their rewrite, as SVG."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.sax.saxutils import escape

from rewrite.diagnostics import printable
from rewrite.engine.apply.legality import Plan
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.report import Place
from rewrite.tools.explain.wording import call_text, type_text
from rewrite.values import Built, Value, title

LETTER, _HEIGHT, _GAP, _ROW, MARGIN = 7.3, 38, 18, 64, 24
_MAX_LABEL = 44
_INPUT, _BEFORE, _AFTER = "#f1f3f5", "#fde8d7", "#d8f0df"


@dataclass(frozen=True)
class Box:
    label: str
    type: str
    sources: tuple[int, ...]  # earlier boxes
    is_input: bool

    @property
    def width(self) -> float:
        return LETTER * max(len(self.label), len(self.type)) + 20


@dataclass(frozen=True)
class Fragment:
    heading: str
    doc: str
    before: tuple[Box, ...]
    after: tuple[Box, ...]

    @staticmethod
    def of(plan: Plan, facts: GraphFacts) -> Fragment:
        rule, replacement = plan.match.rule, plan.replacement
        return Fragment(
            f"{rule.name} at {Place.of(plan.match.anchor)}",
            (rule.doc or "").partition("\n")[0],
            _boxes(sorted(plan.match.covered), facts),
            _boxes([*replacement.calls], facts, replacement.results),
        )


def _boxes(
    calls: Sequence[Value], facts: GraphFacts, results: Sequence[Value] = ()
) -> tuple[Box, ...]:
    def arguments(call: Value) -> list[Value]:
        return [] if call.op == "fold" else list(call.all_input_nodes)

    used = [*(arg for call in calls for arg in arguments(call)), *results]
    values = [*dict.fromkeys(value for value in used if value not in calls), *calls]
    boxes = []
    for value in values:
        is_input = value not in calls
        name = title(value) if isinstance(value, Built) else value.name
        label = name if is_input else call_text(value, facts)
        label = label if len(label) <= _MAX_LABEL else label[: _MAX_LABEL - 3] + "..."
        sources = () if is_input else tuple(map(values.index, arguments(value)))
        boxes.append(Box(label, type_text(value, facts), sources, is_input))
    return tuple(boxes)


def svg(fragments: Sequence[Fragment]) -> str:
    parts, top, width = [], float(MARGIN), 320.0
    for fragment in fragments:
        parts.append(text(MARGIN, top + 14, fragment.heading, 'font-weight="bold"'))
        parts.append(text(MARGIN, top + 32, fragment.doc, 'fill="#555"'))
        left, bottom = float(MARGIN), top
        sides = (("before", fragment.before, _BEFORE), ("after", fragment.after, _AFTER))
        for caption, boxes, colour in sides:
            places, panel = _laid_out(boxes)
            places = [(left + x, top + 72 + y) for x, y in places]
            parts.append(text(left, top + 58, caption, 'font-style="italic"'))
            parts += _drawn(boxes, places, colour)
            left += panel + 3 * MARGIN
            bottom = max(bottom, *(y for _, y in places))
        longest = max(len(fragment.heading), len(fragment.doc))
        width = max(width, left - 2 * MARGIN, LETTER * longest + 2 * MARGIN)
        top = bottom + _ROW + MARGIN
    if not fragments:
        parts.append(text(MARGIN, top + 14, "no rule fired", ""))
        top += _ROW
    return document(parts, width, top)


def document(parts: Sequence[str], width: float, height: float) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _laid_out(boxes: Sequence[Box]) -> tuple[list[tuple[float, float]], float]:
    """The middle of the top of each box, and the width. A box sits just above its first user."""
    heights = [0] * len(boxes)
    for at in reversed(range(len(boxes))):
        for source in boxes[at].sources:
            heights[source] = max(heights[source], heights[at] + 1)
    rows: dict[int, list[int]] = defaultdict(list)
    for at in sorted(range(len(boxes)), key=lambda at: boxes[at].is_input):
        rows[heights[at]].append(at)
    columns = [
        max(boxes[row[column]].width for row in rows.values() if column < len(row)) + _GAP
        for column in range(max(map(len, rows.values())))
    ]
    places = [(0.0, 0.0)] * len(boxes)
    for height, row in rows.items():
        for column, at in enumerate(row):
            middle = sum(columns[:column]) + (columns[column] - _GAP) / 2
            places[at] = middle, _ROW * (max(rows) - height)
    return places, sum(columns) - _GAP


def _drawn(
    boxes: Sequence[Box], places: Sequence[tuple[float, float]], colour: str
) -> Iterator[str]:
    for box, (x, y) in zip(boxes, places, strict=True):
        for start_x, start_y in (places[source] for source in box.sources):
            # An edge that passes other rows bows out, so that they do not hide it.
            bow = box.width * 0.9 if y - start_y > _ROW and start_x == x else 0
            start, end = start_y + _HEIGHT, y
            bends = f"{start_x + bow:.0f} {start + 16:.0f} {x + bow:.0f} {end - 16:.0f}"
            path = f"M{start_x:.0f} {start:.0f}C{bends} {x:.0f} {end:.0f}"
            yield f'<path d="{path}" fill="none" stroke="#666"/>'
    for box, (x, y) in zip(boxes, places, strict=True):
        size = f'width="{box.width:.0f}" height="{_HEIGHT}" rx="6"'
        paint = f'fill="{_INPUT if box.is_input else colour}" stroke="#666"'
        yield f'<rect x="{x - box.width / 2:.0f}" y="{y:.0f}" {size} {paint}/>'
        yield text(x, y + 16, box.label, 'text-anchor="middle"')
        yield text(x, y + 31, box.type, 'text-anchor="middle" fill="#555"')


def text(x: float, y: float, words: str, style: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(printable(words))}</text>'
