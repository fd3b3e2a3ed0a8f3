"""Draw docs/loop.svg: run four commands on the tutorial's files, and set what they print.

Run it as `python docs/loop.py`.
"""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

from pygments.token import Comment, Keyword, Name, Number

from rewrite.dsl.highlighting import RulesLexer

DOCS = Path(__file__).parent
RULES = "cap.rules"
# A heading, a command, and whether it prints rule text. The draft is saved as RULES.
STEPS = (
    ("See the graph", "show model:build --module 1", True),
    ("Draft a rule", "draft passes:spelled_out passes:soft_cap 'float32[2, 16]' 30.0", True),
    ("Test it", f"verify {RULES} --import myops", False),
    ("See where it fires", f"explain model:build --rules {RULES} --import myops", False),
)
COLOURS = {Comment: "#8b949e", Keyword: "#ff7b72", Name.Function: "#d2a8ff", Number: "#79c0ff"}
TEXT, PROMPT, HEADING, GROUND, BORDER = "#e6edf3", "#7ee787", "#f0b72f", "#0d1117", "#30363d"
CHARACTER, LINE, MARGIN = 7.8, 18, 16


def outputs(folder: Path) -> Iterator[str]:
    page = (DOCS / "tutorial.md").read_text("utf-8")
    for name, text in re.findall(r"^```python title=(\S+)\n(.*?)^```$", page, re.M | re.S):
        (folder / name).write_text(text, "utf-8")
    for _, line, _ in STEPS:
        command = [sys.executable, "-m", "rewrite", *shlex.split(line)]
        done = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
        if line.startswith("draft"):
            (folder / RULES).write_text(done.stdout, "utf-8")
        yield done.stdout


def span(text: str, colour: str) -> str:
    return f'<tspan fill="{colour}">{escape(text)}</tspan>' if colour != TEXT else escape(text)


def highlighted(line: str) -> str:
    return "".join(
        span(text, next((colour for kind, colour in COLOURS.items() if token in kind), TEXT))
        for _, token, text in RulesLexer().get_tokens_unprocessed(line)
    )


def picture(printed: list[str]) -> str:
    parts, top, widest = [], MARGIN, 0
    for at, ((heading, line, is_rule), text) in enumerate(zip(STEPS, printed, strict=True), 1):
        command = f"$ rewrite {line}" + f" | tee {RULES}" * line.startswith("draft")
        lines = text.splitlines()
        widest = max(widest, *map(len, [command, *lines]))
        rows = [span(f"{at}. {heading}", HEADING), span(command, PROMPT)]
        if at > 1:
            parts.append(f'<line x2="100%" y1="{top - 7}" y2="{top - 7}" stroke="{BORDER}"/>')
        for row in [*rows, *map(highlighted if is_rule else escape, lines)]:
            top += LINE
            parts.append(f'<text x="{MARGIN}" y="{top - 4}" xml:space="preserve">{row}</text>')
        top += MARGIN
    width = round(widest * CHARACTER) + 2 * MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" '
            f'viewBox="0 0 {width} {top}" fill="{TEXT}" font-size="13" '
            'font-family="ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace">',
            f'<rect width="100%" height="100%" rx="8" fill="{GROUND}"/>',
            *parts,
            "</svg>",
            "",
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (DOCS / "loop.svg").write_text(picture(list(outputs(Path(scratch)))), "utf-8")
