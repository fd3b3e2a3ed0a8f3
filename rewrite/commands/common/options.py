"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

_MODEL = "A .pt2 file, package.module:factory or hf:MODEL_ID. Loading it may run its code."
_RULES = "Use these rules in place of the built-in ones, which are called `builtin`. Repeatable."

Paths = Annotated[
    list[Path],
    typer.Argument(metavar="PATH...", help="Rule files, folders that hold some, or `builtin`."),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="MODULE", help="Import a module that registers operators. Repeatable."
    ),
]
Params = Annotated[
    list[str] | None,
    typer.Option("--param", metavar="NAME=VALUE", help="Set a `param` of the rules. Repeatable."),
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)]
Rules = Annotated[list[str] | None, typer.Option(metavar="FILE", help=_RULES)]
