"""What one process has worked out, kept on disk for the next.

An entry that is damaged, or cannot be read or written, only costs that work again.
"""

from __future__ import annotations

import hashlib
import os
import pickle
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rewrite.files import AtomicWrite

MAX_BYTES = 256 << 20
"""Beyond this, the entries that have gone unused the longest are deleted."""
_SEAL = 32
_SUFFIX = ".rewrite-cache"


def directory() -> Path:
    """Raises `OSError` if the user has no home."""
    if chosen := os.environ.get("REWRITE_CACHE_DIR"):
        return Path(chosen)
    # A relative path would put pickles under whatever the working directory is.
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "rewrite")
    raise FileNotFoundError("there is no home directory to keep a cache in")


def _path_of(key: str) -> Path:
    return directory() / "built" / (hashlib.sha256(key.encode()).hexdigest()[:32] + _SUFFIX)


def _write(path: Path, data: bytes) -> None:
    """In one step, since processes that share the directory must never read half a file."""
    if path.is_symlink():  # it leads to a file that is not the cache's
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with closing(AtomicWrite(path)) as draft:
        draft.create()
        draft.path.write_bytes(data)
        draft.commit()


def load(key: str) -> Any:
    """What was stored under `key`, or None."""
    with suppress(OSError):
        path = _path_of(key)
        data = path.read_bytes()
        if data[:_SEAL] == _seal(key, data[_SEAL:]):
            with suppress(OSError):  # the directory may be read-only
                os.utime(path)
            return pickle.loads(data[_SEAL:])
    return None


def store(key: str, value: Any) -> None:
    """`key` must hold all that `value` depends on, the version of the code that reads it too."""
    try:
        data = pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return
    if len(data) > MAX_BYTES // 4:
        return
    with suppress(OSError):
        _write(path := _path_of(key), _seal(key, data) + data)
        _trim(path.parent)


def _seal(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _trim(folder: Path) -> None:
    """The folder may hold a user's files too. Those neither count nor go."""
    own = (path for path in folder.glob("[0-9a-f]" * 32 + _SUFFIX) if not path.is_symlink())
    room = MAX_BYTES
    for path in sorted(own, key=lambda path: -path.stat().st_mtime):
        room -= path.stat().st_size
        if room < 0:
            path.unlink(missing_ok=True)
