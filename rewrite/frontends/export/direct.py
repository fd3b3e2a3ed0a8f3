"""Have the calls of a rewritten module run its program.

Whenever a hook, a mode, autocast, a tracer or the profiler could tell the difference, the module's
own code runs instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewrite.compat.dispatch import is_intercepted
from rewrite.compat.graphs import pytree
from rewrite.compat.modules import TABLES, interceptors
from rewrite.compat.tracers import export
from rewrite.ops import effects
from rewrite.runtime import lower
from rewrite.runtime.executor import Executor
from rewrite.runtime.liveness.hints import with_hints

_LEAVES = frozenset({Tensor, torch.nn.Parameter, int, float, bool, str, type(None)})


def install(module: GraphModule, admits: Callable[[GraphModule, list[Any], Any], bool]) -> None:
    """For a module from `ExportedProgram.module()`. Recompiling undoes it.

    `admits` is asked first in each such call, and may give the module a new graph.
    """
    check = export.input_check(module)
    if check is None or any(map(effects.is_opaque, module.graph.nodes)):
        return
    flatten, out_spec = _flattener(export.input_spec(module)), export.output_spec(module)
    program = with_hints(lower.lower(module.graph, may_autocast=False))
    given = len(module.graph.find_nodes(op="placeholder"))
    run, fetch = Executor(program, weights=range(given, program.inputs)), _fetcher(module)
    usual, hooks = type(module).__call__, interceptors(module)
    graph = module.graph

    def call(self: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Dynamo refuses to enter fx's wrapper
            return torch.nn.Module.__call__(self, *args, **kwargs)
        if is_intercepted() or interceptors(self) != hooks:
            return usual(self, *args, **kwargs)
        if (inputs := flatten(args, kwargs)) is None or not admits(self, inputs, kwargs):
            return usual(self, *args, **kwargs)
        if self.graph is not graph:  # perhaps from another thread
            return self(*args, **kwargs)
        if (attributes := fetch(self)) is None:
            return usual(self, *args, **kwargs)
        check(*inputs)
        outputs = run(*inputs, *attributes)
        return outputs[0] if out_spec.is_leaf() else pytree.tree_unflatten(outputs, out_spec)

    type(module).__call__ = call  # type: ignore[method-assign]


def _flattener(spec: Any) -> Callable[[tuple[Any, ...], dict[str, Any]], list[Any] | None]:
    """Gives the graph's inputs, or None if the arguments are not plainly those of `spec`."""
    positional, named = export.argument_specs(spec)
    is_flat = all(part.is_leaf() for part in (*positional, *named.values()))

    def flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        if len(args) != len(positional) or kwargs.keys() != named.keys():
            return None
        if is_flat:
            leaves = [*args, *map(kwargs.get, named)]
        else:
            leaves, given = pytree.tree_flatten((args, {name: kwargs[name] for name in named}))
            if given != spec:
                return None
        return leaves if _LEAVES.issuperset(map(type, leaves)) else None

    return flatten


def _fetcher(module: GraphModule) -> Callable[[GraphModule], list[Any] | None]:
    """Gives the graph's attributes as they are now, or None if one is no longer where it was."""
    steps: list[tuple[int, str | None, str]] = []
    places: dict[tuple[str, ...], int] = {(): 0}
    owners, wanted = [module], []
    for path in (tuple(name.split(".")) for name in lower.attributes(module.graph)):
        for depth, name in enumerate(path):
            if path[: depth + 1] not in places:
                parent = places[path[:depth]]
                store = next((s for s in TABLES if name in getattr(owners[parent], s)), None)
                places[path[: depth + 1]] = len(owners)
                owners.append(getattr(owners[parent], name))
                steps.append((parent, store, name))
        wanted.append(places[path])

    def fetch(root: GraphModule) -> list[Any] | None:
        found: list[Any] = [root]
        try:
            for parent, store, name in steps:
                own = found[parent].__dict__
                found.append(own[store][name] if store else own[name])
        except KeyError:
            return None
        return list(map(found.__getitem__, wanted))

    return fetch
