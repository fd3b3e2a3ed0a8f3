"""Text to syntax tree. Every fault is a `RuleError`."""

from __future__ import annotations

import contextlib
import inspect
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from lark import Lark, Token, Tree
from lark.exceptions import UnexpectedCharacters, UnexpectedToken

from rewrite.diagnostics import RuleError, Source, Span, did_you_mean, fault
from rewrite.dsl import syntax
from rewrite.dsl.layout import lay_out, span_of

MAX_NESTING = 100
_MAX_DIGITS = 400

_WORDS = {
    "_NL": "the end of the line",
    "_INDENT": "an indented block",
    "_DEDENT": "the end of the block",
    "$END": "the end of the file",
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a string",
    "DOC": "a docstring",
}


@cache
def _lark() -> Lark:
    grammar = resources.files("rewrite").joinpath("grammar.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", propagate_positions=True)


def tokens(source: Source) -> Iterator[Token]:
    return lay_out(source, _lark().lex(source.text))


def comments(source: Source) -> dict[int, Token]:
    """The comment of each line that has one, as far as the text can be read."""
    found = {}
    with contextlib.suppress(UnexpectedCharacters):
        for token in _lark().lex(source.text, dont_ignore=True):
            if token.startswith("#"):
                found[token.line or 1] = token
    return found


class Parsed(NamedTuple):
    """Lark's tree for some lines, and where they began. It serves for that text at any place."""

    tree: Tree[Token]
    first: int

    def items(self, source: Source, first: int) -> tuple[Any, ...]:
        return tuple(_build(source, self.tree, 0, first - self.first))


def parse_source(source: Source) -> syntax.File:
    return syntax.File(parse_lines(source, range(len(source.lines))).items(source, 0))


def parse_lines(source: Source, lines: range) -> Parsed:
    """Parse some lines, counted from 0, as if there were no others."""

    def placed() -> Iterator[Token]:
        for token in _lark().lex("\n".join(source.lines[lines.start : lines.stop])):
            token.line = (token.line or 1) + lines.start
            token.end_line = (token.end_line or 1) + lines.start
            yield token

    parser = _lark().parse_interactive("")
    token = None
    try:
        for token in lay_out(source, placed()):
            parser.feed_token(token)
        return Parsed(parser.feed_eof(token), lines.start)
    except UnexpectedCharacters as error:
        error.line += lines.start
        raise _stray_character(source, error) from None
    except UnexpectedToken as error:
        is_last = lines.stop == len(source.lines)
        raise _unexpected(source, error.token, parser.accepts(), is_last) from None


def _build(source: Source, tree: Tree[Token] | Token | None, depth: int, shift: int) -> Any:
    if tree is None:
        return None
    if isinstance(tree, Token):
        return _leaf(source, tree, shift)
    meta = tree.meta
    if meta.empty:
        return ()
    span = Span(source, meta.line + shift, meta.column, meta.end_line + shift, meta.end_column)
    if depth > MAX_NESTING:
        message = f"an expression may nest {MAX_NESTING} deep"
        raise fault("too-deep", message, span, "name its parts as steps")
    parts = [_build(source, child, depth + 1, shift) for child in tree.children]
    return _node(str(tree.data), span, parts)


def _node(kind: str, span: Span, parts: list[Any]) -> Any:
    """A rule of the grammar gives the syntax class of its name or, if there is none, a tuple."""
    match kind, parts:
        case "name" | "number" | "doc" | "comparator", [leaf]:
            return leaf
        case "group", [inner]:  # a name keeps its span, which is what a rename edits
            return inner if isinstance(inner, syntax.Name) else replace(inner, span=span)
        case "list_type", [item]:
            if item.many:
                raise fault("syntax", "a list cannot hold lists", span, "for numbers, use `Ints`")
            return replace(item, span=span, many=True)
        case "call", [callee, *args]:
            return _call(span, callee, args)
        case "index", [owner, *indices]:
            return syntax.Index(span, owner, tuple(indices))
        case "statement", [value]:
            return syntax.Step(span, False, (), None, value)
        case "short_case", _:
            return syntax.Case(span, (), *parts)
        case "block", [line]:
            parts = [(), line] if isinstance(line, syntax.Return) else [(line,), None]
        case "param" | "step" | "type", [keyword, *rest]:
            parts = [keyword is not None, *rest]
        case "given" | "list" | "return", _:
            parts = [tuple(parts)]
    made = vars(syntax).get(kind.title())
    return made(span, *parts) if made else tuple(parts)


def _call(span: Span, callee: syntax.Expression, parts: list[Any]) -> syntax.Call:
    args = [part for part in parts if not isinstance(part, syntax.Binding)]
    for part in parts[len(args) :]:
        if not isinstance(part, syntax.Binding):
            raise fault("syntax", "a positional argument follows a keyword argument", part.span)
    return syntax.Call(span, callee, tuple(args), tuple(parts[len(args) :]))


def _leaf(source: Source, token: Token, shift: int) -> Any:
    match token.type:
        case "NAME":
            return syntax.Name(span_of(source, token, shift), str(token))
        case "NUMBER":
            span = span_of(source, token, shift)
            if len(token) > _MAX_DIGITS:
                raise fault("too-large", "this number has too many digits", span)
            return syntax.Number(span, str(token))
        case "STRING":
            return token[1:-1]
        case "DOC":
            return docstring(token)
    return " ".join(token.split())


def docstring(token: str) -> str:
    lines = (line.rstrip() for line in token[3:-3].split("\n"))
    return inspect.cleandoc("\n".join(lines)).strip()


def _stray_character(source: Source, error: UnexpectedCharacters) -> RuleError:
    span = Span(source, error.line, error.column, error.line, error.column + 1)
    char = error.char
    name = unicodedata.name(char, "a control character").lower()
    if char in "\"'":
        return fault("syntax", "this string is never closed", span)
    if "quotation mark" in name:
        return fault("syntax", f"a smart quote ({name})", span, 'use the plain quote `"`')
    if char.isascii() and char.isprintable():
        return fault("syntax", f"unexpected `{char}`", span)
    hint = "outside comments and strings, rules are plain ASCII"
    return fault("syntax", f"unexpected character U+{ord(char):04X} ({name})", span, hint)


def _unexpected(source: Source, token: Token, accepted: set[str], is_last: bool) -> RuleError:
    def describe(kind: str) -> str:
        if kind == "$END" and not is_last:
            return "the next definition"
        if kind in _WORDS:
            return _WORDS[kind]
        return f"`{_lark().get_terminal(kind).pattern.value}`"

    if {"NUMBER", "LPAR"} <= accepted:
        wanted = ["an expression"]
    else:
        # After an expression any operator may follow; naming them all would hide the point.
        if "PLUS" in accepted or "DOT" in accepted:
            accepted &= {"_NL", "COMMA", "RPAR", "RSQB", "COLON", "ELSE", "IMPORT"}
        wanted = sorted(map(describe, accepted))
    found = f"`{token}`" if token and token.type != "DOC" else describe(token.type)
    keywords = [word.strip("`") for word in wanted if word.strip("`").isalpha()]
    hint = did_you_mean(token, keywords) if token.type == "NAME" else ""
    message = f"expected {' or '.join(wanted)}, found {found}"
    return fault("syntax", message, span_of(source, token), hint)
