"""What the commands share: finding rule files, importing operators, and failing."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from rewrite.diagnostics import RuleError, UnknownParam, printable

if TYPE_CHECKING:
    from rewrite.compiler.ruleset import RuleSet

BUILTIN = "builtin"


def fail(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"error: {printable(message)}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Input that cannot be read ends the command with status 2."""
    try:
        yield
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}")
    except RuleError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(2) from None
    except UnknownParam as error:
        fail(str(error))


def settings(params: Iterable[str] | None) -> dict[str, Any]:
    """A value is read as a Python literal if it is one, and else as a string."""
    found = {}
    for name, equals, text in (param.partition("=") for param in params or ()):
        if not equals:
            fail(f"--param takes NAME=VALUE, not {name}")
        found[name] = text
        with contextlib.suppress(ValueError, SyntaxError):
            found[name] = ast.literal_eval(text)
    return found


def rule_files(paths: Iterable[Path]) -> list[Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if str(path) == BUILTIN and not path.exists():
            from rewrite.patterns.loader import library_files

            files = library_files()
        elif path.is_dir():
            files = sorted(_under(path))
            if not files:
                fail(f"{path} holds no .rules file")
        elif path.exists():
            files = [path]
        else:
            fail(f"{path}: No such file or directory")
        for file in files:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def load_rules(
    names: Sequence[str] | None, params: Iterable[str] | None = None
) -> tuple[RuleSet, list[Path]]:
    """The rules that `--rules` names, and every file that they come from."""
    from rewrite.compiler.ruleset import RuleSet
    from rewrite.patterns.loader import Loader, builtin, library_files

    loader = Loader(params=settings(params))
    sets = [
        builtin() if name == BUILTIN else loader.rules(Path(name)) for name in names or [BUILTIN]
    ]
    loader.check_params()
    return sum(sets, RuleSet()), [*loader.paths, *library_files()]


def _under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        visible = (name for name in names if not name.startswith("."))
        yield from (Path(parent, name) for name in visible if name.endswith(".rules"))


def import_all(modules: Iterable[str] | None) -> None:
    for name in modules or ():
        # An installed command does not look in the working directory, as `python -m` does.
        if not {"", os.getcwd()} & set(sys.path):
            sys.path.insert(0, os.getcwd())
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            is_file = name.endswith(".py")
            hint = f"; name the module, as in --import {Path(name).stem}" if is_file else ""
            fail(f"cannot import {name}: {type(error).__name__}: {error}{hint}")
