"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

_MODEL = "A .pt2 file, package.module:factory or hf:MODEL_ID. Loading it may run its code."
_RULES = "Use these rules in place of the built-in ones, which are called `builtin`. Repeatable."
_PATHS = "Rule files, folders that hold some, pkg:PACKAGE or `builtin`."
_THEN = "Run these rules in a later phase, once the others have ended. Repeatable."
_FREEZE = "Treat the weights as constants: more is fused, and there are no gradients."
_TOLERANCE = "The relative difference that is allowed.  [default: by dtype]"

Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help=_PATHS)]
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
Then = Annotated[list[str] | None, typer.Option(metavar="FILE", help=_THEN)]
Freeze = Annotated[bool, typer.Option("--freeze", help=_FREEZE)]
Tolerance = Annotated[float | None, typer.Option(min=0, help=_TOLERANCE)]
StopAfter = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Make no rewrite after the Nth.")
]
Skip = Annotated[
    list[int] | None,
    typer.Option(min=1, metavar="N", help="Leave out the Nth rewrite. Repeatable."),
]
