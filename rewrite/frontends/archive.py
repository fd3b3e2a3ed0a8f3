"""Read and write `.pt2` files."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram

import rewrite.replacements  # noqa: F401  (a saved program may call the fused operators)
from rewrite.engine.values import first_line

_PROGRAM = re.compile(r"([^/]*/)?models/model\.json|serialized_exported_program\.json")
_EXTRA = re.compile(r"[^/]*/extra/(.+)")
_OTHER = re.compile(r"[^/]*/(?:models/(?!model\.json)([^/]+)\.json|data/(aotinductor/[^/]+)/.+)")
_UNKNOWN_OPERATOR = re.compile(r"failed to resolve (\S+) to an operator")


class ArchiveError(Exception):
    """A file is not a program that can be loaded, or a program cannot be saved."""


def load(path: Path) -> ExportedProgram:
    _check(path)
    # PyTorch logs the real error, with a traceback, and raises one that says "see above".
    with _logged_errors("torch.export") as logged, path.open("rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            raise ArchiveError(_reason(logged[0] if logged else error)) from error


def extra_files(path: Path) -> dict[str, str]:
    """The texts that were saved beside a program."""
    with zipfile.ZipFile(path) as archive:
        found = filter(None, map(_EXTRA.fullmatch, archive.namelist()))
        return {name[1]: archive.read(name[0]).decode() for name in found}


def other_models(path: Path) -> list[str]:
    """The programs and compiled models that a package holds beside the one that is loaded."""
    with zipfile.ZipFile(path) as archive:
        found = filter(None, map(_OTHER.fullmatch, archive.namelist()))
        return sorted({name[1] or name[2] for name in found})


def save(program: ExportedProgram, path: Path, extra: dict[str, str]) -> None:
    try:
        with path.open("wb") as file:
            torch.export.save(program, file, extra_files=extra)
            file.flush()
            os.fsync(file.fileno())
    except Exception as error:
        raise ArchiveError(f"cannot be saved: {first_line(_root(error))}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file that takes the place of `path`, in one step, if the block succeeds."""
    path = Path(os.path.realpath(path))
    draft = path.parent / f".{path.name[:32]}.{secrets.token_hex(4)}.part"
    try:
        if os.path.lexists(path) and not path.is_file():
            raise ArchiveError("exists, and is not a file")
        path.exists()  # raises for a name that is too long
        draft.touch(exist_ok=False)
    except OSError as error:
        raise ArchiveError(f"cannot be written: {error.strerror}") from error
    try:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _check(path: Path) -> None:
    try:
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise ArchiveError("not a program saved by torch.export.save")
            with zipfile.ZipFile(file) as archive:
                if not any(map(_PROGRAM.fullmatch, archive.namelist())):
                    raise ArchiveError("a zip file, but not a program saved by torch.export.save")
                # PyTorch does not read the checksums, and would load damaged weights.
                if damaged := archive.testzip():
                    raise ArchiveError(f"the file is damaged, in {damaged}")
    except OSError as error:
        raise ArchiveError(error.strerror or first_line(error)) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
        raise ArchiveError("the file is truncated or damaged") from error


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


def _reason(error: BaseException) -> str:
    error = _root(error)
    if unknown := _UNKNOWN_OPERATOR.search(str(error)):
        return f"it calls {unknown[1]}; name the module that registers it with --import"
    return f"torch {torch.__version__} cannot load it: {first_line(error)}"


@contextlib.contextmanager
def _logged_errors(name: str) -> Iterator[list[BaseException]]:
    errors: list[BaseException] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return not record.exc_info

    logger = logging.getLogger(name)
    logger.addFilter(divert)
    try:
        yield errors
    finally:
        logger.removeFilter(divert)
