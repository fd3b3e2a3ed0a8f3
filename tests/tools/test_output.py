"""A command that fails, or is stopped, loses nothing and leaves nothing behind."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rewrite.frontends.io import archive

resource = pytest.importorskip("resource")

RULES = (
    "from parts import twice\nrule r(x):\n    match: return twice(x)\n    replace: return x * 2\n"
)
FACTORY = "import torch\ndef build():\n    return torch.nn.ReLU(), torch.ones(2)\n"
STOPPED = """
import pathlib, signal, sys
from rewrite.commands.common import output
number = getattr(signal, sys.argv[1])
signal.signal(number, getattr(signal, sys.argv[2]))
with output.replacing(pathlib.Path("out")) as draft:
    draft.write_text("new")
    signal.raise_signal(number)
"""


@pytest.fixture
def program():
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU())
    return torch.export.export(model, (torch.ones(2, 256),))


@pytest.fixture
def inputs(saved, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    saved(RULES)
    saved("from deeper import unused\npattern twice(x):\n    case x + x\n", "parts.rules")
    saved("pattern unused(x):\n    case -x\n", "deeper.rules")
    saved(FACTORY, "a_factory.py")
    saved("", "some_ops.py")
    yield "a_factory:build", "--rules", "mine.rules", "--import", "some_ops"
    for name in ("a_factory", "some_ops"):
        sys.modules.pop(name, None)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", ["mine.rules", "deeper.rules", "a_factory.py", "some_ops.py"])
@pytest.mark.parametrize(("tool", "option"), [("apply", "-o"), ("explain", "--svg")])
def test_an_output_never_takes_the_place_of_an_input(tool, option, name, link, inputs, command):
    if link:
        link(name, "alias")
    before = contents()
    result = command(tool, *inputs, option, "alias" if link else name)
    assert result.exit_code == 2 and "would overwrite" in result.stderr
    assert contents() == before


@pytest.mark.parametrize(("tool", "option"), [("apply", "-o"), ("explain", "--svg")])
def test_an_earlier_output_is_replaced(tool, option, inputs, command, saved):
    old = saved("old", "out")
    assert command(tool, *inputs, option, old).exit_code == 0
    assert old.read_bytes() != b"old"


def test_a_drawing_that_cannot_be_written_keeps_the_old_one(inputs, command, saved, monkeypatch):
    def full(handle):
        raise OSError(28, "No space left on device")

    saved("old", "out.svg")
    before = contents()
    monkeypatch.setattr(os, "fsync", full)
    result = command("explain", *inputs, "--svg", "out.svg")
    assert result.stderr == "error: out.svg cannot be written: No space left on device\n"
    assert (result.exit_code, contents()) == (2, before)


@pytest.mark.parametrize(
    "args", [["apply", "in.pt2", "-o", "in.pt2"], ["fmt", "mine.rules"]], ids=lambda args: args[0]
)
def test_a_write_that_the_system_refuses_gets_one_line(args, program, saved):
    saved("rule  r(x):\n  match: return -x\n  replace: return x\n" + "# filler\n" * 2000)
    torch.export.save(program, "in.pt2")
    before = contents()
    done = subprocess.run(
        [sys.executable, "-B", "-m", "rewrite", *args],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and done.stderr.endswith("File too large\n")
    assert "Traceback" not in done.stderr and contents() == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "args",
    [["fmt", "--check", "mine.rules"], ["apply", "in.pt2", "-o", "out.pt2"]],
    ids=lambda args: args[0],
)
def test_a_full_standard_output_gets_one_line(args, program, saved):
    saved("rule  r(x):\n  match: return -x\n  replace: return x\n")
    torch.export.save(program, "in.pt2")
    with open("/dev/full", "w") as full:
        line = [sys.executable, "-m", "rewrite", *args]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
    said = re.sub(r".* \(\d+ s\)\n", "", done.stderr)  # progress, on a slow machine
    assert (done.returncode, said) == (2, "error: No space left on device\n")


@pytest.mark.parametrize(
    ("name", "handler"),
    [("SIGTERM", "SIG_DFL"), ("SIGHUP", "SIG_DFL"), ("SIGINT", "default_int_handler")],
)
def test_a_signal_leaves_the_old_file_and_no_draft(name, handler, saved):
    saved("old", "out")
    done = subprocess.run([sys.executable, "-c", STOPPED, name, handler], capture_output=True)
    assert (done.returncode, contents()) == (-getattr(signal, name), {"out": b"old"})


def test_a_signal_that_is_ignored_stays_ignored(saved):
    saved("old", "out")
    subprocess.run([sys.executable, "-c", STOPPED, "SIGHUP", "SIG_IGN"], check=True)
    assert contents() == {"out": b"new"}


def test_ctrl_c_inside_the_writer_is_raised_after_it(program, tmp_path, monkeypatch):
    write = archive._PatientFile.write

    def interrupted(file, data):
        signal.raise_signal(signal.SIGINT)
        return write(file, data)

    monkeypatch.setattr(archive._PatientFile, "write", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            archive.save(program, tmp_path / "out.pt2", {})
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
