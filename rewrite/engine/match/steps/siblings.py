"""Where the further outputs of a rule may be: downstream of the tensors that they share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch.fx import Node

from rewrite.compiler.terms import Term, walk
from rewrite.engine.match import pattern_analysis
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Matcher
from rewrite.ops import traits
from rewrite.ops.views import View
from rewrite.values import leaves

_T = TypeVar("_T")

MAX_CANDIDATES = 256
MAX_DISTANCE = 4096
"""Nodes between two matches that share no tensor."""


def candidates(m: Matcher, term: Term, frame: Frame) -> list[Node]:
    """The nodes that could be the root of a term, nearest to the shared tensors first."""
    output = getattr(term, "like", None) or term
    nearby = _downstream(m, output, bound_in(term, frame))
    return _first_of(m, output, (node for node in nearby if is_free(m, node)))


def before(m: Matcher, output: Term, root: Node) -> list[Node]:
    """The same for matches that share nothing. Those after `root` have had their turn."""
    return _first_of(m, output, (node for node in _earlier(root) if node not in m.facts.dead))


def bound_in(term: Term, frame: Frame) -> list[object]:
    return leaves([frame.values.get(part) for part in walk(term)])


def is_free(m: Matcher, node: Node) -> bool:
    """Whether the match covers neither a node nor what it is a view of."""
    return m.covered.keys().isdisjoint(m.facts.calls.chain(node, View.IDENTITY, View.RESHAPE))


def _first_of(m: Matcher, output: Term, nodes: Iterable[Node]) -> list[Node]:
    index, found = m.index, list[Node]()
    for node in nodes:
        has_state = index.automaton.top.subpatterns[output] in index.state(node)
        if has_state and node not in m.facts.copies and index.may_be_root(output, node):
            if len(found) == MAX_CANDIDATES:
                m.builder.limit = f"only {len(found)} places are tried for a further result"
                break
            found.append(node)
    return found


def _earlier(node: Node) -> Iterator[Node]:
    for _ in range(MAX_DISTANCE):
        if (node := node.prev).op == "root":
            return
        yield node


def _downstream(m: Matcher, output: Term, shared: Iterable[object]) -> Iterator[Node]:
    """Breadth first, through the calls that a match of `output` could contain."""
    facts, index = m.facts, m.index
    free = pattern_analysis.repeated_operators(output) | traits.MAYBE_RESHAPES
    allowed, height = pattern_analysis.operators(output) | free, pattern_analysis.height(output)
    # Each output may take a view of its own.
    chains = (facts.calls.chain(value, View.IDENTITY, View.RESHAPE) for value in shared)
    level = [value for chain in chains for value in chain if type(value) is Node]
    depths = dict.fromkeys(level, 0)
    while level:
        m.seen.update(level)
        below: dict[Node, None] = {}
        for node in level:
            for user in facts.users(node):
                name = facts.calls.name(user)
                is_inside = user in index.parts and user not in index.ambiguous
                if pattern_analysis.ANY in free and (call := facts.calls.of(user)):
                    is_inside |= traits.is_elementwise(call.op)
                depth = depths[node] + (name not in free and not is_inside)
                may_pass = name in allowed or pattern_analysis.ANY in allowed or user in index.parts
                if may_pass and depth < depths.get(user, height + 1):
                    depths[user], below[user] = depth, None
        level = sorted(below, reverse=True)
        yield from level


def earliest(value: _T, covered: Iterable[Node]) -> _T | Node:
    """Of the equal views that the outputs each take for themselves, the one that comes first."""
    if not isinstance(value, Node) or value.target not in traits.STRICT_VIEWS:
        return value
    written, views = (value.target, value.args, value.kwargs), list[Node]([value])
    return min(views + [n for n in covered if (n.target, n.args, n.kwargs) == written])
