"""Read and write `.pt2` files."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import re
import signal
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

import rewrite.replacements  # noqa: F401  (a saved program may call the fused operators)
from rewrite.values import first_line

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


def extra_files(source: str) -> dict[str, str]:
    """The texts that were saved beside the program, if `source` names a file."""
    return {name[1]: read().decode() for name, read in _entries(source, _EXTRA)}


def other_models(source: str) -> list[str]:
    """The programs and compiled models that such a file holds beside the one that is loaded."""
    return sorted({name[1] or name[2] for name, _ in _entries(source, _OTHER)})


def _entries(source: str, pattern: re.Pattern[str]) -> Iterator[tuple[Any, Callable[[], bytes]]]:
    if os.path.isfile(source):
        with zipfile.ZipFile(source) as archive:
            for name in filter(None, map(pattern.fullmatch, archive.namelist())):
                yield name, functools.partial(archive.read, name[0])


def save(program: ExportedProgram, path: Path, extra: dict[str, str]) -> None:
    try:
        with path.open("wb") as file, _PatientFile(file) as patient:
            torch.export.save(program, patient, extra_files=extra)
    except OSError as error:
        raise ArchiveError(f"cannot be saved: {error.strerror or first_line(error)}") from error
    except Exception as error:
        raise ArchiveError(f"cannot be saved: {first_line(_root(error))}") from error


class _PatientFile(io.RawIOBase):
    """Keeps the first error, or Ctrl-C, until its block ends, and drops what is written after it.

    An exception inside `write` makes PyTorch's C++ writer abort the process.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: BaseException | None = None
        is_main = threading.current_thread() is threading.main_thread()
        self._defers = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def __enter__(self) -> Any:
        if self._defers:
            signal.signal(signal.SIGINT, self._interrupt)
        return self

    def __exit__(self, *_: object) -> None:
        if self._defers:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._error:
            raise self._error

    def _interrupt(self, *_: object) -> None:
        self._error = KeyboardInterrupt()

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._attempt(self._file.write, data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._attempt(self._file.seek, offset, whence)

    def _attempt(self, call: Callable[..., int], *args: Any) -> int:
        try:
            return 0 if self._error else call(*args)
        except OSError as error:
            self._error = error
            return 0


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
