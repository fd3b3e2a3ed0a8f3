"""Even out spacing and indentation. The author's comments and line breaks stay where they are."""

from __future__ import annotations

from collections.abc import Iterator

from lark import Token

from rewrite.diagnostics import Source
from rewrite.dsl import parser
from rewrite.dsl.layout import OPERAND_ENDS
from rewrite.dsl.printer import print_doc, print_string

_STEP = 4


def format_source(source: Source) -> str:
    """The formatted text. Text that does not parse is a `RuleError`."""
    parser.parse_source(source)
    return format_parsed(source)


def format_parsed(source: Source) -> str:
    """The formatted text of a source that is known to parse."""
    page = _Page(source)
    for level, line in _logical_lines(source):
        page.statement(level, line)
    return page.finish()


def _logical_lines(source: Source) -> Iterator[tuple[int, list[Token]]]:
    level, line = 0, list[Token]()
    for token in parser.tokens(source):
        if token.type in ("_INDENT", "_DEDENT"):
            level += 1 if token.type == "_INDENT" else -1
        elif token.type == "_NL":
            yield level, line
            line = []
        else:
            line.append(token)


class _Page:
    def __init__(self, source: Source) -> None:
        self.source, self.comments = source, parser.comments(source)
        self.lines: list[str] = []
        self.read = 0  # the last line of the source that has been written
        self.level, self.starter = 0, ""  # of the last statement

    def statement(self, level: int, line: list[Token]) -> None:
        first = line[0]
        ends_imports = self.starter == "FROM" and first.type != "FROM"
        self._between(first.line or 1, level, first.column or 1, ends_imports or self.level > level)
        self.level, self.starter = level, first.type
        base = _STEP * level
        self.lines.append(" " * base)
        # For each open bracket, where a continued line starts, and where a lone closer goes.
        brackets: list[tuple[int, int]] = []
        for at, token in enumerate(line):
            if at and token.line != line[at - 1].end_line:
                hanging = base + _STEP * (2 if token == "->" else 1)
                self._break(token, brackets[-1][token in (")", "]")] if brackets else hanging)
            elif at:
                in_call = len(brackets) > (first.type in ("RULE", "PATTERN"))
                self.lines[-1] += " " * _is_spaced(line, at, in_call)
            self._write(token, base)
            if token in ("(", "["):
                current = self.lines[-1]
                margin = len(current) - len(current.lstrip())
                aligned = line[at + 1].line == token.line
                brackets.append((len(current),) * 2 if aligned else (margin + _STEP, margin))
            elif token in (")", "]"):
                brackets.pop()
        self._end_line()

    def finish(self) -> str:
        self._between(len(self.source.lines) + 1, 0, 1, False)
        text = "\n".join(self.lines).rstrip("\n")
        return text + "\n" * bool(text)

    def _write(self, token: Token, base: int) -> None:
        if token.type == "DOC":
            first, *rest = print_doc(parser.docstring(token))
            self.lines[-1] += first
            self.lines += [" " * base + line if line else "" for line in rest]
        elif token.type == "STRING":
            self.lines[-1] += print_string(token[1:-1])
        else:
            self.lines[-1] += " ".join(token.split())
        self.read = token.end_line or 1

    def _end_line(self) -> None:
        if comment := self.comments.get(self.read):
            self.lines[-1] += f"  {comment.rstrip()}"

    def _break(self, token: Token, indent: int) -> None:
        self._end_line()
        for number in range(self.read + 1, token.line or 1):
            if comment := self.comments.get(number):
                self.lines.append(" " * indent + comment.rstrip())
        self.lines.append(" " * indent)

    def _between(self, end: int, level: int, column: int, ends_item: bool) -> None:
        """Write the comments and blank lines before a statement."""
        needs_gap = ends_item and level == 0
        deepest = max(level, self.level)
        for number in range(self.read + 1, end):
            comment = self.comments.get(number)
            if comment is None:
                self._gap()
                continue
            # A comment that is indented further than the next statement ends the block before it.
            if (comment.column or 1) <= column:
                deepest = level
            if needs_gap and not deepest:
                self._gap()
                needs_gap = False
            self.lines.append(" " * _STEP * deepest + comment.rstrip())
        if needs_gap:
            self._gap()

    def _gap(self) -> None:
        if self.lines and self.lines[-1]:
            self.lines.append("")


def _ends_operand(token: Token) -> bool:
    return token.type in OPERAND_ENDS or token == "..."


def _is_spaced(line: list[Token], at: int, in_call: bool) -> bool:
    before, token = line[at - 1], line[at]
    if token == ".":
        return before.type == "NUMBER"  # or the dot would become part of it
    if token == ":" and before == ",":
        return True
    if before == ":" and in_call:  # of a slice
        return False
    if token in (",", ":", ")", "]") or before in ("(", "[", "."):
        return False
    if "=" in (before, token):
        return not in_call
    if before in ("-", "*", "@") and not (at > 1 and _ends_operand(line[at - 2])):
        return False
    return not (token in ("(", "[") and _ends_operand(before))
