"""The model that a command looks at, in the form of graph that was asked for."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from rewrite.commands.common import output
from rewrite.commands.common.progress import progress
from rewrite.commands.common.rule_files import fail

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class Form(enum.StrEnum):
    export = enum.auto()
    core = enum.auto()
    backend = enum.auto()
    inductor = enum.auto()


_FORM = "The graph as exported, in core ATen, or as the back end or Inductor's pass would get it."
FormOption = Annotated[Form, typer.Option(help=_FORM)]


def load_model(source: str, form: Form) -> ExportedProgram:
    from rewrite.frontends.export.programs import ExportError
    from rewrite.frontends.forms import in_form
    from rewrite.frontends.io.sources import load_source

    with output.failing(None), progress(f"loading {source}"):
        program = load_source(source)
    try:
        return program if form is Form.export else in_form(program, form)
    except ExportError as error:
        fail(f"{source}: {error}")
