"""Timings of kernels on disk: one small file for each class of calls.

A cache that cannot be read or written only costs another tuning.
"""

from __future__ import annotations

import hashlib
import json
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path


def directory() -> Path:
    if chosen := os.environ.get("REWRITE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rewrite"


@cache
def code_hash() -> str:
    """Stands for the source of every kernel and operator, so that a change makes timings stale."""
    package = Path(__file__).parents[2]
    paths = sorted(
        path for name in ("kernels", "replacements") for path in (package / name).rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def _path(key: str) -> Path:
    return directory() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def load(key: str) -> dict[str, float]:
    """The seconds that each candidate took, or nothing if `key` has not been tuned."""
    try:
        seconds = json.loads(_path(key).read_text())["seconds"]
        return {name: float(time) for name, time in seconds.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def store(key: str, seconds: dict[str, float]) -> None:
    path = _path(key)
    # Renamed into place, so that processes which share the directory never read half a file.
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.tmp")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"key": key, "seconds": seconds}, indent=1))
        draft.replace(path)
