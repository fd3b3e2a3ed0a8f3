"""`rewrite fmt`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from rewrite.commands.common import output
from rewrite.commands.common.rule_files import rule_files
from rewrite.diagnostics import RuleError, printable


def command(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Rule files, or folders that hold some.")
    ],
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; exit with 1 if a file would change.")
    ] = False,
) -> None:
    """Format rule files in place, keeping their comments and line breaks."""
    status = 0
    for path in rule_files(paths):
        try:
            if (data := _formatted(path)) is None:
                continue
            if check:
                status = max(status, 1)
            else:
                output.write(path, data)
        except RuleError as error:
            typer.echo(str(error), err=True)
            status = 2
        except output.OutputError as error:
            typer.echo(printable(f"error: {path} {error}"), err=True)
            status = 2
        except OSError as error:
            typer.echo(printable(f"error: {path}: {error.strerror}"), err=True)
            status = 2
        else:
            typer.echo(printable(f"{'would format' if check else 'formatted'} {path}"))
    raise typer.Exit(status)


def _formatted(path: Path) -> bytes | None:
    """What the file should hold, or None if it does."""
    from rewrite.dsl import source
    from rewrite.dsl.formatter import format_source

    text = format_source(source.from_file(path))
    old = path.read_bytes()
    new = source.encoded_like(text, old)
    return None if new == old else new
