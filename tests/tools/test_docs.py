"""The examples in the pages for rule authors, run as a reader would run them."""

import importlib
import inspect
import itertools
import re
import shlex
import sys
from pathlib import Path

import pytest

import rewrite
from rewrite.compiler.builtins import operators
from rewrite.compiler.builtins.record import function_names
from rewrite.dsl import parser, source
from rewrite.engine import driver
from rewrite.engine.graph import constants
from rewrite.engine.match import equality, search
from rewrite.engine.match.steps import siblings
from rewrite.patterns import loader
from rewrite.tools.lint import checks, codes  # noqa: F401  (importing the checks lists their codes)

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"^```(\w+)(?: title=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(
    "page",
    [
        "tutorial",
        "language",
        "lint",
        "tools",
        "architecture",
        "debugging",
        "packaging",
        "testing",
        "profile",
    ],
)
def test_examples_run_and_print_what_the_page_shows(page, command, saved, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    blocks = BLOCK.findall((DOCS / f"{page}.md").read_text("utf-8"))
    assert blocks
    written = {}  # by a command, to the file that the page shows next
    for language, title, text in blocks:
        if title:
            assert written.pop(title, text) == text
            saved(text, title)
            monkeypatch.delitem(sys.modules, title.removesuffix(".py"), raising=False)
            importlib.invalidate_caches()
        elif language == "python":
            exec(compile(text, f"{page}.md", "exec"), names := {})
            for test in (names[name] for name in names if name.startswith("test_")):
                marks = [m for m in getattr(test, "pytestmark", ()) if m.name == "parametrize"]
                for args in itertools.product(*(mark.args[1] for mark in marks)):
                    test(*args)
        elif language == "rules":
            path = saved(text, "example.rules")
            for tool in (["fmt", "--check"], ["lint"]):
                result = command(*tool, path)
                assert result.exit_code == 0, result.output
            rewrite.verify(path, examples=40)
        elif language == "console":
            for session in text.split("$ rewrite ")[1:]:
                line, _, shown = session.partition("\n")
                line, _, file = line.partition(" > ")
                printed = command(*shlex.split(line)).stdout
                if file:
                    written[file], printed = printed, ""
                pattern = ".*".join(map(re.escape, shown.split("...")))
                assert re.fullmatch(pattern, printed, re.DOTALL), f"{line}\n{printed}"
    sys.modules.pop("model", None)
    assert not written


def test_the_lint_page_lists_every_code():
    listed = re.findall(r"^\| `([a-z][a-z-]+)` \|", (DOCS / "lint.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted([*codes.FAULTS, *codes.CHECKS])


def test_the_reference_has_every_function_and_the_true_limits():
    page = (DOCS / "language.md").read_text("utf-8")
    assert [name for name in function_names() if f"`{name}(" not in page] == []
    limits = {
        "Characters": source.MAX_CHARACTERS,
        "Nesting": parser.MAX_NESTING,
        "Depth of imports": loader.MAX_IMPORT_DEPTH,
        "Backtracking": search.MAX_STEPS,
        "Matches that": driver.MAX_MATCHES,
        "Places tried": siblings.MAX_CANDIDATES,
        "Calls compared": equality.MAX_COMPARED,
        "Items in a list": operators.MAX_ITEMS,
        "Megabytes": constants.MAX_READ_BYTES >> 20,
        "Rewrites in a row": driver.MAX_GENERATIONS,
    }
    for row, limit in limits.items():
        assert re.search(rf"^\| {row}.*\| {limit:,} \|$", page, re.M)


@pytest.mark.parametrize("name", rewrite.__all__)
def test_the_api_page_has_every_name_with_its_true_signature(name):
    shown = name
    if name.islower():
        params = inspect.signature(getattr(rewrite, name)).parameters.values()
        shown += f"({', '.join(str(p.replace(annotation=p.empty)) for p in params)})"
    assert f"`{shown}`" in (DOCS / "api.md").read_text("utf-8")


def test_every_link_between_the_pages_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    broken = [
        (page.name, path, anchor)
        for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
        for target in [page.parent / path if path else page]
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_each_recipe_is_its_example_file():
    blocks = BLOCK.findall((DOCS / "recipes.md").read_text("utf-8"))
    recipes = {title: text for _, title, text in blocks if title}
    folder = DOCS.parent / "examples" / "passes"
    assert recipes and recipes == {name: (folder / name).read_text("utf-8") for name in recipes}
