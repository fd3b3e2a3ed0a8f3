"""The package as a user gets it: built, installed elsewhere, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

SCRIPT = """
import importlib.util, pathlib, sys
import pygments.lexers, transformers
import rewrite
from rewrite.cli import app
assert pathlib.Path(rewrite.__file__).is_relative_to(sys.argv[1])
assert (pathlib.Path(rewrite.__file__).parent / "kernels/gpu/device/attention.py").is_file()
assert not (pathlib.Path(sys.argv[1]) / "kernels").exists()
assert pygments.lexers.get_lexer_for_filename("mine.rules").name == "Rewrite rules"
app(["demo", "--frames", "32", "--runs", "1"])
"""


def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests", "editors")
    shutil.copytree(ROOT, source, symlinks=True, ignore=skipped)
    install = ["pip", "install", "--quiet", "--no-deps", "--target", site, source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    shutil.rmtree(source)
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, site],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "speed-up" in run.stdout and "4 x attention   native" in run.stdout


def test_kernels_is_no_package_at_the_top():
    """transformers imports another package of that name, which this one would hide."""
    assert (ROOT / "kernels").is_dir() and not (ROOT / "kernels/__init__.py").exists()


def test_kernels_know_nothing_of_the_rest_but_the_cache_on_disk():
    imports = [
        line.split()[1]
        for path in (ROOT / "kernels").rglob("*.py")
        for line in path.read_text().splitlines()
        if line.strip().startswith(("from rewrite", "import rewrite"))
    ]
    others = {name for name in imports if not name.startswith("rewrite.kernels")}
    assert others == {"rewrite.cache", "rewrite.files", "rewrite.gc_pause"}


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", ["values", "closeness", "kernels.strides", "kernels.launch"])
def test_a_module_that_the_operators_need_can_be_the_first_to_import_torch(name):
    """Importing torch registers the operators, which would meet that module half-imported."""
    script = f"import rewrite.{name}, torch; torch.ops.rewrite.rms_norm"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_installing_never_replaces_the_triton_that_pytorch_brought():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [*project["dependencies"], *extras["dev"], *extras["hf"]]
    assert not any("triton" in name for name in wanted) and "triton" in extras["triton"][0]


def test_no_folder_has_more_than_13_modules():
    paths = [path for top in ("rewrite", "kernels") for path in (ROOT / top).rglob("[!_]*.py")]
    counts = Counter(path.parent for path in paths)
    assert counts and {folder: n for folder, n in counts.items() if n > 13} == {}
