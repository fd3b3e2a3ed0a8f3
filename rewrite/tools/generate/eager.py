"""The engine's builder over small real tensors, which also refuse what no kernel supports."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Graph, GraphModule

from rewrite.compat import process
from rewrite.compat.operators import short_name
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.graph.fakes import Fakes
from rewrite.tools.generate import safe_call
from rewrite.values import Declined, Value, first_line, mapped

_T = TypeVar("_T")
_MAX_RESULTS = 256


class _Real(Fakes):
    def of(self, value: Value) -> Any:
        return value.meta["val"]

    def tensor(self, value: Any) -> torch.Tensor | None:
        held = value.meta["val"] if isinstance(value, Value) else None
        return held if isinstance(held, torch.Tensor) else None

    def run(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *_: bool) -> Any:
        args, kwargs = mapped((args, kwargs), lambda a: self.of(a) if isinstance(a, Value) else a)
        name = short_name(target)
        try:
            result = safe_call.call(target, args, kwargs)
        except Exception as error:
            raise Declined("build", f"`{name}` fails: {first_line(error)}") from error
        if isinstance(result, list) and len(result) > _MAX_RESULTS:
            raise Declined("build", f"`{name}` has too many results to test")
        return result


def quietly(work: Callable[[], _T]) -> _T:
    """Run `work` without PyTorch's remarks on odd inputs."""
    results: list[_T] = []

    def once(element: float) -> float:
        results.append(work())
        return element

    with process.exclusively(), process.without_warnings():
        # Under `torch.ops`, C++ warnings go straight to stderr unless a tensor method is running.
        torch.zeros(1).apply_(once)
    return results[0]


@functools.cache
def _empty_module() -> GraphModule:
    return GraphModule(torch.nn.Module(), Graph())


def eager_builder() -> Builder:
    module = _empty_module()
    return Builder(GraphFacts(module, _Real(module), Context()))
