"""Where rule files are: under a folder, beside the importing file, or in an installed package."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

_PACKAGE = "pkg:"


def files_at(path: Path) -> list[Path]:
    """The files that a caller's path stands for, in order. If there is none, an `OSError`."""
    if str(path).startswith(_PACKAGE) and not path.exists():
        places = _installed(str(path).removeprefix(_PACKAGE).split("."))
        found = (p for place in places for p in (place.with_suffix(".rules"), place) if p.exists())
        if not (installed := next(found, None)):
            raise FileNotFoundError(errno.ENOENT, "No installed package has these rules", str(path))
        path = installed
    if not path.is_dir():
        path.stat()
        return [path]
    if not (files := sorted(_under(path))):
        raise FileNotFoundError(errno.ENOENT, "This folder holds no .rules file", str(path))
    return files


def imported_path(folder: Path, module: Sequence[str]) -> Path:
    """The file that an import means. One beside the importing file comes first."""
    beside = folder.joinpath(*module).with_suffix(".rules")
    if len(module) < 2 or os.path.exists(beside):
        return beside
    return next(
        filter(os.path.exists, (p.with_suffix(".rules") for p in _installed(module))), beside
    )


def _installed(module: Sequence[str]) -> list[Path]:
    """`find_spec` would import the parents of a dotted name, so it gets only the first part."""
    with contextlib.suppress(ImportError, ValueError):
        if all(map(str.isidentifier, module)) and (spec := importlib.util.find_spec(module[0])):
            return [Path(root, *module[1:]) for root in spec.submodule_search_locations or ()]
    return []


def _under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        visible = (name for name in names if not name.startswith("."))
        yield from (Path(parent, name) for name in visible if name.endswith(".rules"))
