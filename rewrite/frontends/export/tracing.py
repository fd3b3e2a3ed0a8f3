"""From what a caller names as a model and its example inputs, to an exported program."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram, ShapesCollection

from rewrite.compat.export import isolated, stand_in
from rewrite.compat.graphs import pytree
from rewrite.compat.modules import STATE
from rewrite.frontends import layers
from rewrite.frontends.export.programs import ExportError
from rewrite.values import first_line

_MAX_ITEMS = 3


def is_model(value: Any) -> bool:
    """A module or a function. A class is callable too, but calling it only makes a model."""
    return callable(value) and not isinstance(value, type)


def trace(
    model: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None, dynamic: Any
) -> ExportedProgram:
    module = model if isinstance(model, nn.Module) else _module_of(model)
    args = () if args is None else tuple(args) if isinstance(args, list | tuple) else (args,)
    # Export takes one tensor in two places for one value, and would ignore an input for good.
    if _has_repeats(module, (args, kwargs)):
        if isinstance(dynamic, ShapesCollection):  # it knows tensors by their identity
            dynamic = dynamic.dynamic_shapes(module, args, kwargs)
        args, kwargs = pytree.tree_map_only(Tensor, stand_in, (args, kwargs))
    try:
        with isolated(module), layers.exported_as_in_eager():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    except Exception as error:
        raise ExportError(
            f"{type(module).__name__} does not export. PyTorch says: {_reason(error)}.\n"
            'If the model runs on these inputs, use torch.compile(model, backend="rewrite"), '
            "which leaves what it cannot trace to Python."
        ) from error


def _reason(error: Exception) -> str:
    """The first line, and the list that it introduces, such as of violated constraints."""
    rest = str(error).strip().splitlines()[1:]
    items = itertools.takewhile(lambda line: line.lstrip().startswith("- "), rest)
    return "\n".join([first_line(error), *itertools.islice(items, _MAX_ITEMS)]).rstrip(".:")


def _module_of(function: Callable[..., Any]) -> nn.Module:
    name = getattr(function, "__name__", "Function")
    module = type(name, (nn.Module,), {"forward": staticmethod(function)})().eval()
    # Export finds weights in these tables, and would detach those that a method reads elsewhere.
    if isinstance(owner := getattr(function, "__self__", None), nn.Module):
        for table in STATE:
            vars(module)[table] = vars(owner)[table]
    return module


def _has_repeats(module: nn.Module, inputs: Any) -> bool:
    given = [id(leaf) for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    attributes = (value for part in module.modules() for value in vars(part).values())
    held = itertools.chain(module.parameters(), module.buffers(), attributes)
    return len(set(given).difference(map(id, held))) < len(given)
