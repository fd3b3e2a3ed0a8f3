"""Where the further outputs of a rule may be: downstream of the tensors that they share."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import TypeVar

from torch.fx import Node

from rewrite.compiler.terms import Term
from rewrite.engine.match import pattern_analysis
from rewrite.engine.match.index import Index
from rewrite.ops import traits
from rewrite.ops.views import View

_T = TypeVar("_T")

MAX_CANDIDATES = 256
MAX_DISTANCE = 4096
"""Nodes between two matches that share no tensor."""


def candidates(
    output: Term,
    shared: Iterable[object],
    covered: Container[Node],
    index: Index,
    seen: set[object],
) -> Iterator[Node]:
    """The nodes that could be the root of `output`, nearest to the shared tensors first."""
    for node in _downstream(output, shared, index, seen):
        views = index.facts.calls.chain(node, View.IDENTITY, View.RESHAPE)
        if _may_match(output, node, index) and not any(value in covered for value in views):
            yield node


def before(output: Term, node: Node, index: Index) -> Iterator[Node]:
    """The same for matches that share nothing. Those after `node` have had their turn."""
    for _ in range(MAX_DISTANCE):
        if (node := node.prev).op == "root":
            return
        if node not in index.facts.dead and _may_match(output, node, index):
            yield node


def _may_match(output: Term, node: Node, index: Index) -> bool:
    has_state = index.automaton.top.subpatterns[output] in index.state(node)
    return has_state and node not in index.facts.copies and index.may_be_root(output, node)


def _downstream(
    output: Term, shared: Iterable[object], index: Index, seen: set[object]
) -> Iterator[Node]:
    """Breadth first, through the calls that a match of `output` could contain."""
    facts, free = index.facts, pattern_analysis.repeated_operators(output) | traits.MAYBE_RESHAPES
    allowed, height = pattern_analysis.operators(output) | free, pattern_analysis.height(output)
    # Each output may take a view of its own.
    chains = (facts.calls.chain(value, View.IDENTITY, View.RESHAPE) for value in shared)
    level = [value for chain in chains for value in chain if type(value) is Node]
    depths = dict.fromkeys(level, 0)
    while level:
        seen.update(level)
        below: dict[Node, None] = {}
        for node in level:
            for user in node.users:
                name = facts.calls.name(user)
                is_inside = user in index.parts and user not in index.ambiguous
                if pattern_analysis.ANY in free and (call := facts.calls.of(user)):
                    is_inside |= traits.is_elementwise(call.op)
                depth = depths[node] + (name not in free and not is_inside)
                if (
                    (name in allowed or pattern_analysis.ANY in allowed or user in index.parts)
                    and user not in facts.dead
                    and depth < depths.get(user, height + 1)
                ):
                    depths[user], below[user] = depth, None
        level = sorted(below, reverse=True)
        yield from level


def earliest(value: _T, covered: Iterable[Node]) -> _T | Node:
    """Of the equal views that the outputs each take for themselves, the one that comes first."""
    if not isinstance(value, Node) or value.target not in traits.STRICT_VIEWS:
        return value
    written, views = (value.target, value.args, value.kwargs), list[Node]([value])
    return min(views + [n for n in covered if (n.target, n.args, n.kwargs) == written])
