"""Find the nodes at which a rule's results are: one for each, or any number for a comprehension."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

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

MIN_MATCHES = 2
"""Matches in a group."""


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
        places = siblings.candidates(m, terms.element(term), frame)
        return (m.then(output, term, node, frame, rest) for node in places)
    if type(root) is not Node or root in m.roots:
        return None
    m.record(m.roots, root, None)
    if isinstance(term, Each):
        rest, term = m.then(_others, term, root, frame, rest), term.element(0)[0]
    return m.goal(term, root, frame, rest)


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
            known: lists.Known = {place: [nodes[0] for nodes in parts]}
            return _one_for_each(m, term, known, part.args[1], frame, rest)
    if Node in map(type, siblings.bound_in(term.use, frame)):
        places = siblings.candidates(m, term.use, frame)
    else:
        places = siblings.before(m, term.use, root)
    return _gather(m, term, [root], sorted(places, reverse=True), frame, rest)


def _one_for_each(
    m: Matcher, term: Each, known: lists.Known, done: int | None, frame: Frame, rest: Goal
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


def _gather(
    m: Matcher, term: Each, taken: list[Node], left: list[Node], frame: Frame, rest: Goal
) -> Iterator[Goal]:
    """Take the next node that matches and can join. If the whole is declined, stop short."""
    (use, items), so_far, has_joined = term.element(len(taken)), len(m.covered), False

    def join(m: Matcher, depth: int, at: int, frame: Frame, rest: Goal) -> Outcome:
        nonlocal has_joined
        if not _can_join(m, items, list(m.covered)[so_far:], frame):
            return None
        has_joined, m.cause = True, EVERY_CHOICE
        m.cut(depth)
        return _gather(m, term, [*taken, left[at]], left[at + 1 :], frame, rest)

    for at, node in enumerate(left):
        if not has_joined and siblings.is_free(m, node):
            yield m.then(output, use, node, frame, m.then(join, m.depth, at, frame, rest))
    if len(taken) >= MIN_MATCHES:
        yield m.then(_close, term, sorted(range(len(taken)), key=taken.__getitem__), frame, rest)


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
    users = [user for root in m.roots for user in facts.users(root)]
    read = (arg for node in covered for arg in node.all_input_nodes if arg not in covered)
    late = [arg for arg in read if users and not siblings.earliest(arg, covered) < min(users)]
    return all(facts.constants.origin(arg) is not Origin.INPUT for arg in late)


def _close(m: Matcher, term: Each, order: Sequence[int], frame: Frame, rest: Goal) -> Outcome:
    m.bind(term, [frame.values[term.element(at)[0]] for at in order], frame)
    return lists.collect(m, term, order, frame, rest)
