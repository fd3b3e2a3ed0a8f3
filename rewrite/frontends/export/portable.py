"""A rewritten program in PyTorch's own operators, for where this package is not installed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from rewrite.compat import process
from rewrite.compat.fakes import undisturbed
from rewrite.compat.operators import short_name
from rewrite.engine.graph.fakes import Fakes
from rewrite.frontends import subgraphs
from rewrite.frontends.export import programs
from rewrite.ops import schemas
from rewrite.replacements.operators import OPERATORS, composites

# What the small operators are outside autocast, and where gradients need no refusing.
_PLAIN: dict[str, Callable[..., Any]] = {
    "autocast": lambda x, *_: torch.ops.aten.alias.default(x),
    "no_gradient": torch.ops.aten.alias.default,
    "_no_gradient_copy": torch.ops.aten.clone.default,
    "gelu": torch.ops.aten.gelu.default,
    "scale_rows": composites.scale_rows,
}


def in_standard_operators(program: ExportedProgram) -> ExportedProgram:
    """A copy that shares the tensors, with each of our calls replaced by its definition."""
    module, inputs = programs.editable(program)
    for part in subgraphs.all_modules(module):
        fakes = Fakes(part)
        for node in list(part.graph.nodes):
            if getattr(node.target, "namespace", None) == "rewrite":
                _expand(part, node, fakes)
        part.recompile()
    return programs.like(program, module, inputs, program.state_dict, program.constants)


def _expand(module: GraphModule, call: Node, fakes: Fakes) -> None:
    overload: Any = call.target
    name = short_name(overload)

    def definition(*given: Any, **named: Any) -> Any:
        args = schemas.by_name(overload, given, named).values()
        if fused := OPERATORS.get(name):
            return fused.reference(fused.call(*args))
        return _PLAIN[name](*args)

    sizes = fakes.mode.shape_env
    unguarded = sizes.suppress_guards() if sizes else contextlib.nullcontext()
    with process.tracing(), undisturbed(), unguarded:
        body = subgraphs.traced(call, definition, fakes, pre_dispatch=True)
    subgraphs.inline(module, call, body, call.all_input_nodes, f"{call.name}_")
