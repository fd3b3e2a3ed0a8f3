"""From what a caller names as a model and its example inputs, to an exported program."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves, tree_map_only

from rewrite.frontends.export import programs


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
        args, kwargs = tree_map_only(Tensor, _twin, (args, kwargs))
    return programs.trace(module, args, kwargs, dynamic)


def _module_of(function: Callable[..., Any]) -> nn.Module:
    name = getattr(function, "__name__", "Function")
    module = type(name, (nn.Module,), {"forward": staticmethod(function)})().eval()
    # Export finds weights in these tables, and would detach those that a method reads elsewhere.
    if isinstance(owner := getattr(function, "__self__", None), nn.Module):
        for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            vars(module)[table] = vars(owner)[table]
    return module


def _has_repeats(module: nn.Module, inputs: Any) -> bool:
    given = [id(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    attributes = (value for part in module.modules() for value in vars(part).values())
    held = itertools.chain(module.parameters(), module.buffers(), attributes)
    return len(set(given).difference(map(id, held))) < len(given)


def _twin(tensor: Tensor) -> Tensor:
    """Another tensor with the same data, layout and marks of dynamic sizes."""
    twin = tensor.detach().requires_grad_(tensor.requires_grad)
    vars(twin).update({k: v for k, v in vars(tensor).items() if k.startswith("_dynamo_")})
    return twin
