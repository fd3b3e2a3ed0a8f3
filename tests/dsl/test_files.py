"""Rule files as people save them, and the limits on them."""

import codecs
import re
from pathlib import Path

import pytest
import torch

import rewrite
from rewrite.compiler.canonical import texts
from rewrite.dsl.parser import MAX_NESTING
from rewrite.dsl.source import MAX_CHARACTERS
from rewrite.patterns.loader import MAX_IMPORT_DEPTH

CLEAN = Path(__file__).with_name("small.rules").read_text("utf-8")
WINDOWS = CLEAN.replace("\n", "\r\n")
SAVED = {
    "crlf": WINDOWS.encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "mark": codecs.BOM_UTF8 + WINDOWS.encode(),
    "utf-16": WINDOWS.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + WINDOWS.encode("utf-16-be"),
    "utf-16 with no mark": WINDOWS.encode("utf-16-le"),
    "tabs": CLEAN.replace("    ", "\t").encode(),
    "two spaces": CLEAN.replace("    ", "  ").encode(),
    "no final newline": CLEAN.rstrip().encode(),
    "trailing spaces": CLEAN.replace("\n", " \t\n").encode(),
    "non-ascii comments": CLEAN.replace(":\n", ":  # größe “é” 注意 \u2028\n").encode(),
}


def meaning(rules):
    return [(r.name, r.doc, r.numerics, r.span.line, texts(r)) for r in rules]


def fault_of(text):
    with pytest.raises(rewrite.RuleError) as caught:
        rewrite.parse(text)
    return caught.value


def matching(expression):
    return f"rule r(x: T[*B]):\n    match: return {expression}\n    replace: return x\n"


@pytest.mark.parametrize("way", SAVED)
def test_a_file_means_the_same_however_it_is_saved(way, tmp_path):
    path = tmp_path / "saved.rules"
    path.write_bytes(SAVED[way])
    assert meaning(rewrite.load(path)) == meaning(rewrite.parse(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"the written', "“the written", "smart quote"),
        ('"""SiLU, written out."""', "“““SiLU”””", "smart quote"),
        ("        return gate", "\treturn gate", "tabs and spaces are mixed"),
        ("    require K > 0", "\trequire K > 0", "tabs and spaces are mixed"),
        ("        return gate", "      return gate", "not level with any block"),
        ("K > 0", "K\u00a0> 0", "no-break space"),
        ("-(-x)", "\u2212(-x)", "minus sign"),
    ],
)
def test_what_an_editor_slipped_in_is_named(old, new, cause):
    fault = fault_of(CLEAN.replace(old, new))
    assert cause in fault.message
    assert fault.line == CLEAN[: CLEAN.index(old)].count("\n") + 1


def test_a_legacy_encoding_is_named(tmp_path):
    path = tmp_path / "old.rules"
    path.write_bytes("\n# größe\n".encode("cp1252"))
    with pytest.raises(rewrite.RuleError, match=r"(?s)not valid UTF-8.*old.rules:2:5"):
        rewrite.load(path)


def test_size_is_limited():
    assert len(rewrite.parse("#" * MAX_CHARACTERS)) == 0
    assert fault_of("#" * (MAX_CHARACTERS + 1)).code == "too-large"


@pytest.mark.parametrize("form", ["relu({})", "({})", "-{}", "{} + x", "{}.relu()"])
def test_nesting_is_limited(form):
    def nested(depth):
        before, after = form.split("{}")
        return matching(before * depth + "relu(x)" + after * depth)

    assert len(rewrite.parse(nested(MAX_NESTING // 3))) == 1
    assert fault_of(nested(5_000)).code == "too-deep"


def test_a_long_chain_of_steps_is_not_nesting():
    steps = "        y = relu(y)\n" * 2_000
    text = (
        f"rule r(x):\n    match:\n        y = x\n{steps}        return y\n    replace: return x\n"
    )
    assert len(rewrite.parse(text)) == 1


def test_optional_steps_that_lead_nowhere_are_not_tried_in_every_combination():
    steps = "        maybe y = relu(y)\n" * 40
    text = f"rule r(x):\n    match:\n        y = sin(x)\n{steps}        return cos(y)\n"

    def model(x):
        x = x.sin().tanh() + x.sin()
        for _ in range(20):
            x = x.relu()
        return x.cos()

    rules = rewrite.parse(text + "    replace: return x\n")
    report = rewrite.optimize(model, (torch.ones(2),), rules=rules).report
    assert (report.applied, report.declined) == ((), ())  # no search ran into its limit


def test_imports_are_read_beside_the_file_and_cannot_go_round(tmp_path):
    (tmp_path / "parts.rules").write_text("pattern twice(x):\n    case x + x\n")
    (tmp_path / "mine.rules").write_text("from parts import twice\n" + matching("twice(x)"))
    assert rewrite.load(tmp_path / "mine.rules").names == ["r"]
    (tmp_path / "parts.rules").write_text("from mine import twice\n")
    with pytest.raises(rewrite.RuleError, match="importing itself"):
        rewrite.load(tmp_path / "mine.rules")


def test_imports_are_limited(tmp_path):
    for n in range(MAX_IMPORT_DEPTH + 1):
        (tmp_path / f"f{n}.rules").write_text(f"from f{n + 1} import p\n")
    with pytest.raises(rewrite.RuleError, match="imports may nest"):
        rewrite.load(tmp_path / "f0.rules")


@pytest.mark.parametrize(
    "call", ['__import__("os")', 'torch.load("x")', 'os.system("true")', "x.__class__"]
)
def test_rule_text_cannot_reach_python(call):
    assert re.fullmatch("unknown-(operator|attribute)", fault_of(matching(call)).code)


def test_an_error_has_its_place_and_every_fault():
    fault = fault_of(matching("sofmax(x, -1)") + matching("rleu(x)").replace("r(", "s("))
    assert (fault.file, fault.line, fault.column) == ("<string>", 2, 19)
    assert [d.hint for d in fault.diagnostics] == [
        "did you mean `softmax`?",
        "did you mean `relu`?",
    ]
