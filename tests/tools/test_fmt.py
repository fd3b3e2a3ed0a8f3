import os
import subprocess
import sys
from pathlib import Path

import pytest

from rewrite.dsl.formatter import format_source
from rewrite.dsl.source import from_text

MESSY = '''

# Header.
from builtin import scaled ,recast
pattern  twice( x,out s:Scalar=1 )->T[ ... ] :   # two ways
\tcase x+x
\tcase scaled( x , s )
\t  if s not   in [ -1,1 ]
\t# Nothing else.
@numerics( exact )
rule tidy(x:T[*B],
  s : Scalar):
  """ One line.

      Another.
  """
  match:


        # Why.
        y=twice(x,s)
        return mean(- y**2,[-1],keepdim = True)
  require s>0 else 'positive'
  replace : return fused.rms_norm(
     x, # the input
     eps = -s * -1,
       )'''

TIDY = '''# Header.
from builtin import scaled, recast

pattern twice(x, out s: Scalar = 1) -> T[...]:  # two ways
    case x + x
    case scaled(x, s)
        if s not in [-1, 1]
    # Nothing else.

@numerics(exact)
rule tidy(x: T[*B],
          s: Scalar):
    """One line.

    Another.
    """
    match:

        # Why.
        y = twice(x, s)
        return mean(-y ** 2, [-1], keepdim=True)
    require s > 0 else "positive"
    replace: return fused.rms_norm(
        x,  # the input
        eps=-s * -1,
    )
'''


@pytest.mark.parametrize("text", [MESSY, TIDY], ids=["messy", "tidy"])
def test_spacing_is_evened_out_and_comments_are_kept(text):
    assert format_source(from_text(text, "mine.rules")) == TIDY


def test_check_reports_and_writes_nothing(command, saved):
    path = saved(MESSY.encode())
    assert (command("fmt", "--check", ".").exit_code, path.read_text()) == (1, MESSY)
    assert (command("fmt", ".").exit_code, path.read_text()) == (0, TIDY)
    assert command("fmt", "--check", ".").exit_code == 0


def test_a_file_that_does_not_parse_is_left_and_the_others_are_formatted(command, saved):
    broken, good = saved("rule  f(:\n", "a.rules"), saved(MESSY.encode(), "b.rules")
    result = command("fmt", ".")
    assert (result.exit_code, "a.rules:1" in result.output) == (2, True)
    assert (broken.read_text(), good.read_text()) == ("rule  f(:\n", TIDY)


def test_a_failed_write_leaves_the_old_text_and_no_draft(command, saved, monkeypatch):
    def full(handle):
        raise OSError(28, "No space left on device")

    path = saved(MESSY.encode())
    monkeypatch.setattr(os, "fsync", full)
    assert command("fmt", path).exit_code == 2
    assert (path.read_text(), os.listdir()) == (MESSY, ["mine.rules"])


def test_a_link_stays_a_link_and_the_mode_is_kept(command, saved):
    path, link = saved(MESSY.encode()), Path("link.rules")
    path.chmod(0o640)
    link.symlink_to(path)
    command("fmt", link)
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, TIDY, 0o640)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
def test_encoding_mark_and_line_ends_are_kept(encoding, mark, command, saved):
    def windows(text):
        marked = mark or "\ufeff" * (encoding == "utf-32-le")
        return (marked + text.replace("\n", "\r\n")).encode(encoding)

    path = saved(windows(MESSY))
    assert command("fmt", path).exit_code == 0
    assert path.read_bytes() == windows(TIDY)


@pytest.mark.parametrize("args", [["fmt", "mine.rules"], ["--help"], ["verify", "--help"]])
def test_formatting_and_help_do_not_import_torch(args, saved):
    saved(MESSY.encode())
    line = [sys.executable, "-X", "importtime", "-m", "rewrite", *args]
    log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    imported = {entry.rpartition("|")[2].strip() for entry in log.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_the_pre_commit_hooks_run_commands_that_exist(command, saved):
    hooks = (Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text()
    entries = [line.split()[2:] for line in hooks.splitlines() if "entry: rewrite" in line]
    saved("# Nothing yet.\n")
    assert [command(*entry, "mine.rules").exit_code for entry in entries] == [0, 0]
