import textwrap

import pytest
from typer.testing import CliRunner

from rewrite.cli import app


@pytest.fixture
def command():
    def run(*args):
        return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)

    return run


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Save text under a name, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def save(text, name="mine.rules"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    return save
