"""`rewrite show`."""

from __future__ import annotations

from typing import Annotated

import typer

from rewrite.commands.common import output
from rewrite.commands.common.models import Form, FormOption, load_model
from rewrite.commands.common.options import Imports, Model
from rewrite.commands.common.rule_files import fail, import_all

_MODULE = "Only the calls of this module, such as layers.0.mlp."
_AT = "Only the calls around this one: the name of a step, or FILE:LINE."
_DEPTH = "With --at, how many calls to go back and forward.  [default: 3]"


def command(
    source: Model,
    module: Annotated[str | None, typer.Option(metavar="PATH", help=_MODULE)] = None,
    at: Annotated[str | None, typer.Option(metavar="NODE", help=_AT)] = None,
    depth: Annotated[int | None, typer.Option(min=0, metavar="N", help=_DEPTH)] = None,
    form: FormOption = Form.export,
    imports: Imports = None,
) -> None:
    """Print a model's graph, or a part of it, as the match of a rule."""
    if depth is not None and not at:
        fail("--depth goes with --at")
    import_all(imports)
    program = load_model(source, form)
    from rewrite.tools.show.listing import DEPTH, listing
    from rewrite.tools.show.regions import NothingToShow

    try:
        text = listing(program, module, at, DEPTH if depth is None else depth)
    except NothingToShow as error:
        fail(str(error))
    output.print_rules(text)
