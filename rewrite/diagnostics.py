"""Places in rule text, and messages about them."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

_MAX_QUOTE = 160


@dataclass(frozen=True)
class Source:
    """Rule text with `\\n` line ends, and the name to report it under."""

    name: str
    text: str = field(repr=False)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")


@dataclass(frozen=True)
class Span:
    """A stretch of a source. Lines and columns count from 1; the end column is exclusive."""

    source: Source
    line: int
    column: int
    end_line: int
    end_column: int

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    @property
    def text(self) -> str:
        lines = self.source.lines[self.line - 1 : self.end_line]
        lines[-1] = lines[-1][: self.end_column - 1]
        return "\n".join(lines)[self.column - 1 :]


@dataclass(frozen=True)
class Diagnostic:
    """One finding: where, what, and what to do."""

    code: str
    message: str
    span: Span
    hint: str = ""
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        span = self.span
        lines = span.source.lines
        text = lines[span.line - 1] if span.line <= len(lines) else ""
        start = span.column - 1
        end = span.end_column - 1 if span.end_line == span.line else len(text)
        cut = max(0, start - _MAX_QUOTE // 2) if len(text) > _MAX_QUOTE else 0
        # Control characters would move the caret, or talk to the terminal.
        shown = "".join(c if c.isprintable() else " " for c in text[cut : cut + _MAX_QUOTE])
        carets = " " * (start - cut) + "^" * max(1, min(end - cut, len(shown)) - (start - cut))
        gutter = " " * len(str(span.line))
        return printable(
            f"{self.severity}[{self.code}]: {self.message}\n"
            f" {gutter}--> {span}\n"
            f" {gutter} |\n"
            f" {span.line} | {shown}\n"
            f" {gutter} | {carets} {self.hint}".rstrip()
        )


class RuleError(Exception):
    """A fault in rule text. The attributes describe the first; `diagnostics` holds them all."""

    def __init__(self, first: Diagnostic, *more: Diagnostic) -> None:
        super().__init__(first, *more)
        self.diagnostics = (first, *more)
        self.file = first.span.source.name
        self.line = first.span.line
        self.column = first.span.column
        self.code = first.code
        self.message = first.message

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


def fault(code: str, message: str, span: Span, hint: str = "") -> RuleError:
    return RuleError(Diagnostic(code, message, span, hint))


def short_place(span: Span) -> str:
    return f"{os.path.basename(span.source.name)}:{span.line}"


def printable(text: str) -> str:
    """`text` with escapes for the characters that would talk to a terminal, or break XML."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def did_you_mean(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    close = difflib.get_close_matches(word, sorted(choices), n=8)
    close.sort(key=lambda other: sorted(other) != sorted(word))  # swapped letters are likeliest
    return f"did you mean `{close[0]}`?" if close else otherwise


class UnknownParam(ValueError):
    """The caller has set a `param` that no rule file declares."""
