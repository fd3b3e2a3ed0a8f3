"""The `rewrite` command. Exit status: 0 fine, 1 findings or a failed check, 2 bad input."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
import sys

import typer

from rewrite import commands
from rewrite.commands.common.rule_files import reading
from rewrite.diagnostics import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _describe() -> None:
    """Find fragments in PyTorch graphs, and replace them with fused operators."""


for _module in pkgutil.iter_modules(commands.__path__):
    if not _module.ispkg:
        _command = importlib.import_module(f"{commands.__name__}.{_module.name}").command
        app.command(_module.name)(reading()(_command))


def main() -> None:
    try:
        app(prog_name="rewrite")
    except OSError as error:  # such as a full disk behind standard output
        place = f"{error.filename}: " if error.filename else ""
        typer.echo(printable(f"error: {place}{error.strerror or error}"), err=True)
        # Python would try again to write what is buffered, and fail with another status.
        with contextlib.suppress(OSError):
            sys.stdout.close()
        sys.exit(2)
