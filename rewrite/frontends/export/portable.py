"""A rewritten program in PyTorch's own operators, for where this package is not installed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite.compat import process
from rewrite.compat.fakes import enable_python_dispatcher, undisturbed
from rewrite.compat.operators import short_name
from rewrite.engine.graph.facts import ORIGIN
from rewrite.engine.graph.fakes import Fakes
from rewrite.frontends import subgraphs
from rewrite.frontends.export import programs
from rewrite.ops import schemas
from rewrite.replacements.operators import OPERATORS, composites
from rewrite.values import mapped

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
    for part in [part for part in module.modules() if isinstance(part, GraphModule)]:
        fakes = Fakes(part)
        for node in list(part.graph.nodes):
            if getattr(node.target, "namespace", None) == "rewrite":
                _expand(part, node, fakes)
        part.recompile()
    return programs.like(program, module, inputs, program.state_dict, program.constants)


def _expand(module: GraphModule, call: Node, fakes: Fakes) -> None:
    overload: Any = call.target
    name, operands = short_name(overload), call.all_input_nodes
    named = schemas.by_name(overload, call.args, call.kwargs)

    def definition(*values: Any) -> Any:
        known = dict(zip(operands, values, strict=True))
        args = mapped([*named.values()], lambda arg: known[arg] if isinstance(arg, Node) else arg)
        if fused := OPERATORS.get(name):
            return fused.reference(fused.call(*args))
        return _PLAIN[name](*args)

    sizes = fakes.mode.shape_env
    unguarded = sizes.suppress_guards() if sizes else contextlib.nullcontext()
    with process.tracing(), undisturbed(), fakes.mode, enable_python_dispatcher(), unguarded:
        body = make_fx(definition, pre_dispatch=True)(*map(fakes.of, operands))
    body.graph.eliminate_dead_code()
    for node in body.graph.nodes:
        node.meta.update({key: call.meta[key] for key in ORIGIN if key in call.meta})
    subgraphs.inline(module, call, body, operands, f"{call.name}_")
