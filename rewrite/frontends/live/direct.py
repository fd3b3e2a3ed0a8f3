"""A short way through a rewritten module, for calls that nothing watches.

A small model spends more time on the way to its kernels than in them: in export's input checks,
in `nn.Module.__getattr__` and in PyTorch's dispatcher. So the module's `__call__` gets a second
function, which is generated from the same graph and goes around all three. Whenever a hook, a
mode, autocast, a tracer or the profiler could tell the difference, the module's own code runs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.fx import GraphModule
from torch.nn.modules.module import _has_any_global_hook
from torch.utils import _pytree as pytree

from rewrite.frontends.live import plain_code
from rewrite.ops import effects
from rewrite.replacements.runtime import selector

_LEAVES = frozenset({Tensor, torch.nn.Parameter, int, float, bool, str, type(None)})
# The dispatch keys that are on when no mode, transform or tracer is; in inference mode or not.
_SELECT = DispatchKeySet(DispatchKey.BackendSelect)
_QUIET = (_SELECT.raw_repr(), _SELECT.add(DispatchKey.ADInplaceOrView).raw_repr())


def install(module: GraphModule, update: Callable[[GraphModule], None] = lambda _: None) -> None:
    """Give the short way to a module from `ExportedProgram.module()`. Recompiling removes it.

    `update` runs first in each such call, and may give the module a new graph.
    """
    guards = getattr(module, "_guards_fn", None)
    if guards is None or any(map(effects.is_opaque, module.graph.nodes)):
        return
    check, flatten = inspect.unwrap(guards.forward), _flattener(module._in_spec)
    run, fetch = plain_code.function(module.graph), _fetcher(module)
    usual, hooks = type(module).__call__, _hooks(module)
    out_spec: Any = module._out_spec
    graph = module.graph

    def call(self: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Dynamo refuses to enter fx's wrapper
            return torch.nn.Module.__call__(self, *args, **kwargs)
        if _is_watched() or _hooks(self) != hooks:
            return usual(self, *args, **kwargs)
        update(self)
        if self.graph is not graph:  # perhaps by another thread's update
            return self(*args, **kwargs)
        inputs, attributes = flatten(args, kwargs), fetch(self)
        if inputs is None or attributes is None:
            return usual(self, *args, **kwargs)
        check(*inputs)
        outputs = run(selector.settings(), *inputs, *attributes)
        return outputs[0] if out_spec.is_leaf() else pytree.tree_unflatten(outputs, out_spec)

    type(module).__call__ = call  # type: ignore[method-assign]


def _is_watched() -> bool:
    return bool(
        torch._C._dispatch_tls_local_include_set().raw_repr() not in _QUIET
        or torch._C._len_torch_function_stack()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or torch._C._autograd._profiler_enabled()
        or _has_any_global_hook()
    )


def _hooks(module: GraphModule) -> tuple[object, ...]:
    """All that may stand between a call of the module and its code."""
    return (
        *module._forward_pre_hooks,
        *module._forward_hooks,
        *module._backward_pre_hooks,
        *module._backward_hooks,
        module._compiled_call_impl,
        "forward" in module.__dict__,
    )


def _flattener(spec: Any) -> Callable[[tuple[Any, ...], dict[str, Any]], list[Any] | None]:
    """Gives the graph's inputs, or None if the arguments are not plainly those of `spec`."""
    positional, named = pytree.tree_unflatten([0] * spec.num_leaves, spec)
    is_flat = all(type(leaf) is int for leaf in (*positional, *named.values()))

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
    for node in module.graph.find_nodes(op="get_attr"):
        path = tuple(str(node.target).split("."))
        for depth, name in enumerate(path):
            if path[: depth + 1] not in places:
                parent = places[path[:depth]]
                stores = ("_modules", "_parameters", "_buffers")
                store = next((s for s in stores if name in getattr(owners[parent], s)), None)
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
