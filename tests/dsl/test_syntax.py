import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewrite.dsl.formatter import format_source
from rewrite.dsl.parser import parse_source
from rewrite.dsl.source import from_file, from_text
from tests.dsl import fuzz
from tests.dsl.printing import print_file

NAMES = st.sampled_from(["x", "y", "B", "out", "match", "case", "on", "frozen"])
ATOMS = NAMES | st.sampled_from(["0", "1.", ".5", "1e-5", '"a"', "'\"'", '"#"', "[]", "[...]"])
SIGNS = ["+", "-", "*", "/", "//", "%", "@", "**", "<", "==", "in", "not in", "is not", "and", "or"]
FORMS = ["(-{})", "(not {})", "({}).mT", "({})[{}]", "f({}, k={})", "({}).f({})", "[{}, *({})]"]
FORMS += ["({} if {} else {})", *(f"({{}} {sign} {{}})" for sign in SIGNS)]
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner, inner),
    max_leaves=12,
)
DOCS = st.text(' \t\n"ab#é', max_size=12).filter(lambda d: '"""' not in d and d[-1:] != '"')
FILE = '''
from a.b import c, d
pattern p(x, out s: Scalar = {0}) -> frozen T[*B, {1}] on cpu:
    """{doc}"""
    given y: T[...] = None
    case ({0}) if ({1}) with s = {2}
    case:
        maybe z: T[_] = {2}
        return z
@stage(1)
rule r(x):
    match: return {1}, {2}
    require ({0}) else "why"
    replace:
        a, b = {2}
        return a
'''


def parsed(text):
    return parse_source(from_text(text, "test.rules"))


@settings(max_examples=60)
@given(st.tuples(EXPRESSIONS, EXPRESSIONS, EXPRESSIONS), DOCS)
def test_printing_and_formatting_keep_the_tree_and_are_stable(expressions, doc):
    text = FILE.format(*expressions, doc=doc)
    tree = parsed(text)
    printed = print_file(tree)
    assert parsed(printed) == tree
    assert print_file(parsed(printed)) == printed
    formatted = format_source(from_text(text, "test.rules"))
    assert parsed(formatted) == tree
    assert format_source(from_text(formatted, "test.rules")) == formatted


@pytest.mark.parametrize("path", fuzz.FILES, ids=lambda path: path.name)
def test_real_files_print_back_to_the_same_tree(path):
    tree = parse_source(from_file(path))
    assert parsed(print_file(tree)) == tree


@pytest.mark.parametrize(
    ("bare", "grouped"),
    [
        ("-x ** -2", "-(x ** (-2))"),
        ("a ** b ** c", "a ** (b ** c)"),
        ("a - b - c", "(a - b) - c"),
        ("a @ b * c + d", "((a @ b) * c) + d"),
        ("not a < b and c or d", "((not (a < b)) and c) or d"),
        ("a if b else c if d else e", "a if b else (c if d else e)"),
    ],
)
def test_operators_bind_as_in_python(bare, grouped):
    rule = "rule r():\n    match: return {}\n    replace: return x\n"
    assert parsed(rule.format(bare)) == parsed(rule.format(grouped))


def test_damaged_files_give_only_rule_errors():
    loads = [fuzz.check(fuzz.damaged(random.Random(seed))) for seed in range(150)]
    assert set(loads) == {True, False}
