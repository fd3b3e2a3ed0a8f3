"""Find the nodes at which a rule's results are: one for each, or any number for a comprehension."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.terms import Each, Term
from rewrite.engine.graph import statements
from rewrite.engine.graph.aliases import real_users
from rewrite.engine.graph.constants import Origin
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.search import EVERY_CHOICE, Goal, Outcome
from rewrite.engine.match.steps import lists, siblings
from rewrite.ops import effects
from rewrite.ops.views import View
from rewrite.values import leaves

MIN_MATCHES = 2
"""Matches in a group."""


class _Group(NamedTuple):
    """The roots so far, and the nodes that are yet to be tried."""

    taken: tuple[Node, ...]
    left: Sequence[Node]


def call_of(m: Matcher, term: Term) -> Node:
    """The node of a call of the rule's, also where the list of its results was matched."""
    run = statements.run_of_results(m.facts, m.top.values[term])
    return run.call if run else m.top.values[term]


def output(m: Matcher, term: Term, root: Node | None, frame: Frame, rest: Goal) -> Outcome:
    if m.roots:  # where a further output may be depends on all that has matched so far
        m.cause = EVERY_CHOICE
    if isinstance(term, terms.Updated):  # it has a node of its own only in a functional graph
        if effects.written_by(call_of(m, term.statement)):
            return rest
        if term in frame.values:
            m.record(m.roots, frame.values[term], None)
            return rest
        term = term.args[0]
    if root is None and term in frame.values:
        root = call_of(m, term)
    elif root is None:
        if isinstance(term, Each) and (known := lists.known_sources(m, term, frame)):
            return _one_for_each(m, term, known, None, frame, rest)
        places = _candidates(m, terms.element(term), frame)
        return (m.then(output, term, node, frame, rest) for node in places)
    if type(root) is not Node or root in m.roots:
        return None
    m.record(m.roots, root, None)
    if isinstance(term, Each):
        rest, term = m.then(_others, term, root, frame, rest), term.element(0)[0]
    return m.goal(term, root, frame, rest)


def _candidates(m: Matcher, term: Term, frame: Frame) -> list[Node]:
    bound = leaves([frame.values.get(part) for part in terms.walk(term)])
    written = getattr(term, "like", None) or term
    nearby = siblings.candidates(written, bound, m.covered, m.index, m.seen)
    return _first_of(m, nearby)


def _first_of(m: Matcher, places: Iterator[Node]) -> list[Node]:
    first = list(itertools.islice(places, siblings.MAX_CANDIDATES))
    if next(places, None):
        m.builder.limit = f"only {len(first)} places are tried for a further result"
    return first


def _others(m: Matcher, term: Each, root: Node, frame: Frame, rest: Goal) -> Outcome:
    """The first match of a comprehension is found. What the others are depends on its list."""
    m.cause = EVERY_CHOICE
    for place, source in enumerate(term.args):
        if isinstance(source, terms.Call):
            item = frame.values.get(term.element(0)[1][place])
            part = m.facts.calls.chain(item, View.IDENTITY)[-1]
            if getattr(part, "target", None) is not operator.getitem:
                return None
            parts = statements.results(m.facts, part.args[0])
            if not all(parts):
                return None
            known: dict[int, Sequence[object]] = {place: [nodes[0] for nodes in parts]}
            return _one_for_each(m, term, known, part.args[1], frame, rest)
    shared = leaves([frame.values.get(part) for part in terms.walk(term.use)])
    if any(type(value) is Node for value in shared):
        places = _candidates(m, term.use, frame)
    else:
        places = _first_of(m, siblings.before(term.use, root, m.index))
    return _gather(m, term, _Group((root,), sorted(places, reverse=True)), frame, rest)


def _one_for_each(
    m: Matcher,
    term: Each,
    known: dict[int, Sequence[object]],
    done: int | None,
    frame: Frame,
    rest: Goal,
) -> Goal:
    """A match for each item of a known list. That for the item at `done` is the first."""
    order = list(range(len(next(iter(known.values())))))
    if done is not None:
        order.insert(done, order.pop(0))
    rest = m.then(_close, term, order, frame, rest)
    for at, element in reversed(list(enumerate(order))):
        if at != done:
            use, items = term.element(element)
            rest = m.then(output, use, None, frame, rest)
            for place, values in known.items():
                rest = m.goal(items[place], values[at], frame, rest)
    return rest


def _gather(m: Matcher, term: Each, group: _Group, frame: Frame, rest: Goal) -> Iterator[Goal]:
    """Take the next node that matches and can join. If the whole is declined, stop short."""
    m.cause = EVERY_CHOICE
    count, accepted = len(group.taken), list[bool]()

    def accept(
        m: Matcher, depth: int, state: tuple[_Group, int], frame: Frame, rest: Goal
    ) -> Outcome:
        if not _can_join(m, term.element(count)[1], list(m.covered)[state[1] :], frame):
            return None
        accepted.append(True)
        m.cut(depth)
        return _gather(m, term, state[0], frame, rest)

    def attempts() -> Iterator[Goal]:
        for at, node in enumerate(group.left):
            views = m.facts.calls.chain(node, View.IDENTITY, View.RESHAPE)
            if not accepted and m.covered.keys().isdisjoint(views):
                state = _Group((*group.taken, node), group.left[at + 1 :]), len(m.covered)
                joined = m.then(accept, m.depth, state, frame, rest)
                yield m.then(output, term.element(count)[0], node, frame, joined)
        if count >= MIN_MATCHES:
            order = sorted(range(count), key=group.taken.__getitem__)
            yield m.then(_close, term, order, frame, rest)

    return attempts()


def _can_join(m: Matcher, items: Sequence[terms.Var], new: list[Node], frame: Frame) -> bool:
    """Whether the group could still be replaced at one place, with these nodes in it."""
    facts, covered = m.facts, m.covered
    for var in items if facts.constants.freeze else ():
        value = frame.values.get(var)
        if getattr(var.declared.type, "frozen", False) and not m.builder.is_frozen(value):
            return False
    for node in new:
        outside = [u for u in real_users(node) if u not in covered and u not in facts.dead]
        is_shared = outside and node not in m.roots and facts.calls.computes(node)
        if is_shared and "shared" not in m.rule.waivers:
            return False
        if not m.roots.keys().isdisjoint(node.all_input_nodes):
            return False
    users = [u for root in m.roots for u in root.users if u not in facts.dead]
    read = (arg for node in covered for arg in node.all_input_nodes if arg not in covered)
    late = [arg for arg in read if users and not siblings.earliest(arg, covered) < min(users)]
    return all(facts.constants.origin(arg) is not Origin.INPUT for arg in late)


def _close(m: Matcher, term: Each, order: Sequence[int], frame: Frame, rest: Goal) -> Outcome:
    m.bind(term, [frame.values[term.element(at)[0]] for at in order], frame)
    return lists.collect(m, term, order, frame, rest)
