"""A rewritten module pickles as a saved program, so that it can be sent to a worker."""

from __future__ import annotations

import io
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from rewrite.compat.process import exclusively, without_warnings
from rewrite.compat.tracers import export
from rewrite.frontends.export.programs import stored_tensors


class _Origin(NamedTuple):
    """The program that a module was made from, without its tensors, and the module's code then."""

    program: ExportedProgram
    names: list[str]
    code: str

    def __deepcopy__(self, _: Any) -> _Origin:
        return self


def remember(module: GraphModule, program: ExportedProgram) -> None:
    names = list(stored_tensors(program))
    bare = export.holding(program, dict.fromkeys(names))
    module.meta[__name__] = _Origin(bare, names, module.code)


def reduced(finish: Callable[[GraphModule], None], module: GraphModule) -> tuple[Any, ...]:
    """What `__reduce__` gives. `finish` is called on the module that is loaded."""
    program, names, code = module.meta[__name__]
    if module.code != code:
        raise TypeError("a rewritten module cannot be pickled once its graph has been edited")
    tensors = {name: operator.attrgetter(name)(module) for name in names}
    with exclusively(), without_warnings():
        torch.export.save(export.holding(program, tensors), file := io.BytesIO())
    return _loaded, (file.getvalue(), finish)


def _loaded(saved: bytes, finish: Callable[[GraphModule], None]) -> GraphModule:
    with exclusively(), without_warnings():
        module = export.module_of(program := torch.export.load(io.BytesIO(saved)))
    remember(module, program)
    finish(module)
    return module
