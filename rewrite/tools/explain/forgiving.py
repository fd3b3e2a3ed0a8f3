"""The engine's matcher, allowed to overlook one mismatch, which it records."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.terms import Condition, Rule, Term, Var
from rewrite.engine.match.budget import Budget
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.index import Index
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.matches import Match, matches
from rewrite.engine.match.search import EVERY_CHOICE, MAX_STEPS, Goal, Outcome
from rewrite.values import Declined, Value

_MAX_MATCHES = 48
_STAND_INS = {"Scalar": 1.0, "Int": 1}


class Fault(enum.IntEnum):
    """Of two ways to read one fragment, the one with the earlier fault is the better."""

    ARGUMENT = enum.auto()
    NOT_A_NUMBER = enum.auto()
    CONDITION = enum.auto()
    OTHER_VALUE = enum.auto()
    EXTRA_CALL = enum.auto()
    OTHER_CALL = enum.auto()

    @staticmethod
    def of(wanted: Any) -> Fault:
        """For what the matcher has missed, if that is not a call."""
        if isinstance(wanted, tuple):
            return Fault.ARGUMENT
        return Fault.CONDITION if isinstance(wanted, Condition) else Fault.OTHER_VALUE


@dataclass(frozen=True)
class Mismatch:
    fault: Fault
    wanted: Any  # a term, a type, a condition, or a call with the name of its argument
    found: Any
    frame: Frame
    node: Value | None  # the call at which the search stood
    known: dict[Term, Any] = field(default_factory=dict)  # what the frame had bound


@dataclass(frozen=True)
class Nearly:
    match: Match
    mismatch: Mismatch
    steps: int


def nearest(rule: Rule, root: Node, index: Index, budget: Budget) -> Nearly | None:
    """The largest match at a node that has one fault, unless there is a match with none."""
    exact, matcher = Matcher(rule, index), _Forgiving(rule, index)
    exact.share = matcher.share = budget.share(rule, root)
    found = []
    try:
        if next(matches(exact, root), None):
            return None
        for match in itertools.islice(matches(matcher, root), _MAX_MATCHES):
            found.append(matcher.nearly(match))
    except Declined:  # the limit on backtracking: what was found so far still stands
        pass
    finally:
        used = (exact.steps + matcher.steps) / MAX_STEPS
        budget.waste(rule, root, exact.seen | matcher.seen, used)
    size = sum(isinstance(term, terms.Call | terms.Use) for term in terms.walk(*rule.outputs))
    near = [nearly for nearly in found if nearly.steps - 1 >= _enough(nearly.mismatch, size)]
    return max(near, key=lambda nearly: (_matched(nearly), -nearly.mismatch.fault), default=None)


def _enough(mismatch: Mismatch, size: int) -> int:
    """How many steps must match for a fragment to resemble a rule of that size."""
    if mismatch.fault is Fault.OTHER_CALL:
        return max(2, min(4, size - 1))
    # The types and conditions of a pattern often just keep it from matching everything.
    is_filter = mismatch.frame.use and mismatch.fault in (Fault.CONDITION, Fault.OTHER_VALUE)
    return 2 if is_filter or mismatch.fault is Fault.EXTRA_CALL else min(2, size - 1)


def _matched(nearly: Nearly) -> int:
    return nearly.steps - (nearly.mismatch.fault >= Fault.EXTRA_CALL)


class _Forgiving(Matcher):
    is_strict = False

    def __init__(self, rule: Rule, index: Index) -> None:
        super().__init__(rule, index)
        self._forgiven: dict[None, Mismatch] = {}  # a table, so that backtracking takes it back

    def restart(self) -> None:
        super().restart()
        self.cause = EVERY_CHOICE  # whether a mismatch is the first depends on all that came before

    def nearly(self, match: Match) -> Nearly:
        mismatch = self._forgiven[None]
        mismatch = replace(mismatch, known=dict(mismatch.frame.values))
        nodes = {*match.covered, *[mismatch.node] * (mismatch.fault >= Fault.EXTRA_CALL)}
        return Nearly(match, mismatch, sum(map(self.facts.calls.computes, nodes)))

    def _forgive(self, fault: Fault, wanted: Any, found: Any, frame: Frame) -> None:
        is_at_a_call = fault in (Fault.ARGUMENT, Fault.EXTRA_CALL, Fault.OTHER_CALL)
        node = found if is_at_a_call else next(reversed(self.covered), None)
        self.record(self._forgiven, None, Mismatch(fault, wanted, found, frame, node))

    def miss(self, wanted: Any, found: Any, frame: Frame, rest: Goal | None) -> Goal | None:
        if rest is None:
            return None
        if earlier := self._forgiven.get(None):
            # A condition on the number that stands in for a tensor is not a second fault.
            is_same = earlier.fault is Fault.NOT_A_NUMBER and earlier.frame is frame
            return rest if is_same and isinstance(wanted, Condition) else None
        self._forgive(Fault.of(wanted), wanted, found, frame)
        return rest

    def may_match(self, term: Term | terms.Case, value: Any, frame: Frame) -> bool:
        # The wrong operator may be the one mismatch. The index is asked first all the same, since
        # that is when it learns whether a virtual call has equivalents.
        return super().may_match(term, value, frame) or not self._forgiven

    def goal(self, term: Term, value: Any, frame: Frame, rest: Goal) -> Goal:
        if isinstance(value, Value) and term not in frame.values:
            if type(term) is terms.Call and value not in self.roots:
                return self.then(_Forgiving._other_calls, term, value, frame, rest)
            if type(term) is Var and term.declared.type in _STAND_INS:
                return self.then(_Forgiving._tensor_for_number, term, value, frame, rest)
        return super().goal(term, value, frame, rest)

    def _tensor_for_number(self, var: Var, value: Value, frame: Frame, rest: Goal) -> Outcome:
        fake = self.facts.fakes.tensor(value)
        is_small = fake is not None and all(self.facts.sizes.equal(n, 1) for n in fake.shape[-2:])
        is_tensor = self.facts.constants.number(value) is value
        if is_small and is_tensor and not self._forgiven:
            self._forgive(Fault.NOT_A_NUMBER, var, value, frame)
            return super().goal(var, _STAND_INS[str(var.declared.type)], frame, rest)
        return super().goal(var, value, frame, rest)

    def _other_calls(self, term: terms.Call, value: Value, frame: Frame, rest: Goal) -> Outcome:
        exact = super().goal(term, value, frame, rest)
        node = self.through_identities(value)[-1]
        call = self.facts.calls.of(node)
        if self._forgiven or call is None or call.op in term.forms:
            return exact
        others = self._around(term, node, frame, rest) if self.facts.calls.computes(node) else ()
        return itertools.chain([exact], others)  # the first may go on through an equivalent

    def _around(self, term: terms.Call, node: Node, frame: Frame, rest: Goal) -> Iterator[Goal]:
        """Read a call as one that is in the way, or else as one in the place of the rule's."""
        tensors = [arg for arg in node.all_input_nodes if self.facts.fakes.tensor(arg) is not None]
        for source in tensors[:2]:
            call = self.facts.calls.of(self.through_identities(source)[-1])
            if call and call.op in term.forms:
                self._forgive(Fault.EXTRA_CALL, term, node, frame)
                yield super().goal(term, source, frame, rest)
        operands = [arg for arg in term.args if arg.kind in (terms.Kind.TENSOR, terms.Kind.ANY)]
        if len(operands) == len(tensors) == 1:
            self._forgive(Fault.OTHER_CALL, term, node, frame)
            yield super().goal(operands[0], tensors[0], frame, rest)
