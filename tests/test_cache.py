"""Where the cache lies, and which files it may touch."""

import os

import pytest

from rewrite import cache, files


@pytest.mark.parametrize("name", ["model.safetensors", "0123456789abcdef" * 2, "my.rewrite-cache"])
def test_a_user_s_file_neither_counts_nor_goes(name, monkeypatch, tmp_path):
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    (tmp_path / "built" / "folder").mkdir(parents=True)
    (mine := tmp_path / "built" / name).write_bytes(bytes(2000))
    for number in range(20):
        cache.store(str(number), bytes(150))
    assert mine.read_bytes() == bytes(2000) and cache.load("19")
    assert len(os.listdir(mine.parent)) == 2 + 5


def test_nothing_is_written_through_a_link(monkeypatch, tmp_path):
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    cache.store("key", {"library": 1.0})
    (entry,) = tmp_path.glob("*/*")
    (mine := tmp_path / "mine").write_text("mine")
    entry.unlink()
    entry.symlink_to(mine)
    cache.store("key", {"library": 2.0})
    assert mine.read_text() == "mine" and not cache.load("key")


def test_the_working_directory_is_never_taken_for_a_home(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REWRITE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache.directory() == tmp_path / "home" / ".cache" / "rewrite"
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as with no home
    cache.store("key", {"library": 1.0})
    assert not cache.load("key") and not os.listdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "rewrite"


def test_the_source_hash_covers_kernels_behind_a_link(monkeypatch, tmp_path):
    for folder in ("rewrite", "kernels"):
        (tmp_path / folder).mkdir()
    (tmp_path / "rewrite" / "kernels").symlink_to(tmp_path / "kernels")
    monkeypatch.setattr(files, "__file__", str(tmp_path / "rewrite" / "files.py"))
    before = files.source_hash.__wrapped__()
    (tmp_path / "kernels" / "norms.py").write_text("changed")
    assert files.source_hash.__wrapped__() != before
