"""The `rewrite` command. Exit status: 0 fine, 1 findings or a failed check, 2 bad input."""

from __future__ import annotations

import importlib
import pkgutil

import typer

from rewrite import commands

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
    if not _module.name.startswith("_"):
        app.command(_module.name)(
            importlib.import_module(f"{commands.__name__}.{_module.name}").command
        )


def main() -> None:
    app(prog_name="rewrite")
