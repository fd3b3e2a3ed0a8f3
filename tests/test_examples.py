"""The examples in the docstrings of the public functions."""

import doctest

import pytest

import rewrite


@pytest.mark.parametrize("name", [name for name in rewrite.__all__ if name.islower()])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = doctest.DocTestFinder().find(getattr(rewrite, name), globs={})
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
