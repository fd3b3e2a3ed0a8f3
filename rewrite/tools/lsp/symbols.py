"""What the name under the cursor refers to.

The analysis says so wherever it has reached. In a rule with a fault, the outline gives a guess.
"""

from __future__ import annotations

from typing import NamedTuple

from rewrite.compat.operators import OpOverloadPacket
from rewrite.compiler.analysis import Analysis
from rewrite.compiler.elaboration.expressions import operator_named
from rewrite.compiler.scope import Link
from rewrite.diagnostics import Source, Span
from rewrite.dsl.outline import Item, Word, item_at, outline
from rewrite.dsl.paths import imported_path
from rewrite.patterns.loader import library
from rewrite.tools.lsp.project import Document, readable
from rewrite.tools.lsp.text import point


class Symbol(NamedTuple):
    """A name, with the two words before it and the one after."""

    document: Document
    item: Item
    word: Word
    before: tuple[str, str]
    after: str


def symbol_at(document: Document, cursor: Span) -> Symbol | None:
    item = item_at(cursor.source, cursor.line)
    texts = ["", "", *(word.text for word in item.words), ""]
    for at, word in enumerate(item.words):
        span = word.span
        touches = span.line == cursor.line and span.column <= cursor.column <= span.end_column
        if touches and word.is_name:
            return Symbol(document, item, word, (texts[at], texts[at + 1]), texts[at + 3])
    return None


def links_by_end(analysis: Analysis) -> dict[tuple[int, int], Link]:
    """By where the name ends, because the link of `fused.linear` starts at its namespace."""
    written = (link for link in analysis.links if link.is_written)
    return {(link.span.end_line, link.span.end_column): link for link in written}


def link_of(analysis: Analysis, word: Word) -> Link | None:
    return links_by_end(analysis).get((word.span.line, word.span.end_column))


def meaning(symbol: Symbol) -> Span | OpOverloadPacket | None:
    """The place of a definition, or an operator."""
    document, item, word, name = symbol.document, symbol.item, symbol.word, symbol.word.text
    if link := link_of(document.analysis(), word):
        return link.target
    module, imported = item.imports
    if module and word not in imported:
        texts = module_texts(document, module)
        return point(texts[0], 1, 1) if texts else None
    variables = item.variables(word.span.line)
    owner, is_member = symbol.before[0], symbol.before[1] == "."
    if is_member and owner not in variables and (packet := operator_named(owner, name)):
        return packet
    if word.span == item.span:
        return word.span
    if symbol.after == "(" or word in imported:
        pattern = visible_patterns(document).get(name)
        if pattern and word.clause not in ("replace", "require"):
            return pattern.span
        return operator_named("", name) or (variables[name].span if name in variables else None)
    if is_member or (symbol.after == "=" and word.depth and word.clause not in ("rule", "pattern")):
        return None
    if name in variables:
        return variables[name].span
    setting = defined(document.source, "param").get(name)
    return setting.span if setting else None


def defined(text: Source, keyword: str) -> dict[str, Item]:
    return {item.name: item for item in reversed(outline(text)) if item.keyword == keyword}


def module_texts(document: Document, module: list[str]) -> list[Source]:
    if module == ["builtin"]:
        return [analysis.source for analysis in library()]
    unsaved = document.project.unsaved
    text = readable(imported_path(document.folder, module), unsaved) if module else None
    return [text] if text else []


def offered_patterns(document: Document, module: list[str]) -> dict[str, Item]:
    texts = module_texts(document, module)
    return {name: item for text in texts for name, item in defined(text, "pattern").items()}


def visible_patterns(document: Document) -> dict[str, Item]:
    found: dict[str, Item] = {}
    for module, names in (item.imports for item in outline(document.source)):
        offered = offered_patterns(document, module)
        found |= {word.text: offered[word.text] for word in names if word.text in offered}
    return found | defined(document.source, "pattern")
