"""Timings of kernels on disk: one small file for each class of calls.

A cache that cannot be read or written only costs another tuning.
"""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from rewrite import cache
from rewrite.files import source_hash


def versions(compiler: ModuleType) -> str:
    """Changes with PyTorch, a kernel's compiler, and the source of any kernel or operator."""
    code = source_hash("kernels", "replacements")
    return f"torch {torch.__version__}, {compiler.__name__} {compiler.__version__}, code {code}"


def _path(key: str) -> Path:
    return cache.path_of("kernels", key, ".json")


def load(key: str) -> dict[str, float]:
    """The seconds that each candidate took, or nothing if `key` has not been tuned."""
    try:
        seconds = json.loads(_path(key).read_text())["seconds"]
        return {name: float(time) for name, time in seconds.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def store(key: str, seconds: dict[str, float]) -> None:
    with suppress(OSError):
        cache.write(_path(key), json.dumps({"key": key, "seconds": seconds}, indent=1).encode())
