"""The models that commands take: a saved program, a factory, or a Hugging Face model."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from rewrite.frontends.export import programs
from rewrite.frontends.export.capture import tracing
from rewrite.frontends.io import archive, hub
from rewrite.values import described

_FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_SCRIPT = re.compile(r".+\.py:[^\W\d][\w.]*")


class SourceError(Exception):
    """A model cannot be read, built or exported. The message is one line."""


def load_source(text: str) -> ExportedProgram:
    """The program named by `model.pt2`, `package.module:factory` or `hf:MODEL_ID`.

    All three trust their input: loading a program or a module may run any code.
    """
    with _in_one_line(text):
        made = _load(text)
        return made if isinstance(made, ExportedProgram) else _trace(*made)


def load_call(text: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The same as a model with its `args` and `kwargs`. It need not export."""
    with _in_one_line(text):
        made = _load(text)
    if not isinstance(made, ExportedProgram):
        args = () if made[1] is None else made[1]
        return made[0], tuple(args) if isinstance(args, list | tuple) else (args,), made[2] or {}
    if made.example_inputs is None:
        raise SourceError(f"{text} has no example inputs; use package.module:factory")
    return made.module(), made.example_inputs[0], made.example_inputs[1]


def _load(text: str) -> ExportedProgram | tuple[Any, ...]:
    if text.startswith("hf:"):
        return hub.load(text.removeprefix("hf:"))
    _refuse_script(text)
    if _FACTORY.fullmatch(text) and not (text.endswith(".pt2") or os.path.exists(text)):
        return _from_factory(text)
    return archive.load(Path(text))


@contextlib.contextmanager
def _in_one_line(text: str) -> Iterator[None]:
    try:
        yield
    except (archive.ArchiveError, programs.ExportError, hub.HubError) as error:
        raise SourceError(f"{text}: {' '.join(str(error).split())}") from error


def _from_factory(text: str) -> ExportedProgram | tuple[Any, ...]:
    factory = find(text)
    if not callable(factory) or isinstance(factory, torch.nn.Module):
        raise SourceError(f"{text} is not a function; name one that returns (model, args)")
    made = called(factory, text)
    if isinstance(made, ExportedProgram):
        return made
    if not (isinstance(made, tuple) and 2 <= len(made) <= 4 and tracing.is_model(made[0])):
        raise SourceError(
            f"{text} returned {type(made).__name__}; a factory returns an ExportedProgram, "
            "or (model, args[, kwargs[, dynamic_shapes]])"
        )
    return (*made, None, None)[:4]


def _trace(model: Any, args: Any, kwargs: Any, dynamic: Any) -> ExportedProgram:
    """Export without the warnings, and the half-traced graph, that PyTorch prints as it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            program = tracing.Tracer(model, args, kwargs, dynamic).trace().program
    finally:
        logging.disable(before)
    sys.stderr.write(printed.getvalue())
    return program


def _refuse_script(text: str) -> None:
    file, _, name = text.rpartition(":")
    if _SCRIPT.fullmatch(text) and os.path.isfile(file):
        module = ".".join(Path(os.path.relpath(file)).with_suffix("").parts).lstrip(".")
        raise SourceError(f"{text}: name the module and not its file, as in {module}:{name}")


def find(text: str) -> Any:
    """The object that `package.module:name` names."""
    _refuse_script(text)
    if not _FACTORY.fullmatch(text):
        raise SourceError(f"{text}: name it with its module, as in package.module:name")
    module, _, name = text.partition(":")
    # An installed command does not look in the working directory, as `python -m` does.
    if not {"", os.getcwd()} & set(sys.path):
        sys.path.insert(0, os.getcwd())
    try:
        found = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise SourceError(f"cannot import {module}: {described(error)}") from error
    try:
        return operator.attrgetter(name)(found)
    except AttributeError:
        raise SourceError(f"{module} has no `{name}`") from None


def called(factory: Callable[[], Any], text: str) -> Any:
    try:
        return factory()
    except (Exception, SystemExit) as error:
        raise SourceError(f"{text} raised {described(error)}") from error
