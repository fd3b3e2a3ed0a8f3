"""A graph as it was traced, and what has to be known to run it once more than the caller asked."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewrite.compat.fakes import storage_of
from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler.terms import Call, Rule, walk
from rewrite.engine.graph.aliases import Aliases
from rewrite.engine.graph.fakes import Fakes
from rewrite.frontends.check import compare
from rewrite.frontends.check.memory import Footprint
from rewrite.frontends.subgraphs import all_nodes
from rewrite.ops import effects, schemas, traits
from rewrite.ops.effects import Effect
from rewrite.values import tensors_in


class Effects(NamedTuple):
    """What a graph does besides computing its results."""

    written: frozenset[int] = frozenset()
    """The positions of the inputs that it may write."""
    draws: bool = False
    obstacle: str = ""
    """Why it must run only once for each call, if it must."""

    @staticmethod
    def of(module: GraphModule, rules: Sequence[Rule] = ()) -> Effects:
        """Of a graph of ATen calls. An operator that one of the rules may replace has no effect."""
        calls = [node for node in all_nodes(module) if node.op.startswith("call_")]
        matched = {term.op for rule in rules for term in walk(*rule.outputs) if type(term) is Call}
        obstacle = next(filter(None, (_obstacle(node, matched) for node in calls)), "")
        aliases = Aliases(module.graph, Fakes(module))
        inputs = enumerate(module.graph.find_nodes(op="placeholder"))
        written = frozenset(at for at, node in inputs if any(aliases.writers(frozenset([node]))))
        draws = any(effects.waiver_for(node) == "random" for node in calls)
        return Effects(written, draws, obstacle)


def _obstacle(node: Node, matched: set[str]) -> str:
    op, effect = effects.functionalized(node) or node.target, effects.effect_of(node)
    if effect is Effect.PURE or any(effects.subgraphs(node)):
        return ""
    if isinstance(op, OpOverload):
        name = schemas.name_of(op)
        if effect is Effect.UNKNOWN and name not in matched:
            return f"`{name}` may have effects; see rewrite.declare_effects"
        # What PyTorch's own operators do besides is to check, to draw and to write.
        is_own = op.namespace in traits.DOCUMENTED_NAMESPACES and name != "aten._print"
        if is_own or effect is Effect.UNKNOWN:
            return ""
    return f"`{short_name(op)}` has effects"


@dataclass(frozen=True)
class Reference:
    """`call` takes the inputs that the rewritten graph takes. No real tensor is kept here."""

    call: Callable[..., Any]
    effects: Effects
    tolerance: float
    footprint: Footprint

    @staticmethod
    def of(module: GraphModule, rules: Sequence[Rule] = ()) -> Reference:
        """Of a graph of ATen calls."""
        about = compare.tolerance_for(module), Footprint(module.graph)
        return Reference(module.forward, Effects.of(module, rules), *about)

    def with_copies(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, with copies of those that are written. The copies overlap as they do."""
        written = {storage_of(t) for at in self.effects.written for t in tensors_in(inputs[at])}
        tensors = ((at, t) for at, t in enumerate(inputs) if written and isinstance(t, Tensor))
        copies = copy.deepcopy({at: t.detach() for at, t in tensors if storage_of(t) in written})
        return [copies.get(at, value) for at, value in enumerate(inputs)]


class RandomState:
    """That of the CPU's generator, of those on the devices of some inputs, and of those inputs."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        devices = {t.device for t in tensors_in(inputs) if not (t.is_cpu or t.is_meta)}
        self._devices = {device: torch.get_device_module(device) for device in devices}
        self._own = [torch.default_generator, *(x for x in inputs if type(x) is torch.Generator)]
        self._states = self.now()

    def now(self) -> list[Tensor]:
        others = (module.get_rng_state(device) for device, module in self._devices.items())
        return [*(generator.get_state() for generator in self._own), *others]

    def restore(self) -> None:
        states = iter(self._states)
        for generator in self._own:
            generator.set_state(next(states))
        for device, module in self._devices.items():
            module.set_rng_state(next(states), device)
