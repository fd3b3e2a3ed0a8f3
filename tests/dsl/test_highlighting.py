"""The Pygments lexer and the TextMate grammar, held to the tokens that the parser gets."""

import io
import json
import re
import sys
from pathlib import Path

import pygments.lexers
import pytest
from babi.highlight import Grammars, highlight_line
from pygments import token

from rewrite.commands.common.output import print_rules
from rewrite.compiler.builtins.types import DTYPE_FAMILIES, VALUE_TYPES
from rewrite.diagnostics import Source
from rewrite.dsl import parser, source
from rewrite.dsl.highlighting import RulesLexer
from rewrite.patterns.loader import library_files

ROOT = Path(__file__).parents[2]
EXTENSION = ROOT / "editors" / "vscode"

# Every terminal of the grammar, and every soft keyword as a name too.
EVERYTHING = '''\
from parts.norms import a, b  # it's "a comment"
param most: Int = 1e-3
pattern p(x, out by: frozen T[*B, ...] on cuda, frozen = .5) -> T[N]:
    """A docstring, with # and
rule no(x): "more".
    """
    given on: Str = 'a "b" # c', formal, island
    case x if a is not None and a not in b or not a in b with by = a is None
@stage(1.)
rule r(x):
    match:
        out = [pattern for pattern in for]
        maybe out, rule = out if frozen else on
        match, case = given + require - replace * maybe / param // 2 % 3 ** 4 @ x
        given = out
        return out
    require a == b and a != b and a < b and a <= b and a > b and a >= b else "why"
    replace: return x
'''
SOURCES = [
    Source("everything", EVERYTHING),
    *map(source.from_file, [*library_files(), *sorted((ROOT / "examples").rglob("*.rules"))]),
]


def by_pygments(text):
    """The class of each character."""
    classes = {
        token.Comment: "comment",
        token.String: "string",
        token.Number: "number",
        token.Keyword.Type: "type",
        token.Keyword.Constant: "name",
        token.Keyword: "keyword",
        token.Operator.Word: "keyword",
        token.Name.Decorator: "decorator",
        token.Name: "name",
        token.Operator: "sign",
        token.Punctuation: "sign",
    }
    return [
        next((name for parent, name in classes.items() if kind in parent), None)
        for _, kind, value in RulesLexer().get_tokens_unprocessed(text)
        for _ in value
    ]


def by_textmate(text):
    classes = {
        "comment": "comment",
        "string": "string",
        "constant.numeric": "number",
        "support.type": "type",
        "constant.language": "name",
        "keyword.operator.rewrite": "sign",
        "keyword": "keyword",
        "entity.name.function.decorator": "decorator",
        "entity": "name",
        "variable": "name",
        "punctuation": "sign",
    }
    (entry,) = json.loads((EXTENSION / "package.json").read_text())["contributes"]["grammars"]
    grammars = Grammars(str((EXTENSION / entry["path"]).parent))
    compiler = grammars.compiler_for_scope(entry["scopeName"])
    state, found = compiler.root_state, []
    for number, line in enumerate(text.splitlines(keepends=True)):
        state, regions = highlight_line(compiler, state, line, first_line=number == 0)
        for start, end, scopes in regions:
            known = (name for scope, name in classes.items() if scopes[-1].startswith(scope))
            found += [next(known, None)] * (end - start)
    return found


def by_parser(text):
    """Each token and comment, with its class."""
    classes = {"NAME": "name", "NUMBER": "number", "STRING": "string", "DOC": "string"}
    yield from ((comment, "comment") for comment in parser.comments(text).values())
    last = None
    for found in filter(None, parser.tokens(text)):
        if any(part == "@" and part.column == 1 for part in (found, last)):
            yield found, "decorator"
        elif found.type == "NAME" and found in (*VALUE_TYPES, *DTYPE_FAMILIES):
            yield found, "type"
        else:
            yield found, classes.get(found.type, "keyword" if found[0].isalpha() else "sign")
        last = found


def test_the_sample_has_every_terminal_of_the_grammar():
    """So a new keyword or sign fails here, and then below until both highlighters know it."""
    parser.parse_source(SOURCES[0])
    lark = parser._lark()
    terminals = {terminal.name for terminal in lark.terminals} - set(lark.ignore_tokens)
    assert terminals - {found.type for found in parser.tokens(SOURCES[0])} == set()


@pytest.mark.parametrize("highlight", [by_pygments, by_textmate])
def test_a_highlighter_reads_each_token_as_the_parser_does(highlight):
    types = ", ".join(f"x: {name}" for name in (*VALUE_TYPES, *DTYPE_FAMILIES))
    wrong = []
    for text in (*SOURCES, Source("types", f"rule r({types})")):
        classes = highlight(text.text)
        assert len(classes) == len(text.text)
        for found, wanted in by_parser(text):
            given = {classes[found.start_pos + at] for at, c in enumerate(found) if not c.isspace()}
            if given != {wanted}:
                wrong.append((text.name, found.line, str(found), wanted, given))
    assert wrong == []


def test_pygments_finds_the_lexer_by_its_entry_point():
    assert type(pygments.lexers.get_lexer_by_name("rewrite")) is RulesLexer
    assert type(pygments.lexers.get_lexer_for_filename("mine.rules")) is RulesLexer


@pytest.mark.parametrize(
    ("is_terminal", "no_color", "is_coloured"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_rules_are_printed_in_colour_on_a_terminal_only(
    is_terminal, no_color, is_coloured, monkeypatch
):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    text = f"\n{EVERYTHING}é $\n\n"
    print_rules(text)
    assert (screen.getvalue() != text) == is_coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", screen.getvalue()) == text
