"""How commands write: all of a file or nothing, never over an input, and with no draft left."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import typer

from rewrite.commands.common.rule_files import fail
from rewrite.files import AtomicWrite

# These end a process without running its `finally` blocks. Windows has only some of them.
_FATAL = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")


def print_rules(text: str) -> None:
    """Print rule text, and end its last line. On a terminal it is coloured, unless NO_COLOR."""
    ending = "" if text.endswith("\n") else "\n"
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        from rewrite.dsl.highlighting import coloured

        text = coloured(text)
    typer.echo(text + ending, nl=False, color=True)


@contextlib.contextmanager
def failing(output: Path | None) -> Iterator[None]:
    """A model that cannot be loaded, or saved as `output`, ends the command."""
    from rewrite.frontends.io.archive import ArchiveError
    from rewrite.frontends.io.sources import SourceError

    try:
        yield
    except SourceError as error:
        fail(str(error))
    except ArchiveError as error:
        fail(f"{output} {error}")


def spare_inputs(option: str, output: Path, model: str, rule_files: Iterable[Path]) -> None:
    """End the command if `output` is, by any name or link, a file that it has read."""
    if not os.path.exists(output):
        return
    inputs = {"rules": rule_files, "module": _module_files(), "model": _model_files(model)}
    for what, paths in inputs.items():
        for path in paths:
            if os.path.exists(path) and output.samefile(path):
                fail(f"{option} would overwrite the {what}, {path}")


def _module_files() -> Iterator[Path]:
    for module in list(sys.modules.values()):
        # Lazy modules import, or raise, when they are asked for an attribute.
        with contextlib.suppress(AttributeError):
            if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield Path(file)


def _model_files(model: str) -> list[Path]:
    """The files of `hf:FOLDER`, but not the results of earlier commands that lie among them."""
    folder = os.path.expanduser(model.removeprefix("hf:"))
    if not (model.startswith("hf:") and os.path.isdir(folder)):
        return []
    return [path for path in Path(folder).iterdir() if path.suffix not in (".pt2", ".svg")]


def check_place(path: Path) -> None:
    """End the command now, before any long work, if `replacing` could not write there."""
    with _draft_for(path):
        pass


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file that takes the place of `path`, in one step, if the block succeeds."""
    with _draft_for(path) as draft:
        yield draft.path
        with _writing(path):
            draft.commit()


def write(path: Path, data: bytes) -> None:
    """Whatever happens, the file holds either all of its old contents or all of the new."""
    with _writing(path):
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
            path.write_bytes(data)
            return
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with replacing(path) as draft:
            draft.write_bytes(data)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fail(f"{path} cannot be written: {error.strerror or error}")


@contextlib.contextmanager
def _draft_for(path: Path) -> Iterator[AtomicWrite]:
    """A draft that is removed after the block, or if a signal ends the process inside it."""
    draft = AtomicWrite(path)

    def end(number: int, _: object) -> None:
        # An exception could be caught by the model's code, or abort PyTorch's writer.
        draft.close()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    numbers = [getattr(signal, name) for name in _FATAL if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    # A signal that is ignored, as under nohup, or that has a handler, is left as it is.
    taken = [n for n in numbers if is_main and signal.getsignal(n) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, end)
    try:
        with _writing(path):
            if os.path.lexists(draft.target) and not draft.target.is_file():
                fail(f"{path} exists, and is not a file")
            draft.create()
        yield draft
    finally:
        draft.close()
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
