"""Between lexer and parser: indentation, continued lines and soft keywords."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lark import Token

from rewrite.diagnostics import Source, Span, fault

OPERAND_ENDS = ("NAME", "NUMBER", "STRING", "RPAR", "RSQB")
_CLOSERS = {"(": ")", "[": "]"}
_CONTINUATIONS = {"if", "with", "else", "->"}
LINE_KEYWORDS = {"PATTERN", "RULE", "CASE", "GIVEN", "MATCH", "REQUIRE", "REPLACE", "MAYBE"}


def span_of(source: Source, token: Token, shift: int = 0) -> Span:
    """`shift` is how many lines down the token has moved since it was read."""
    line, column = (token.line or 1) + shift, token.column or 1
    if token.type in ("_NL", "_INDENT", "_DEDENT"):
        return Span(source, line, column, line, column + 1)
    end_line = token.end_line + shift if token.end_line else line
    return Span(source, line, column, end_line, token.end_column or column + 1)


def lay_out(source: Source, tokens: Iterable[Token]) -> Iterator[Token]:
    """Give the parser one `_NL` per logical line, and `_INDENT` and `_DEDENT` around blocks."""
    levels = [""]
    last = None
    for indent, line in _logical_lines(source, tokens):
        first, last = line[0], line[-1]
        if indent != levels[-1] and indent.startswith(levels[-1]):
            levels.append(indent)
            yield Token.new_borrow_pos("_INDENT", "", first)
        elif indent not in levels:
            where = Span(source, first.line or 1, 1, first.line or 1, len(indent) + 1)
            if not levels[-1].startswith(indent):
                message = "tabs and spaces are mixed in the indentation"
                raise fault("indentation", message, where, "indent with spaces throughout")
            raise fault("indentation", "this line is not level with any block above it", where)
        while indent != levels[-1]:
            levels.pop()
            yield Token.new_borrow_pos("_DEDENT", "", first)
        yield from _softened(line)
        yield _after("_NL", last)
    if last is not None:
        for _ in levels[1:]:
            yield _after("_DEDENT", last)


def _after(kind: str, token: Token) -> Token:
    line, column = token.end_line, token.end_column
    return Token(kind, "", token.end_pos, line, column, line, column, token.end_pos)


def _logical_lines(source: Source, tokens: Iterable[Token]) -> Iterator[tuple[str, list[Token]]]:
    """A line goes on inside brackets, after a comma, and before `if`, `with`, `else` or `->`."""
    line: list[Token] = []
    brackets: list[Token] = []
    indent, broken = "", True
    for token in tokens:
        if token.type == "_NL":
            broken = True
            continue
        if broken and line and not (brackets or line[-1] == "," or token in _CONTINUATIONS):
            yield indent, line
            line = []
        if not line:
            indent = source.lines[(token.line or 1) - 1][: (token.column or 1) - 1]
        broken = False
        line.append(token)
        if token in _CLOSERS:
            brackets.append(token)
        elif brackets and token in _CLOSERS.values():
            opener = brackets.pop()
            if token != _CLOSERS[opener]:
                message = f"`{token}` does not close the `{opener}` on line {opener.line}"
                raise fault("syntax", message, span_of(source, token))
    if brackets:
        raise fault("syntax", f"`{brackets[-1]}` is never closed", span_of(source, brackets[-1]))
    if line:
        yield indent, line


def _softened(line: list[Token]) -> Iterator[Token]:
    """Turn a keyword into a name where it cannot be a keyword, as in `out = ...`."""
    before = ""
    for at, token in enumerate(line):
        after = line[at + 1].type if at + 1 < len(line) else ""
        if token.type in LINE_KEYWORDS:
            keyword = at == 0 and after not in ("EQUAL", "COMMA")
        elif token.type in ("OUT", "FROZEN"):
            keyword = after == "NAME"
        elif token.type == "PARAM":
            keyword = at == 0 and after not in ("EQUAL", "COMMA", "COLON", "DOT", "LPAR")
        elif token.type == "FOR":
            keyword = before in OPERAND_ENDS
        elif token.type == "ON":
            keyword = before == "RSQB"
        else:
            keyword = True
        token = token if keyword else token.update(type="NAME")
        before = token.type
        yield token
