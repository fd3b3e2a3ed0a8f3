"""What the commands share: finding rule files, importing operators, and failing."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from rewrite.diagnostics import RuleError, UnknownParam, printable
from rewrite.dsl.paths import files_at

if TYPE_CHECKING:
    from rewrite.compiler.ruleset import RuleSet

BUILTIN = "builtin"


def fail(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"error: {printable(message)}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Input that cannot be read ends the command with status 2. Every command runs in this."""
    try:
        yield
    except OSError as error:
        if not error.filename:  # as for standard output, which `cli.main` has to close
            raise
        fail(f"{error.filename}: {error.strerror}")
    except RuleError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(2) from None
    except UnknownParam as error:
        fail(str(error))


class _Reference(str):
    """MODULE:NAME. Only a `param` of type `Function` calls it, and so imports the module."""

    def __call__(self, *args: Any) -> Any:
        _search_here()
        return pkgutil.resolve_name(self)(*args)


def settings(params: Iterable[str] | None, may_call: bool = True) -> dict[str, Any]:
    """A value is read as a Python literal if it is one, and else as a string."""
    found = {}
    for name, equals, text in (param.partition("=") for param in params or ()):
        if not equals:
            fail(f"--param takes NAME=VALUE, not {name}")
        is_reference = may_call and re.fullmatch(r"[\w.]+:[^\W\d][\w.]*", text)
        found[name] = _Reference(text) if is_reference else text
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            found[name] = ast.literal_eval(text)
    return found


def rule_files(paths: Iterable[Path]) -> list[Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if str(path) == BUILTIN and not path.exists():
            from rewrite.patterns.loader import library_files

            files = library_files()
        else:
            files = files_at(path)
        for file in files:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def load_rules(
    names: Sequence[str] | None,
    later: Sequence[str] | None,
    params: Iterable[str] | None,
    last: int | None = None,
    skipped: Sequence[int] | None = None,
) -> tuple[RuleSet, list[Path]]:
    """The rules that `--rules` and `--then` name, and every file that they come from."""
    from rewrite.compiler.ruleset import RuleSet
    from rewrite.patterns.loader import Loader, builtin, library_files

    def named(name: str) -> RuleSet:
        return builtin() if name == BUILTIN else loader.rules(Path(name))

    loader = Loader(params=settings(params))
    rules = sum(map(named, names or [BUILTIN]), RuleSet())
    rules = functools.reduce(RuleSet.then, map(named, later or ()), rules).skip(*skipped or ())
    loader.check_params()
    return rules if last is None else rules.stop_after(last), [*loader.paths, *library_files()]


def _search_here() -> None:
    """An installed command does not look in the working directory, as `python -m` does."""
    if not {"", os.getcwd()} & set(sys.path):
        sys.path.insert(0, os.getcwd())


def import_all(modules: Iterable[str] | None) -> None:
    for name in modules or ():
        _search_here()
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            is_file = name.endswith(".py")
            hint = f"; name the module, as in --import {Path(name).stem}" if is_file else ""
            fail(f"cannot import {name}: {type(error).__name__}: {error}{hint}")
