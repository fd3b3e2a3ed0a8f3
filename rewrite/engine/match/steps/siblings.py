"""Where the further outputs of a rule may be: downstream of the tensors that they share."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch.fx import Node

from rewrite.compiler.terms import Term
from rewrite.engine.match import pattern_analysis
from rewrite.engine.match.index import Index
from rewrite.ops import traits
from rewrite.ops.views import View

MAX_CANDIDATES = 256
MAX_DISTANCE = 4096
"""Nodes between two matches that share no tensor."""


def candidates(
    output: Term, shared: Iterable[Any], covered: Container[Node], index: Index, seen: set[Any]
) -> Iterator[Node]:
    """The nodes that could be the root of `output`, nearest to the shared tensors first."""
    facts, roots, form = (
        index.facts,
        pattern_analysis.roots(output),
        index.automaton.top.forms[output],
    )
    for node in _downstream(output, shared, index, seen):
        may_be_root = roots is None or facts.calls.name(node) in roots or node in index.wholes
        if node in facts.copies or not may_be_root:
            continue
        views = facts.calls.chain(node, View.IDENTITY, View.RESHAPE)
        if not any(value in covered for value in views) and form in index.state(node):
            yield node


def before(output: Term, root: Node, index: Index) -> Iterator[Node]:
    """The same for matches that share nothing. Those after `root` have had their turn."""
    facts, roots, form = (
        index.facts,
        pattern_analysis.roots(output),
        index.automaton.top.forms[output],
    )
    node = root.prev
    for _ in range(MAX_DISTANCE):
        if node.op == "root":
            return
        is_call = node.op == "call_function" and node not in facts.dead and node not in facts.copies
        may_be_root = roots is None or facts.calls.name(node) in roots or node in index.wholes
        if is_call and may_be_root and form in index.state(node):
            yield node
        node = node.prev


def _downstream(
    output: Term, shared: Iterable[Any], index: Index, seen: set[Any]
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
                is_inside = user in index.parts and user not in index.wholes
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


def earliest(value: Any, covered: Iterable[Node]) -> Any:
    """Of the equal views that the outputs each take for themselves, the one that comes first."""
    if type(value) is not Node or value.target not in traits.STRICT_VIEWS:
        return value
    written = value.target, value.args, value.kwargs
    return min([value, *(n for n in covered if (n.target, n.args, n.kwargs) == written)])
