"""Keep in the graph the calls that do nothing to the example inputs, but would to others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewrite.compat.fakes import storage_of
from rewrite.engine.graph.aliases import Aliases
from rewrite.engine.graph.fakes import Fakes
from rewrite.frontends.subgraphs import all_modules
from rewrite.values import leaves

aten = torch.ops.aten


def call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Export leaves out a `contiguous` that returns its argument, and after such a `to` it takes
    the result for the argument. Neither happens to a view of the argument."""
    if func is Tensor.contiguous and args[0].layout is torch.strided and not args[0].is_nested:
        result = func(*args, **kwargs)
        is_idle = result is args[0]
        return aten.contiguous.default(aten.alias.default(result), **kwargs) if is_idle else result
    if func is Tensor.to and kwargs.get("memory_format") not in (None, torch.preserve_format):
        args = aten.alias.default(args[0]), *args[1:]
    return func(*args, **kwargs)


def prune(module: GraphModule) -> None:
    """Remove each idle `contiguous` where nothing could tell a copy from its source."""
    for part in all_modules(module):
        graph, fakes = part.graph, Fakes(part)
        calls = graph.find_nodes(op="call_function", target=aten.contiguous.default)
        if not (calls := [node for node in calls if _is_idle(node, fakes)]):
            continue
        aliases = Aliases(graph, fakes)
        is_needed = [
            aliases.escapes(node)
            or aliases.is_addressed(node)
            or (aliases.is_written(node) and not aliases.is_only_view(node))
            for node in calls
        ]
        for node, stays in zip(calls, is_needed, strict=True):
            view = node.args[0]
            view.replace_all_uses_with(view.args[0])
            graph.erase_node(view)
            if not stays:
                for user in node.replace_all_uses_with(node.args[0]):
                    if user.target is aten.view.default:
                        user.target = aten.reshape.default
                graph.erase_node(node)
        part.recompile()


def _is_idle(node: Any, fakes: Fakes) -> bool:
    view, held = node.args[0], fakes.of(node)
    is_marked = view.target is aten.alias.default and len(view.users) == 1
    return is_marked and storage_of(held) == storage_of(fakes.of(view))


def squeezed_sizes(input: Tensor, *axes: Any, dim: Any = None) -> list[Any]:
    """The dynamic sizes that a `squeeze` keeps in the trace, and drops when they are 1."""
    chosen = [axis for axis in leaves([axes, dim]) if axis is not None] or range(input.dim())
    sizes = (input.shape[axis] for axis in chosen if input.dim())
    return [size for size in sizes if isinstance(size, torch.SymInt)]
