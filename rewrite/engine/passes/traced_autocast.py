"""Graphs that were traced under autocast, whose calls change dtypes with no cast to show for it.

A rule sees only what a graph says. So such a graph is given the dtypes that it has without
autocast, and `autocast.py` keeps the others. If it cannot run without, or is the body of an
autocast region, autocast's casts are written out.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from rewrite.compat.decompositions import has_autocast_kernel
from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.facts import ORIGIN
from rewrite.engine.graph.fakes import Fakes, dtypes_in, float_dtypes_in
from rewrite.ops import traits
from rewrite.values import Declined

_is_autocast = functools.cache(has_autocast_kernel)


class Explicit:
    """Makes a graph's dtypes follow from its calls. `undo` is for when no rule has fired."""

    def __init__(self, graph: Graph, fakes: Fakes, is_region: bool) -> None:
        self._graph, self._fakes = graph, fakes
        self._traced: dict[Node, Any] = {}
        self._added: list[Node] = []
        changed = [node for node in graph.nodes if self._operands_to_cast(node)]
        if changed and (is_region or not self._retype()):
            for node in changed:
                self._write_casts(node)

    def undo(self) -> None:
        while self._traced:
            self._fakes.update(*self._traced.popitem())
        for cast in self._added:
            cast.replace_all_uses_with(cast.all_input_nodes[0])
            self._graph.erase_node(cast)

    def _operands_to_cast(self, node: Node) -> list[Node]:
        op, result = node.target, self._fakes.tensor(node)
        if result is None or not isinstance(op, OpOverload) or not _is_autocast(op, result.device):
            return []
        floats = {arg: float_dtypes_in(self._fakes.tensor(arg)) for arg in node.all_input_nodes}
        others = [arg for arg, own in floats.items() if own - {result.dtype, torch.float64}]
        return others if others and not self._explains_itself(node, result) else []

    def _explains_itself(self, node: Node, result: torch.Tensor) -> bool:
        """Whether the call has these dtypes without autocast. Fake products take any."""
        if traits.needs_one_dtype(node.target) and result.is_floating_point():
            return False
        try:
            plain = self._fakes.run(node.target, node.args, node.kwargs)
        except Declined:
            return not result.is_floating_point()
        return bool(plain.dtype == result.dtype)

    def _retype(self) -> bool:
        """Give each node its dtype without autocast, unless the graph fails there."""
        for node in self._graph.nodes:
            is_reached = not self._traced.keys().isdisjoint(node.all_input_nodes)
            if node.op != "call_function" or not (is_reached or self._operands_to_cast(node)):
                continue
            try:
                held = self._without_autocast(node)
            except Declined:
                self.undo()
                return False
            if dtypes_in(held) != dtypes_in(self._fakes.of(node)):
                self._traced[node] = self._fakes.of(node)
                self._fakes.update(node, held)
        return True

    def _without_autocast(self, node: Node) -> Any:
        op = node.target
        if not (isinstance(op, OpOverload) or op is operator.getitem):
            raise Declined("build", "the dtypes cannot be followed through a body")
        is_mixed = len(float_dtypes_in(self._fakes.of_arguments(node.args, node.kwargs))) > 1
        if node.meta.get("unbacked_bindings") or (is_mixed and traits.needs_one_dtype(op)):
            raise Declined("build", "the call needs autocast")
        return self._fakes.run(op, node.args, node.kwargs)

    def _write_casts(self, node: Node) -> None:
        dtype = self._fakes.of(node).dtype
        for arg in self._operands_to_cast(node):
            with self._graph.inserting_before(node):
                call = torch.ops.aten._to_copy.default, (arg,), {"dtype": dtype}
                cast = self._graph.call_function(*call)
            cast.meta = {key: node.meta[key] for key in ORIGIN if key in node.meta}
            cast.meta["val"] = self._fakes.run(*call)
            node.replace_input_with(arg, cast)
            self._added.append(cast)
