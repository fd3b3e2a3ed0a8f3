"""A rewritten graph as data, which serves other layers, other weights and other processes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.journal import Recipe, Slot
from rewrite.engine.report import Place, Report
from rewrite.frontends.live import plain_code
from rewrite.values import call_key, mapped


@dataclass(frozen=True)
class _Named:
    """An operator by its name, since the operator itself cannot be pickled."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overload(*args, **kwargs)

    @property
    def overload(self) -> OpOverload:
        return operator.attrgetter(self.name)(torch.ops)


def _storable(function: Any) -> Any:
    return _Named(str(function)) if isinstance(function, OpOverload) else function


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    grows: bool


@dataclass(frozen=True)
class Stencil:
    """Its slots are the inputs, then the constants, then the results of the calls."""

    calls: Sequence[_Call]
    outputs: Sequence[Any]
    recipe: Recipe | None
    """None if it is only for the weights that it was made with."""
    frozen: frozenset[int]
    """The inputs that counted as constants."""
    read: frozenset[int]
    """Those of them whose elements mattered."""
    report: Report
    path: str
    """The module that the report speaks of."""

    @staticmethod
    def of(module: GraphModule, recipe: Recipe | None, **rest: Any) -> Stencil:
        graph = module.graph
        calls = [node for node in graph.nodes if node.op == "call_function"]
        given = [*graph.find_nodes(op="placeholder")]
        slots = {node: Slot(at) for at, node in enumerate(given)}
        names = {name: Slot(len(given) + at) for at, name in enumerate(attributes(module))}
        slots |= {node: names[str(node.target)] for node in graph.find_nodes(op="get_attr")}
        slots |= {node: Slot(len(given) + len(names) + at) for at, node in enumerate(calls)}

        def plain(nested: Any) -> Any:
            return mapped(nested, lambda leaf: slots[leaf] if isinstance(leaf, Node) else leaf)

        if recipe:
            steps = [step._replace(function=_storable(step.function)) for step in recipe.steps]
            recipe = replace(recipe, steps=steps)
        growing = plain_code.growing(graph)
        written = [
            _Call(_storable(n.target), plain(n.args), plain(n.kwargs), n in growing) for n in calls
        ]
        return Stencil(written, plain(graph.output_node().args[0]), recipe, **rest)

    def operators(self) -> list[Any]:
        steps: Any = (*self.calls, *(self.recipe.steps if self.recipe else ()))
        return [step.function.overload for step in steps if type(step.function) is _Named]

    def write(self, graph: Graph, given: Sequence[Any], views: dict[Hashable, Node]) -> list[Any]:
        """Add the calls to a graph, on these inputs and constants. Returns the outputs.

        `views` has those that the graph takes already: every layer takes the same ones of a mask.
        """
        values = list(given)

        def filled(nested: Any) -> Any:
            return mapped(nested, lambda leaf: values[leaf.number] if type(leaf) is Slot else leaf)

        for function, args, kwargs, grows in self.calls:
            target = function.overload if type(function) is _Named else function
            args, kwargs = filled(args), filled(kwargs)
            is_view = getattr(target, "is_view", False) and Slot(len(values)) not in self.outputs
            key = (target, call_key(args), call_key(kwargs)) if is_view else None
            if not (node := views.get(key)):
                node = graph.call_function(target, args, kwargs)
                node.meta[plain_code.GROWS] = grows
                views.update({key: node} if is_view else {})
            values.append(node)
        return list(filled(self.outputs))

    def report_for(self, path: str) -> Report:
        def moved(entry: Any) -> Any:
            module, source = entry.place.module, entry.place.source
            if module.startswith(self.path):
                module = path + module.removeprefix(self.path)
            return replace(entry, place=Place(module, source))

        applied, declined = self.report.applied, self.report.declined
        return Report((*map(moved, applied),), (*map(moved, declined),), self.report.folded)


def attributes(module: GraphModule) -> Mapping[str, Tensor]:
    names = (str(node.target) for node in module.graph.find_nodes(op="get_attr"))
    return {name: operator.attrgetter(name)(module) for name in names}
