"""Holds each pass to a well-formed graph, in which every value keeps its shape, dtype and device.

Only what a pass has changed is looked at.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from rewrite.compat.graphs import is_erased
from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.eager_strides import examples_of
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.report import Place
from rewrite.strict import InternalError
from rewrite.values import Declined, leaves, tensors_in, title


class _Call(NamedTuple):
    """A node as it was. fx makes new `args` and `kwargs` for any change to them."""

    target: Any
    args: Any
    kwargs: Any
    held: Any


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
            old, now = (
                self._seen.get(node),
                (node.target, node.args, node.kwargs, node.meta.get("val")),
            )
            if old and all(map(operator.is_, old, now)):
                continue
            self._seen[node] = now
            faults = _faults(node, old and _Call(*old), facts, builds_on_fakes)
            if node not in facts.retyped and (fault := next(faults, None)):
                raise InternalError(f"after {name}, `{title(node)}` at {Place.of(node)} {fault}")
        facts.retyped.clear()


def _faults(node: Node, old: _Call | None, facts: GraphFacts, is_built: bool) -> Iterator[str]:
    fakes = facts.fakes
    if any(is_erased(used) or not used < node for used in node.all_input_nodes):
        yield "uses a value that is not computed before it"
    if old and old.held is not None:
        yield from _changes("gives", old.held, node.meta.get("val"), facts)
    if node.op == "get_attr":
        stored = operator.attrgetter(str(node.target))(facts.module)
        yield from _changes("holds", fakes.of(node), stored, facts)
    elif old and old.target == node.target and (pairs := _operand_pairs(old, node)) is not None:
        for a, b in pairs:
            yield from _changes("takes", fakes.of(a), fakes.of(b), facts)
    elif isinstance(node.target, OpOverload) and (old or not is_built):
        with contextlib.suppress(Declined):  # some calls cannot run without a guard
            inferred = fakes.run(node.target, node.args, node.kwargs)
            yield from _changes("gives", fakes.of(node), inferred, facts)


def _operand_pairs(old: _Call, new: Node) -> list[tuple[Node, Node]] | None:
    """The tensor operands that differ, if there are as many. A size may have become a number."""
    was, now = (
        [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Node) and _has_tensors(x)]
        for call in (old, new)
    )
    pairs = zip(was, now, strict=False)
    return [(a, b) for a, b in pairs if a is not b] if len(was) == len(now) else None


def _has_tensors(node: Node) -> bool:
    return isinstance(held := node.meta.get("val"), Tensor) or bool(tensors_in(held))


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
