"""The names and headings of rule text, read from its words alone, for text that does not parse."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from pygments.token import Comment, Keyword, Name, String, Whitespace

from rewrite.diagnostics import Source, Span
from rewrite.dsl.highlighting import RulesLexer
from rewrite.dsl.parser import docstring
from rewrite.dsl.sections import sections

_HEADING = re.compile(r"(rule|pattern|param|from)[ \t]+(\w*)", re.ASCII)
_CLAUSES = ("rule", "pattern", "param", "from", "given", "case", "match", "require", "replace")


class Word(NamedTuple):
    text: str
    kind: Any  # one of Pygments' token types
    span: Span
    depth: int
    """How many brackets are open before it."""
    clause: str
    """The keyword of the part that it is in, such as `given` or `replace`."""

    @property
    def is_name(self) -> bool:
        """Names such as `Chain` count, which a variable may also have."""
        return self.kind in Name or self.kind in (Keyword.Type, Keyword.Constant)

    @property
    def is_prose(self) -> bool:
        return self.kind in Comment or self.kind in String


@dataclass(frozen=True)
class Item:
    """One rule, pattern, import or `param`. `lines` count from 0."""

    source: Source
    lines: range
    keyword: str
    name: str
    span: Span

    @cached_property
    def words(self) -> list[Word]:
        text = "\n".join(self.source.lines[self.lines.start : self.lines.stop])
        words, line, start, depth, clause = [], self.lines.start + 1, 0, 0, ""
        for at, kind, value in RulesLexer().get_tokens_unprocessed(text):
            first = line, at - start + 1
            if "\n" in value:
                line, start = line + value.count("\n"), at + value.rindex("\n") + 1
            if kind is Keyword and value in _CLAUSES:
                depth, clause = 0, value
            if kind is not Whitespace:
                span = Span(self.source, *first, line, at + len(value) - start + 1)
                words.append(Word(value, kind, span, depth, clause))
            depth = max(0, depth + (value in ("(", "[")) - (value in (")", "]")))
        return words

    @property
    def heading(self) -> str:
        """The text from the keyword to the colon, or else to the end of the line."""
        line = self.span.line
        colons = (w.span for w in self.words if w.text == ":" and not w.depth)
        colon = next(colons, None) if self.keyword in ("rule", "pattern") else None
        if colon is None or colon.line < line:
            return self.source.lines[line - 1].strip()
        return Span(self.source, line, 1, colon.line, colon.column).text

    @property
    def doc(self) -> str:
        return next((docstring(w.text) for w in self.words if w.kind is String.Doc), "")

    @property
    def imports(self) -> tuple[list[str], list[Word]]:
        """The parts of an import's module, and the names that it takes from there."""
        words = self.words if self.keyword == "from" else []
        at = next((at for at, word in enumerate(words) if word.text == "import"), len(words))
        return [w.text for w in words[:at] if w.is_name], [w for w in words[at:] if w.is_name]

    def variables(self, line: int) -> dict[str, Word]:
        """The variables and steps that a line can use, each where it is first named."""
        declared: dict[str, Word] = {}
        steps: dict[str, Word] = {}
        for number, group in itertools.groupby(self.words, lambda word: word.span.line):
            words = list(group)
            if words[0].kind is Keyword and words[0].text in ("case", "replace") and number <= line:
                steps = {}
            for word, is_step in _declared(words):
                if word.span != self.span and (number <= line or not is_step):
                    (steps if is_step else declared).setdefault(word.text, word)
        return steps | declared


def _declared(line: list[Word]) -> Iterator[tuple[Word, bool]]:
    """The names that a line brings in, and whether each is seen only in its own block."""
    equals = next((at for at, w in enumerate(line) if w.text == "=" and not w.depth), 0)
    assigned = equals if line[0].is_name or line[0].text == "maybe" else 0
    in_type = in_loop = False
    for at, word in enumerate(line):
        in_type |= word.text == ":"
        in_loop = word.text == "for" or (in_loop and word.text != "in")
        if word.kind is not Name or word.text == "_":
            continue
        if word.clause in ("rule", "pattern", "given"):
            yield word, False
        elif in_loop or at < assigned:
            yield word, in_loop or not in_type


@lru_cache(maxsize=32)
def outline(source: Source) -> list[Item]:
    items = []
    for lines in sections(source):
        headings = ((at + 1, _HEADING.match(source.lines[at])) for at in lines)
        line, found = next((pair for pair in headings if pair[1]), (lines.start + 1, None))
        keyword, name = found.groups() if found else ("", "")
        start = found.start(2) + 1 if found else 1
        span = Span(source, line, start, line, start + len(name))
        items.append(Item(source, lines, keyword, name, span))
    return items


def item_at(source: Source, line: int) -> Item:
    """The item that a line, counted from 1, belongs to."""
    return next(item for item in reversed(outline(source)) if item.lines.start < line)
