"""Notice the writes to weights that PyTorch makes without raising their version."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.graph import increment_version
from torch.fx import GraphModule, Node
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.compiler.terms import post_order
from rewrite.ops import schemas

# The frozen tensors, each with the version that it had when it was last looked at.
_watched = WeakIdKeyDictionary()


def watch(weights: Iterable[Tensor]) -> None:
    """Have every optimizer's step raise the version of these weights. A fused one does not."""
    _hook_optimizers()
    for weight in weights:
        _watched[weight] = weight._version


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    increment_version([w for w in weights if w in _watched and w.grad is not None])


def through_wrappers(compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """A write to a wrapper, such as a DTensor, leaves the versions of the tensors inside it as
    they were. Those are what the graph takes, so pass the change on before each call."""
    positions = [at for at, value in enumerate(inputs) if is_traceable_wrapper_subclass(value)]
    if not positions:
        return compiled
    _hook_optimizers()

    def call(*args: Any) -> Any:
        for wrapper in (args[at] for at in positions if not args[at].is_inference()):
            if _watched.setdefault(wrapper, wrapper._version) != wrapper._version:
                _watched[wrapper] = wrapper._version
                increment_version(_inside(wrapper))
        return compiled(*args)

    return call


def _inside(value: Any) -> list[Tensor]:
    if not is_traceable_wrapper_subclass(value):
        return [value] if isinstance(value, Tensor) else []
    return [t for name in value.__tensor_flatten__()[0] for t in _inside(getattr(value, name))]


def statistics(graph: GraphModule) -> set[int]:
    """Which inputs are running statistics. A norm in training mode updates them unannounced."""
    read = [
        value
        for node in graph.graph.nodes
        if isinstance(node.target, OpOverload)
        for name, value in schemas.by_name(node.target, node.args, node.kwargs).items()
        if name in ("running_mean", "running_var") and isinstance(value, Node)
    ]
    sources = set(post_order(read, lambda node: node.all_input_nodes))
    inputs = graph.graph.find_nodes(op="placeholder")
    return {at for at, node in enumerate(inputs) if node in sources}


class Snapshot:
    """The values of some small inputs of a call, to compare with those of a later call."""

    def __init__(self, inputs: Mapping[int, Tensor]) -> None:
        self._values = {at: t.detach().clone() for at, t in inputs.items() if not t.is_meta}
        # One comparison for each device, since each one waits for it.
        groups: dict[Any, list[int]] = {}
        for at, value in self._values.items():
            groups.setdefault((value.device, value.dtype, value.shape[1:]), []).append(at)
        self._joined = [
            (group, torch.cat([torch.atleast_1d(self._values[at]) for at in group]))
            for group in groups.values()
        ]

    def changed(self, args: Sequence[Any]) -> set[int]:
        found: set[int] = set()
        for group, old in self._joined:
            if old.is_cuda and torch.cuda.is_current_stream_capturing():
                continue  # waiting is an error there
            if not torch.equal(torch.cat(torch.atleast_1d([args[at] for at in group])), old):
                found.update(at for at in group if not _same(args[at], self._values[at]))
        return found


def _same(new: Tensor, old: Tensor) -> bool:
    return torch.allclose(new, old, rtol=0, atol=0, equal_nan=True)
