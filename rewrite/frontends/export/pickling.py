"""A rewritten module pickles as a saved program, so that it can be sent to a worker."""

from __future__ import annotations

import io
import operator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from rewrite.compat.process import exclusively, without_warnings
from rewrite.compat.tracers import export


class _Origin(NamedTuple):
    """The program that a module was made from, without its tensors, and the module's code then."""

    program: ExportedProgram
    code: str

    def __deepcopy__(self, _: Any) -> _Origin:
        return self


def module_of(program: ExportedProgram) -> GraphModule:
    """`program.module()`, which remembers the program."""
    with without_warnings():  # of tensors that it detaches, and that a `WeightSync` puts back
        module = export.module_of(program)
    module.meta[__name__] = _Origin(export.holding(program, lambda _: None), module.code)
    return module


def is_edited(module: GraphModule) -> bool:
    return module.code != module.meta[__name__].code


def saved(module: GraphModule) -> bytes:
    if is_edited(module):
        raise TypeError("a rewritten module cannot be pickled once its graph has been edited")
    bare = module.meta[__name__].program
    program = export.holding(bare, lambda name: operator.attrgetter(name)(module))
    with exclusively(), without_warnings():
        torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def loaded(data: bytes) -> GraphModule:
    with exclusively(), without_warnings():
        return module_of(torch.export.load(io.BytesIO(data)))
