"""A Pygments lexer for rule text. It is registered as `rewrite`, and for `.rules` files.

editors/vscode has a TextMate grammar that says the same. A test holds both to grammar.lark.
"""

from __future__ import annotations

from typing import Any, ClassVar

from pygments import format as formatted
from pygments.formatters import TerminalFormatter
from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TYPES = (
    *("Tensor", "Float", "Integer", "Bool", "Scalar", "Scalars", "Int", "Ints", "Dims", "Flag"),
    *("Str", "DType", "Device", "Op", "Pointwise", "Chain", "Region", "Function"),
)
_CONSTANTS = ("True", "False", "None", "inf", "nan", "pi")
_BEFORE_NAME = r"(?=[ \t]+(?!(?:if|else|with|for|and|or|not|in|is)\b)[A-Za-z_])"


class RulesLexer(RegexLexer):
    """Most keywords are names where they cannot be keywords, as in `out = ...`."""

    name = "Rewrite rules"
    aliases = ("rewrite", "rules")
    filenames = ("*.rules",)

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"#[^\n]*", Comment.Single),
            (r'"""[\s\S]*?"""', String.Doc),
            (r""""[^"\n]*"?|'[^'\n]*'?""", String),
            (rf"^@{_NAME}", Name.Decorator),
            (
                rf"^(rule|pattern)([ \t]+)({_NAME})",
                bygroups(Keyword, Text.Whitespace, Name.Function),
            ),
            (r"^(?:rule|pattern|param)\b(?![ \t]*[=,])", Keyword),
            (
                r"^([ \t]*)(case|given|match|require|replace|maybe)\b(?![ \t]*[=,])",
                bygroups(Text.Whitespace, Keyword),
            ),
            (r"(\])([ \t]*)(on)\b", bygroups(Punctuation, Text.Whitespace, Keyword)),
            (rf"(?:out|frozen|for){_BEFORE_NAME}", Keyword),
            (words(("from", "import", "return", "if", "else", "with"), suffix=r"\b"), Keyword),
            (words(("and", "or", "not", "in", "is"), suffix=r"\b"), Operator.Word),
            (words(_CONSTANTS, suffix=r"\b"), Keyword.Constant),
            (words(_TYPES, suffix=r"\b"), Keyword.Type),
            (rf"{_NAME}(?=\()", Name.Function),
            (_NAME, Name),
            (r"(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+)(?:[eE][-+]?[0-9]+)?", Number),
            (r"->|\.\.\.|\*\*|//|[=!<>]=|[-+*/%@<>=]", Operator),
            (r"[()\[\],:.]", Punctuation),
            (r"\n|[ \t\f\r]+", Text.Whitespace),
        ]
    }


def coloured(text: str) -> str:
    """`text` with ANSI colours from the terminal's own palette, and otherwise unchanged."""
    tokens = ((kind, value) for _, kind, value in RulesLexer().get_tokens_unprocessed(text))
    return formatted(tokens, TerminalFormatter())
