"""`rewrite fmt`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from rewrite.commands.common import output
from rewrite.commands.common.rule_files import reading, rule_files
from rewrite.diagnostics import printable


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
            with reading():
                status = max(status, _format(path, check))
        except typer.Exit as failure:  # the other files still get their turn
            status = failure.exit_code
    raise typer.Exit(status)


def _format(path: Path, check: bool) -> int:
    """The exit status for one file."""
    from rewrite.dsl import source
    from rewrite.dsl.formatter import format_source

    text = format_source(source.from_file(path))
    old = path.read_bytes()
    if (new := source.encoded_like(text, old)) == old:
        return 0
    if not check:
        output.write(path, new)
    typer.echo(printable(f"{'would format' if check else 'formatted'} {path}"))
    return 1 if check else 0
