"""For a softmax or a norm that is left, the rule that gets furthest, and where it stops."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.terms import Rule, Term
from rewrite.engine.match import pattern_analysis
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.index import Index
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.matches import matches
from rewrite.engine.match.search import EVERY_CHOICE, Goal
from rewrite.ops import traits
from rewrite.tools.explain.forgiving import Fault, Mismatch
from rewrite.values import Declined, Value

_MAX_ROOTS = 16
_SHARE = 0.02  # of a search's usual steps


@dataclass(frozen=True)
class Furthest:
    """`mismatch` is None if nothing after the anchor could be the rule's result."""

    rule: Rule
    anchor: Node
    mismatch: Mismatch | None
    progress: tuple[bool, int]
    """Whether the search got to the anchor, and how many calls it had matched by then."""


def unexplained(rules: Sequence[Rule], index: Index, told: Container[Node]) -> Iterator[Furthest]:
    facts = index.facts
    for node in facts.graph.nodes:
        name = facts.calls.name(node) if node.op == "call_function" else None
        if name not in traits.LANDMARKS or node in told or node in facts.made or node in facts.dead:
            continue
        if name in traits.ROOTS and not _is_of_a_reduction(node, index):
            continue
        found = [
            furthest(rule, node, index)
            for rule in rules
            if name in pattern_analysis.operators(rule.outputs[0])
        ]
        if found and None not in found:  # a rule that matches has said why it declines
            yield max(filter(None, found), key=lambda stuck: stuck.progress)


def _is_of_a_reduction(root: Node, index: Index) -> bool:
    calls, near = index.facts.calls, [root]
    for node in near:
        near += node.all_input_nodes if len(near) < _MAX_ROOTS else ()
    return any(calls.name(node) in traits.ALONG_AXES | {"aten.var_mean"} for node in near)


def following(anchor: Node) -> list[Node]:
    """A call and the nearest of those that depend on it."""
    after = [anchor]
    for node in after:
        after += [user for user in node.users if user not in after][: _MAX_ROOTS - len(after)]
    return after


def furthest(rule: Rule, anchor: Node, index: Index) -> Furthest | None:
    after, best = following(anchor), Furthest(rule, anchor, None, (False, 0))
    for root in after:
        if index.may_be_root(rule.outputs[0], root):
            search = _Probe(rule, index, best, set(after))
            with contextlib.suppress(Declined):
                if any(anchor in match.covered for match in matches(search, root)):
                    return None
            best = search.best
    return best


class _Probe(Matcher):
    """Keeps the mismatch at which most had matched, among those that concern the anchor."""

    def __init__(self, rule: Rule, index: Index, best: Furthest, after: set[Node]) -> None:
        super().__init__(rule, index)
        self.best, self.share, self._after = best, _SHARE, after

    def may_match(self, term: Term | terms.Case, value: Any, frame: Frame) -> bool:
        return True

    def miss(self, wanted: Any, found: Any, frame: Frame, rest: Goal | None) -> Goal | None:
        self.cause, anchor, best = EVERY_CHOICE, self.best.anchor, self.best.progress
        is_on_the_way = isinstance(found, Node) and found in self._after
        if anchor not in self.covered and not is_on_the_way:
            return None
        steps = sum(map(self.facts.calls.computes, self.covered))
        is_other_call = isinstance(wanted, terms.Call | terms.Item) and isinstance(found, Value)
        is_written = self.requests is not None
        progress = anchor in self.covered, 3 * steps + is_other_call + 2 * isinstance(wanted, tuple)
        # Optional steps are tried first, so the last to fail at a place is the one that is needed.
        if steps and (progress > best or (is_other_call and progress == best and is_written)):
            fault = Fault.OTHER_CALL if is_other_call else Fault.of(wanted)
            wanted = self._outermost(wanted, found, frame) if is_other_call else wanted
            mismatch = Mismatch(fault, wanted, found, frame, None, dict(frame.values))
            self.best = Furthest(self.rule, anchor, mismatch, progress)
        return None

    def _outermost(self, term: Term, value: Value, frame: Frame) -> Term:
        """The use of a pattern that a call is only one case of."""
        while frame.use and frame.caller and value in self.through_identities(frame.subject):
            term, frame = frame.use, frame.caller
        return term
