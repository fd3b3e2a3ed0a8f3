"""The `apply` command, and the sources that it takes."""

import sys
import threading
import zipfile

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

from rewrite.cli import app
from rewrite.commands.common import progress
from rewrite.frontends.check import compare
from rewrite.frontends.io import examples
from tests.frontends.io.test_saved import Counting
from tests.frontends.support import RELU_TO_TANH, Block, ConvNet, attend, tokens

FACTORIES = """
import torch
from tests.frontends.support import Block, attend, tokens

def block():
    return Block(), (tokens(),), None, ({1: torch.export.Dim.DYNAMIC},)

def program():
    return torch.export.export(Block(), (tokens(),))

def only_a_model():
    return Block()

def broken():
    raise KeyError("weights")

class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def branching():
    return Branching(), torch.ones(3)

def function():
    return attend, (*[tokens()] * 3, 0.5)

def keywords():
    return Block(), None, {"x": tokens()}

def computed_input():
    return Block(), (Block()(tokens()),)

def exits():
    raise SystemExit(0)

def meta():
    return torch.nn.ReLU(), torch.ones(3, device="meta")

instance = Block()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "factories.py").write_text(FACTORIES)
    yield tmp_path
    sys.modules.pop("factories", None)
    assert not list(tmp_path.glob(".*.part"))


def apply(*args, output="out.pt2"):
    return CliRunner().invoke(app, ["apply", *args, "-o", output], catch_exceptions=False)


def saved(model, x, **options):
    torch.export.save(torch.export.export(model, (x,)), "in.pt2", **options)


def assert_refused(result, folder, words):
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and words in line
    assert not (folder / "out.pt2").exists()


@pytest.mark.parametrize("flags", [[], ["--freeze"]])
def test_it_reports_checks_and_writes(flags):
    model, x = Block(), tokens()
    saved(model, x, extra_files={"labels.txt": "cat"})
    result = apply("in.pt2", *flags)
    assert result.exit_code == 0
    assert "attention" in result.stdout and "outputs agree" in result.stdout
    extra = {"labels.txt": ""}
    program = torch.export.load("out.pt2", extra_files=extra)
    assert extra == {"labels.txt": "cat"}
    assert ("no_gradient" in str(program.graph)) == bool(flags)
    assert_close(program.module()(x), model(x))


def test_the_check_leaves_no_trace_in_the_buffers():
    saved(Counting(), tokens())
    assert apply("in.pt2", "--freeze").exit_code == 0
    assert not torch.export.load("out.pt2").state_dict["level"].any()


def test_the_check_repeats_random_draws():
    saved(nn.Sequential(Block(), nn.Dropout()), tokens())
    assert "outputs agree" in apply("in.pt2").stdout


def test_a_wrong_rule_fails_the_check_and_keeps_the_old_file(folder):
    saved(ConvNet(), torch.randn(1, 3, 6, 6))
    (folder / "wrong.rules").write_text(RELU_TO_TANH)
    (folder / "out.pt2").write_text("old")
    result = apply("in.pt2", "--rules", "wrong.rules")
    assert result.exit_code == 1 and "output differs" in result.stderr
    assert (folder / "out.pt2").read_text() == "old"
    for flags in (["--no-check"], ["--tolerance", "100"]):
        assert apply("in.pt2", "--rules", "wrong.rules", *flags).exit_code == 0
        assert "tanh" in str(torch.export.load("out.pt2").graph)


def test_rule_files_replace_the_built_in_rules_unless_those_are_named(folder):
    saved(Block(), tokens())
    (folder / "wrong.rules").write_text(RELU_TO_TANH)
    assert "no rule fired" in apply("in.pt2", "--rules", "wrong.rules").stdout
    assert "attention" in apply("in.pt2", "--rules", "wrong.rules", "--rules", "builtin").stdout


def test_bad_rule_files_are_refused(folder):
    saved(nn.ReLU(), tokens())
    assert_refused(apply("in.pt2", "--rules", "none.rules"), folder, "none.rules: No such file")
    (folder / "bad.rules").write_text(RELU_TO_TANH.replace("tanh", "tanhh"))
    result = apply("in.pt2", "--rules", "bad.rules")
    assert result.exit_code == 2 and "bad.rules:4" in result.stderr


def flip_a_weight(path):
    with zipfile.ZipFile(path) as archive:
        weight = archive.read(next(n for n in archive.namelist() if n.endswith("weight_0")))
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))


def edit_the_graph(old, new):
    def edit(path):
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data.replace(old, new) if "models/" in name else data)

    return edit


DAMAGE = {
    "missing": (lambda path: path.unlink(), "No such file"),
    "folder": (lambda path: (path.unlink(), path.mkdir()), "Is a directory"),
    "empty": (lambda path: path.write_bytes(b""), "not a program"),
    "text": (lambda path: path.write_text("hello"), "not a program"),
    "checkpoint": (lambda path: torch.save({"w": torch.ones(2)}, path), "not a program"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:2000]), "truncated"),
    "changed weight": (flip_a_weight, "damaged"),
    "broken graph": (edit_the_graph(b"{", b"["), "cannot load it"),
    "foreign operator": (edit_the_graph(b"aten.linear", b"theirs.linear"), "theirs.linear"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_file_gets_one_line(kind, folder, capfd):
    damage, words = DAMAGE[kind]
    saved(nn.Linear(4, 4), torch.ones(4))
    damage(folder / "in.pt2")
    assert_refused(apply("in.pt2"), folder, words)
    assert capfd.readouterr().err == ""


def test_modules_that_register_operators_are_imported_first(folder):
    saved(nn.ReLU(), tokens())
    assert apply("in.pt2", "--import", "factories").exit_code == 0
    assert "factories" in sys.modules


def test_a_program_without_example_inputs_needs_no_check(folder):
    program = torch.export.export(nn.ReLU(), (tokens(),))
    program.example_inputs = None
    torch.export.save(program, "in.pt2")
    assert_refused(apply("in.pt2"), folder, "--no-check")
    assert apply("in.pt2", "--no-check").exit_code == 0


def test_a_bad_output_path_is_refused_before_the_work(folder):
    assert_refused(apply("factories:broken", output="no/out.pt2"), folder, "cannot be written")
    assert_refused(apply("factories:broken", output="."), folder, "is not a file")
    assert_refused(apply("factories:broken", output="/"), folder, "is not a file")
    assert_refused(apply("factories:broken", output="x" * 300), folder, "too long")
    (folder / "loop").symlink_to("loop")
    assert_refused(apply("factories:broken", output="loop"), folder, "is not a file")


def test_a_failed_save_keeps_the_old_file(folder, monkeypatch):
    def full_disk(program, file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    saved(nn.ReLU(), tokens())
    before = (folder / "in.pt2").read_bytes()
    monkeypatch.setattr(torch.export, "save", full_disk)
    assert_refused(apply("in.pt2", output="in.pt2"), folder, "No space left")
    assert (folder / "in.pt2").read_bytes() == before


@pytest.mark.parametrize(("name", "symbols"), [("block", 1), ("program", 0)])
def test_a_factory_in_the_working_directory(name, symbols):
    assert "attention" in apply(f"factories:{name}").stdout
    assert len(torch.export.load("out.pt2").range_constraints) == symbols


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("nowhere:make", "cannot import nowhere"),
        ("factories:nothing", "has no `nothing`"),
        ("factories:instance", "is not a function"),
        ("factories:only_a_model", "returned Block"),
        ("factories:broken", "raised KeyError"),
        ("factories:exits", "raised SystemExit"),
        ("factories:meta", "no values to compare"),
        ("factories.py:block", "as in factories:block"),
        ("./factories.py:block", "as in factories:block"),
    ],
)
def test_a_bad_factory_gets_one_line(source, words, folder):
    assert_refused(apply(source), folder, words)


@pytest.mark.parametrize("name", ["keywords", "computed_input"])
def test_a_factory_may_return_any_inputs_that_optimize_takes(name):
    result = apply(f"factories:{name}")
    assert result.exit_code == 0 and "attention" in result.stdout


def test_a_factory_may_return_a_function_and_repeat_a_tensor():
    assert "attention" in apply("factories:function").stdout
    inputs = tokens(), tokens(), tokens(), 0.5
    assert_close(torch.export.load("out.pt2").module()(*inputs), attend(*inputs))


@pytest.mark.parametrize("args", [["script:build"], ["factories:block", "--import", "script"]])
def test_a_module_that_exits_as_it_is_imported_is_no_success(args, folder):
    (folder / "script.py").write_text("raise SystemExit(0)")
    assert_refused(apply(*args), folder, "cannot import script: SystemExit")


def test_the_other_programs_of_a_package_are_not_lost(folder):
    from torch.export.pt2_archive._package import package_pt2

    program = torch.export.export(nn.ReLU(), (tokens(),))
    package_pt2("in.pt2", exported_programs={"model": program, "decoder": program})
    before = (folder / "in.pt2").read_bytes()
    assert_refused(apply("in.pt2", output="in.pt2"), folder, "also holds decoder")
    assert (folder / "in.pt2").read_bytes() == before
    result = apply("in.pt2")
    assert result.exit_code == 0 and "will not hold decoder" in result.stderr


def test_a_drawing_never_takes_the_place_of_the_model(folder):
    (folder / "in.pt2").write_text("model")
    result = CliRunner().invoke(app, ["explain", "in.pt2", "--svg", "./in.pt2"])
    assert_refused(result, folder, "would overwrite the model")


def test_a_model_that_does_not_export_is_sent_to_torch_compile(folder):
    result = apply("factories:branching")
    for words in ("Branching does not export", "data-dependent", 'backend="rewrite"'):
        assert_refused(result, folder, words)


def test_long_work_is_announced(monkeypatch):
    lines, printed = [], threading.Event()

    def note(_, line):
        if "second" in line:
            lines.append(line)
            printed.set()

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    monkeypatch.setattr(progress.Console, "is_terminal", False)
    monkeypatch.setattr(progress.Console, "print", note)
    with progress.progress("first") as say:
        say("second")
        printed.wait(60)
    assert lines[0].startswith("second (")


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("got", "want", "size"),
    [
        ([1.0, NAN, -INF], [1.0, NAN, -INF], 0),
        ([1.0, 2.0], [1.0, NAN], INF),
        ([1.0, NAN], [1.0, 2.0], INF),
        ([INF], [-INF], INF),
        ([1, 2], [1, 3], INF),
        ([1.0], [[1.0]], INF),
        ([2.0, 1.0, -1e9], [1.0, 1.0, -1e9], 0.5),
        ([0.25], [0.0], 0.25),
    ],
)
def test_the_size_of_a_difference(got, want, size):
    sides = ({"output": torch.tensor(values)} for values in (got, want))
    assert examples.largest_difference(*sides).size == size


def test_the_narrowest_dtype_sets_the_tolerance():
    class Narrow(nn.Module):
        def forward(self, x):
            return x.half().relu().float()

    assert compare.tolerance_for(torch.export.export(Narrow(), (tokens(),)).graph_module) == 3e-2


def test_a_portable_file_has_no_fused_operator():
    model, x = Block(), tokens()
    saved(model, x)
    result = apply("in.pt2", "--freeze", "--portable")
    assert result.exit_code == 0 and "attention" in result.stdout
    program = torch.export.load("out.pt2")
    assert not [node for node in program.graph.nodes if str(node.target).startswith("rewrite.")]
    assert_close(program.module()(x), model(x))
