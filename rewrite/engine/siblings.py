"""Where the further outputs of a rule may be: downstream of the tensors that they share."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from torch.fx import Node

from rewrite.compiler.terms import Term
from rewrite.engine import outlines
from rewrite.engine.calls import Step
from rewrite.engine.facts import GraphFacts

MAX_CANDIDATES = 256


def candidates(
    output: Term, shared: Iterable[Any], covered: Container[Node], facts: GraphFacts, seen: set[Any]
) -> list[Node]:
    """The nodes that could be the root of `output`, nearest to the shared tensors first."""
    level = [value for value in shared if type(value) is Node]
    reached = dict.fromkeys(level)
    found: list[Node] = []
    for _ in range(outlines.height(output)):
        seen.update(level)
        users = (user for node in level for user in node.users if user not in facts.dead)
        level = [user for user in dict.fromkeys(users) if user not in reached]
        level = sorted(level[: max(0, MAX_CANDIDATES - len(found))], reverse=True)
        reached.update(dict.fromkeys(level))
        found += level
    roots = outlines.roots(output)
    return [
        node
        for node in found
        if not any(
            value in covered for value in facts.calls.chain(node, Step.IDENTITY, Step.RESHAPE)
        )
        and node not in facts.copies
        and (roots is None or facts.calls.name(node) in roots)
    ]
