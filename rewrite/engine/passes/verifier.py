"""Holds each pass to a well-formed graph, in which every value keeps its shape, dtype and device.

Only what a pass has changed is looked at.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewrite.compat.graphs import is_erased
from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.eager_strides import examples_of
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.report import Place
from rewrite.strict import InternalError
from rewrite.values import Declined, leaves, tensors_in, title

_Call = tuple[Any, Any, Any, Any]
"""A node's target, arguments, keywords and result. fx makes new ones for any change to them."""


class Verifier:
    def __init__(self, facts: GraphFacts) -> None:
        self._facts = facts
        self._seen = {n: (n.target, n.args, n.kwargs, n.meta.get("val")) for n in facts.graph.nodes}

    def check(self, name: str, builds_on_fakes: bool = False) -> None:
        """Raise `InternalError` if the pass of this name has broken the graph.

        With `builds_on_fakes`, the results of new calls come from running them, and are trusted.
        """
        facts = self._facts
        for node in facts.graph.nodes:
            old = self._seen.get(node)
            now = self._seen[node] = node.target, node.args, node.kwargs, node.meta.get("val")
            if node in facts.retyped or (old and all(map(operator.is_, old, now))):
                continue
            for fault in _faults(node, old, facts, builds_on_fakes):
                raise InternalError(f"after {name}, `{title(node)}` at {Place.of(node)} {fault}")
        facts.retyped.clear()


def _faults(node: Node, old: _Call | None, facts: GraphFacts, is_built: bool) -> Iterator[str]:
    fakes, (target, *arguments, held) = facts.fakes, old or (None, (), {}, None)
    if any(is_erased(used) or not used < node for used in node.all_input_nodes):
        yield "uses a value that is not computed before it"
    if held is not None:
        yield from _changes("gives", held, node.meta.get("val"), facts)
    if node.op == "get_attr":
        stored = operator.attrgetter(str(node.target))(facts.module)
        yield from _changes("holds", fakes.of(node), stored, facts)
    elif target == node.target and (pairs := _new_operands(arguments, node)) is not None:
        for a, b in pairs:
            yield from _changes("takes", fakes.of(a), fakes.of(b), facts)
    elif isinstance(node.target, OpOverload) and (old or not is_built):
        with contextlib.suppress(Declined):  # some calls cannot run without a guard
            inferred = fakes.run(node.target, node.args, node.kwargs)
            yield from _changes("gives", fakes.of(node), inferred, facts)


def _new_operands(old: Any, node: Node) -> list[tuple[Node, Node]] | None:
    """The tensor operands that differ, if there are as many. A size may have become a number."""
    was, now = (
        [x for x in leaves(arguments) if isinstance(x, Node) and tensors_in(x.meta.get("val"))]
        for arguments in (old, (node.args, node.kwargs))
    )
    pairs = zip(was, now, strict=False)
    return [(a, b) for a, b in pairs if a is not b] if len(was) == len(now) else None


def _changes(verb: str, old: Any, new: Any, facts: GraphFacts) -> Iterator[str]:
    for a, b in zip(tensors_in(old), tensors_in(new), strict=False):
        if a is not b and not _has_same_type(a, b, facts):
            yield f"{verb} {_type(b)} in place of {_type(a)}"


def _has_same_type(a: Tensor, b: Tensor, facts: GraphFacts) -> bool:
    if (a.dtype, a.device, a.dim()) != (b.dtype, b.device, b.dim()):
        return False
    if a.is_nested or (same := facts.sizes.same_shape(a.shape, b.shape)):
        return True
    # Two forms of one size cannot always be proved equal, but they agree on the example.
    try:
        return same is None and examples_of(a.shape) == examples_of(b.shape)
    except LookupError:  # it depends on data
        return True


def _type(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
