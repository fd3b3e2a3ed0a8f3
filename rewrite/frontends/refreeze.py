"""Freezing for a graph that takes its weights as inputs.

Dynamo reuses one graph for every instance of a module, and does not notice a write to a weight.
So the graph is frozen when it is called, once for each set of weights.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch.fx import GraphModule

from rewrite.compiler.terms import Rule
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.facts import Context
from rewrite.frontends import history, writes
from rewrite.frontends.export import copy_graph

# A tensor that has changed this often is state, such as a counter or a cache, and not a weight.
MAX_CHANGES = 8


@dataclass(frozen=True)
class _Version:
    module: GraphModule
    stamps: list[tuple[int, int]]
    watchers: list[weakref.ref[Tensor]]
    storages: list[torch.UntypedStorage]  # held, so that new data cannot have the old address
    statistics: writes.Snapshot


class FrozenGraph:
    def __init__(self, graph: GraphModule, rules: Sequence[Rule], weights: Sequence[int]) -> None:
        self._graph, self._rules, self._positions = graph, rules, list(weights)
        self._statistics = writes.statistics(graph)
        self._versions: dict[tuple[int, ...], _Version] = {}
        self._changes: Counter[int] = Counter()
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        if active_fake_mode():  # DistributedDataParallel asks for the shapes of the results
            return self._graph(*args)
        with self._lock:
            module = self._module_for(args)
        return module(*args)

    def _module_for(self, args: Sequence[Any]) -> GraphModule:
        weights = [args[at] for at in self._positions]
        key = tuple(map(id, weights))
        stamps = list(map(_stamp, weights))
        if known := self._versions.get(key):
            changed = known.statistics.changed(args)
            if known.stamps == stamps and not changed:
                return known.module
            pairs = zip(self._positions, known.stamps, stamps, strict=True)
            self._changes.update(changed.union(at for at, old, new in pairs if old != new))
            self._versions.pop(key, None)
        if self._thaw():
            return self._module_for(args)
        storages = [weight.untyped_storage() for weight in weights]
        statistics = writes.Snapshot({at: args[at] for at in self._statistics & {*self._positions}})
        module = self._frozen(args)
        version = _Version(module, stamps, self._watch(key, weights), storages, statistics)
        self._versions[key] = version
        return version.module

    def _frozen(self, args: Sequence[Any]) -> GraphModule:
        module = copy_graph(self._graph)
        inputs = module.graph.find_nodes(op="placeholder")
        # An inference tensor has no version, so a write to it could not be seen.
        weights = {inputs[at]: args[at] for at in self._positions if not args[at].is_inference()}
        if len(weights) < len(self._positions):
            warnings.warn("weights made in inference mode are not frozen", stacklevel=1)
        writes.watch(weights.values())
        history.record(rewrite_graph(module, self._rules, Context(True, weights)))
        return module

    def _watch(self, key: tuple[int, ...], weights: list[Tensor]) -> list[weakref.ref[Tensor]]:
        """Forget a version when one of its weights dies, as another tensor may get its id."""
        versions, changes = self._versions, self._changes

        def watcher(at: int, weight: Tensor) -> weakref.ref[Tensor]:
            def forget(_: Any) -> None:
                versions.pop(key, None)
                changes[at] += 1

            return weakref.ref(weight, forget)

        return list(map(watcher, self._positions, weights))

    def _thaw(self) -> bool:
        """Stop freezing the tensors that keep changing. Returns whether there were any."""
        kept = [at for at in self._positions if self._changes[at] < MAX_CHANGES]
        if thawed := len(self._positions) - len(kept):
            warnings.warn(
                f"{thawed} of the model's tensors changed {MAX_CHANGES} times, "
                "and are no longer frozen",
                stacklevel=1,
            )
            self._positions = kept
            self._versions.clear()
        return bool(thawed)


def _stamp(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version
