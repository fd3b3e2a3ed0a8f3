"""Read and write `.pt2` files."""

from __future__ import annotations

import contextlib
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram

import rewrite.replacements  # noqa: F401  (a saved program may call the fused operators)
from rewrite.engine.values import first_line

_PROGRAM = re.compile(r"([^/]*/)?models/model\.json|serialized_exported_program\.json")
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


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if unknown := _UNKNOWN_OPERATOR.search(str(error)):
        return (
            f"it calls {unknown[1]}, which is not registered; use package.module:factory, "
            "with a factory that imports the operator and loads the file"
        )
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
