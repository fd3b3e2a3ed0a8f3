"""The results of `models.py` as an SVG bar chart."""

from __future__ import annotations

import math
from collections.abc import Iterator
from html import escape
from typing import Any

import timing

from model_parts.model_report import CONTENDERS, Results, having, speedup

COLOURS = {
    "inductor": "#e8a33d",
    "onnxruntime": "#c3c9d1",
    "openvino": "#8b95a1",
    "rewrite": "#1f6feb",
}
WIDTH, HEIGHT = 1240, 380
LEFT, RIGHT, TOP, BOTTOM = 48, 16, 92, 52
BAR = 28
INK, FAINT = "#1f2328", "#59636e"


def _text(x: float, y: float, text: str, style: str = "", anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


def _rule(start: float, stop: float, y: float, style: str) -> str:
    return f'<path d="M{start:.1f} {y:.1f}H{stop:.1f}" {style}/>'


def _height_of(ratio: float, highest: int) -> float:
    return HEIGHT - BOTTOM - ratio / highest * (HEIGHT - BOTTOM - TOP)


_LIMIT = f'stroke="{INK}" stroke-dasharray="4 3"'


def _heading(results: Results) -> Iterator[str]:
    title = "Speed-up over eager PyTorch (higher is better)"
    yield _text(LEFT, 26, title, 'font-size="16" font-weight="600"', "start")
    method = f"fp32, default attention, frozen weights; {timing.describe(results['machine'])}"
    yield _text(LEFT, 45, method, f'fill="{FAINT}"', "start")
    for i, key in enumerate([*COLOURS, "limit"]):
        x = LEFT + 130 * i
        yield _box(x, 59, 14, 12, COLOURS[key]) if key in COLOURS else _rule(x, x + 14, 65, _LIMIT)
        label = CONTENDERS[key] if key in COLOURS else "Limit if no work is skipped"
        yield _text(x + 20, 69, label, anchor="start")


def _bars(run: dict[str, Any], middle: float, highest: int) -> Iterator[str]:
    present = [key for key in COLOURS if key in run["times"]]
    start = middle - BAR * len(present) / 2
    for i, key in enumerate(present):
        ratio = speedup(run, "eager", key)
        x, y = start + BAR * i, _height_of(ratio, highest)
        yield _box(x + 1, y, BAR - 2, HEIGHT - BOTTOM - y, COLOURS[key])
        ink = 'fill="#fff" font-weight="600"' if key == "rewrite" else ""
        yield _text(x + BAR / 2, HEIGHT - BOTTOM - 6, f"{ratio:.2f}", f'font-size="10" {ink}')
    if (limit := speedup(run, "eager", "limit")) <= highest:
        yield _rule(start, start + BAR * len(present), _height_of(limit, highest), _LIMIT)
    else:
        yield _text(middle, TOP + 14, f"limit {limit:.0f}x", f'fill="{FAINT}"')


def render(results: Results) -> str:
    runs = having(results, "peers")
    bars = [speedup(r, "eager", key) for r in runs.values() for key in r["times"] if key in COLOURS]
    highest = math.ceil(max(bars) + 0.5)
    parts = [_box(0, 0, WIDTH, HEIGHT, "#fff"), *_heading(results)]
    for tick in range(highest + 1):
        y = _height_of(tick, highest)
        parts.append(_rule(LEFT, WIDTH - RIGHT, y, 'stroke="#e3e6ea"'))
        parts.append(_text(LEFT - 8, y + 4, f"{tick}x", f'fill="{FAINT}"', "end"))
    for i, (name, run) in enumerate(runs.items()):
        middle = LEFT + (i + 0.5) * (WIDTH - LEFT - RIGHT) / len(runs)
        parts += _bars(run, middle, highest)
        parts.append(_text(middle, HEIGHT - BOTTOM + 20, name, 'font-weight="600"'))
        title = results["jobs"][name]["title"]
        parts.append(_text(middle, HEIGHT - BOTTOM + 36, title, f'fill="{FAINT}"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([opening, *parts, "</svg>", ""])
