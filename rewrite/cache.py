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

from rewrite.files import Draft

MOST_BYTES = 256 << 20
"""Beyond this, the entries that have gone unused the longest are deleted."""
_SEAL = 32


def directory() -> Path:
    if chosen := os.environ.get("REWRITE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rewrite"


def load(key: str) -> Any:
    """What was stored under `key`, or None."""
    path = _path(key)
    with suppress(OSError):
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
    if len(data) > MOST_BYTES // 4:
        return
    # Processes that share the directory must never read half a file.
    with suppress(OSError), closing(Draft(_path(key))) as draft:
        draft.target.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft.create()
        draft.path.write_bytes(_seal(key, data) + data)
        draft.commit()
        _trim(draft.target.parent)


def _path(key: str) -> Path:
    return directory() / "built" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _seal(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _trim(folder: Path) -> None:
    room = MOST_BYTES
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        room -= entry.stat().st_size
        if room < 0:
            Path(entry).unlink(missing_ok=True)
