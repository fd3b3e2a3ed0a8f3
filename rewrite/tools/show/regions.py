"""Choose the calls that `show` prints, and cut them into fragments that a rule can match."""

from __future__ import annotations

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from torch.fx import Node

from rewrite.compiler.terms import post_order
from rewrite.diagnostics import did_you_mean
from rewrite.engine.graph.aliases import reads_metadata
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.report import frames_of, modules_of
from rewrite.tools.printer import blocks
from rewrite.tools.printer.expressions import Unspellable


class NothingToShow(LookupError):
    """A module, a node or a line has no call in the graph."""


def under(path: str, nodes: Sequence[Node]) -> list[Node]:
    """The calls of a module. Its path may lack its first parts, if no other ends that way."""
    paths = dict.fromkeys(module for node in nodes for module in modules_of(node).values())
    meant = [path] if path in paths else [p for p in paths if p.endswith(f".{path}")]
    if len(meant) > 1:
        more = ", ..." * (len(meant) > 4)
        raise NothingToShow(f"`{path}` may be any of {', '.join(meant[:4])}{more}")
    if not meant:
        top = ", ".join(p for p in paths if p and "." not in p)
        hint = did_you_mean(path, paths, f"at the top are: {top}" if top else "this graph has none")
        raise NothingToShow(f"no module `{path}` makes a call; {hint}")
    return [node for node in nodes if meant[0] in modules_of(node).values()]


def at(place: str, nodes: Sequence[Node]) -> list[Node]:
    """The call with this name, or those that `FILE:LINE` makes in the first module to run it."""
    if named := [node for node in nodes if node.name == place]:
        return named[:1]
    file, _, line = place.rpartition(":")
    if not (file and line.isdecimal()):
        hint = did_you_mean(place, (n.name for n in nodes), "name a step, or give FILE:LINE")
        raise NothingToShow(f"no call `{place}`; {hint}")

    def lines(node: Node) -> list[int]:
        frames = frames_of(node)
        return [n for path, n in frames if os.path.basename(path) == os.path.basename(file)]

    found = [node for node in nodes if int(line) in lines(node)]
    if not found:
        nearest = min(
            (n for c in nodes for n in lines(c)), key=lambda n: abs(n - int(line)), default=0
        )
        hint = f"the nearest is line {nearest}" if nearest else "none comes from that file"
        raise NothingToShow(f"no call comes from {place}; {hint}")
    return [node for node in found if modules_of(node) == modules_of(found[0])]


def around(centre: Sequence[Node], depth: int, among: Collection[Node]) -> set[Node]:
    """These calls, and those that are up to `depth` steps before or after them."""

    def reach(neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
        found = edge = set(centre)
        for _ in range(min(depth, len(among))):
            edge = {other for n in edge for other in neighbours(n) if other in among} - found
            found |= edge
        return found

    return reach(lambda node: node.all_input_nodes) | reach(lambda node: node.users)


def obstacle(node: Node, facts: GraphFacts) -> str | None:
    """Why no rule can have this call."""
    try:
        blocks.written_arguments(node, facts)
    except Unspellable as error:
        return str(error)
    return None


def fragments(chosen: Iterable[Node], facts: GraphFacts, module: str | None) -> list[list[Node]]:
    """Connected calls, in the graph's order.

    A fragment ends where a value leaves the chosen calls, and comes back by way of others.
    """
    whole = set(map(_call_of, chosen))
    inside: dict[Node, None] = {}
    level: dict[Node, int] = {}
    groups: dict[tuple[str, int], list[Node]] = defaultdict(list)
    for node in facts.graph.nodes:
        args = blocks.operands(node, facts) if node.op == "call_function" else []
        if node.target is operator.getitem:
            is_inside = node.args[0] in inside and blocks.is_step(node, facts)
        else:
            is_inside = node in whole and not obstacle(node, facts)
        levels = [level[a] + (is_inside and a not in inside) for a in args if a in level]
        if is_inside or levels:
            level[node] = max(levels, default=0)
        if is_inside:
            inside[node] = None
    for node in reversed(inside):  # what only a later fragment reads, such as a weight's view
        users = [level[user] for user in node.users if user in inside]
        is_free = all(user in inside for user in _readers(node, facts))
        if users and is_free and not blocks.written_arguments(node, facts):
            level[node] = max(level[node], min(users))
    for node in inside:
        groups[_visit(_call_of(node), module), level[_call_of(node)]].append(node)
    parts = (part for group in groups.values() for part in _connected(group, facts))
    return sorted(parts, key=operator.itemgetter(-1))


def _call_of(node: Node) -> Node:
    """One of several results goes with the call that gives it."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _visit(node: Node, module: str | None) -> str:
    """Tells apart the calls of a module that runs several times."""
    own = (key for key, path in modules_of(node).items() if f".{path}".endswith(f".{module}"))
    return next(own, "")


def _readers(node: Node, facts: GraphFacts) -> list[Node]:
    def reads(user: Node) -> bool:
        if blocks.is_step(user, facts):
            return node in blocks.operands(user, facts)
        return user not in facts.dead and not reads_metadata(user)

    return [user for user in node.users if reads(user)]


def _connected(nodes: Sequence[Node], facts: GraphFacts) -> Iterable[list[Node]]:
    """Calls are connected if one reads the other, or both read the same tensor."""
    left = set(nodes)

    def neighbours(node: Node) -> list[Node]:
        near = [node, *blocks.operands(node, facts)]
        return [n for n in (*near, *(u for n in near for u in _readers(n, facts))) if n in left]

    for node in nodes:
        if node in left:
            part = set(post_order([node], neighbours))
            left -= part
            yield sorted(part)


def results(nodes: Sequence[Node], facts: GraphFacts) -> list[Node]:
    """The calls of a fragment that the rest of the graph reads.

    A result that another is computed from comes later, where the matcher has found it.
    """
    inside = set(nodes)
    tensors = [node for node in nodes if facts.fakes.tensor(node) is not None]
    found = [node for node in tensors if not inside.issuperset(_readers(node, facts))]
    if not (found or any(blocks.written_arguments(node, facts) for node in nodes)):
        found = tensors[-1:]  # only its shape is read

    def inner(node: Node) -> list[Node]:
        return [arg for arg in node.all_input_nodes if arg in inside]

    earlier = set(post_order([arg for node in found for arg in inner(node)], inner))
    return sorted(found, key=earlier.__contains__)
