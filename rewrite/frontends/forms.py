"""An exported program, broken into the operators that a compiler would be given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from rewrite.compat import process
from rewrite.compat.decompositions import composites
from rewrite.frontends import decompositions
from rewrite.frontends.export.programs import ExportError
from rewrite.values import first_line


def in_form(program: ExportedProgram, form: str) -> ExportedProgram:
    """`form` is `core`, `backend` or `inductor`. The calls keep their modules and source lines."""
    try:
        with process.exclusively(), process.without_warnings(), torch.no_grad():
            return program.run_decompositions(None if form == "core" else _table(form))
    except Exception as error:
        raise ExportError(f"it has no `{form}` form. PyTorch says: {first_line(error)}") from error


def _table(form: str) -> dict[Any, Callable[..., Any]]:
    if form == "backend":
        return decompositions.DECOMPOSITIONS | composites()
    from rewrite.compat.tracers import inductor  # slow to import

    return dict(inductor.select_decomp_table()) | composites()
