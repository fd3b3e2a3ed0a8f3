"""For a profile: where in the model, and in the rewritten graph, each step of a program is from."""

from __future__ import annotations

import os
from contextvars import ContextVar
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from rewrite.engine.apply.legality import Plan
from rewrite.engine.apply.splice import Change
from rewrite.engine.driver import Observer
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.report import Place
from rewrite.ops import traits
from rewrite.runtime.program import Program

are_kept = ContextVar("are_kept", default=False)
"""While they are, no program is for the cache."""


@dataclass(frozen=True)
class Origin:
    place: Place
    node: Node
    context: Context


class Origins(Observer):
    """A fused call belongs to the module that holds its products, since those take the time."""

    def __init__(self) -> None:
        self._modules: dict[Node, list[str]] = {}
        self._products: list[list[str]] = []

    def before_rewrite(self, plan: Plan, facts: GraphFacts) -> None:
        self._products = [
            self._modules.get(node) or Place.of(node).module.split(".")
            for node in plan.match.covered
            if node in self._modules or facts.calls.name(node) in traits.LOWERED
        ]

    def after_rewrite(self, plan: Plan, change: Change) -> None:
        if common := os.path.commonprefix(self._products):  # noqa: RUF071  (of lists)
            fused = (node for node in change.made if traits.is_fused(node.target))
            self._modules.update({node: list(common) for node in fused})

    def added(self, program: Program, graph: Graph, context: Context) -> Program:
        origins = {}
        for node in graph.nodes:
            place = Place.of(node)
            place = replace(place, module=".".join(self._modules.get(node, [place.module])))
            origins[node.name] = Origin(place, node, context)
        return replace(program, steps=[s._replace(origin=origins[s.node]) for s in program.steps])
