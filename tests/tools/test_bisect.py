"""`rewrite bisect`, and the options that number, stop and skip rewrites."""

import sys

import pytest

MODEL = """
import torch

def build():
    layers = torch.nn.ReLU(), torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.ReLU()
    return torch.nn.Sequential(*layers, torch.nn.Tanh()), (torch.randn(8, 4),)

def yes(size):
    return size == 4
"""
RIGHT = "rule right(x):\n    match: return relu(x)\n    replace: return clamp(x, min=0)\n"
WRONG = """\
param wanted: Function

rule wrong(x: T[_, N]):
    match: return tanh(x)
    require wanted(N)
    replace: return sin(x)
"""
BOTH = "--rules", "right.rules", "--then", "wrong.rules", "--param", "wanted=chain:yes"


@pytest.fixture(autouse=True)
def files(saved, monkeypatch, tmp_path):
    for text, name in ((MODEL, "chain.py"), (RIGHT, "right.rules"), (WRONG, "wrong.rules")):
        saved(text, name)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("chain", None)


@pytest.mark.parametrize(
    "more, status, text",
    [
        ([], 1, "rewrite 3 of 4 is the first to change the result:\n  the rule `wrong` at 4"),
        (["--skip", 3], 1, "rewrite 4 of 4"),
        (["--skip", 3, "--skip", 4], 0, "no rewrite changes"),
        (["--tolerance", 10], 0, "no rewrite changes"),
    ],
)
def test_it_names_the_first_rewrite_that_changes_the_result(command, more, status, text):
    result = command("bisect", "chain:build", *BOTH, *more)
    assert result.exit_code == status and text in result.output, result.output


def test_apply_and_explain_stop_and_skip(command):
    listed = command("explain", "chain:build", *BOTH, "--list", "--skip", 1, "--stop-after", 3)
    assert [line.split(" at ")[0] for line in listed.stdout.splitlines()] == [
        "rewrite 2: `right`",
        "rewrite 3: `wrong`",
    ]
    assert command("apply", "chain:build", "-o", "a.pt2", *BOTH, "--stop-after", 2).exit_code == 0


def test_only_the_commands_that_run_rules_need_their_functions(command):
    assert command("fmt", "--check", ".").exit_code == 0
    assert command("lint", "wrong.rules").exit_code == 0
    assert command("lint", "wrong.rules", *BOTH[-2:]).exit_code == 0 and "chain" not in sys.modules
    for more, text in (([], "is not given"), (["--param", "wanted=chain:no"], "AttributeError")):
        result = command("bisect", "chain:build", "--rules", ".", *more)
        assert result.exit_code == 2 and text in result.output


def test_lint_finds_one_name_in_two_files(command, saved):
    saved(RIGHT.replace("relu(x)", "relu(relu(x))"), "again.rules")
    assert "error[duplicate-name]" in command("lint", "again.rules", "right.rules").output
