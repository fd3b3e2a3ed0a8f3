"""Whether a term could match at a node, judged by operators alone.

Patterns that follow chains can split one chain in very many ways, and the matcher would try them
all before it found that the wrong call lies at the bottom. This check ignores variables, types and
conditions, so its answers hold for every search and are remembered: a chain is walked once.
"No" is certain. After "yes" the matcher decides.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.terms import Term, Use, Var
from rewrite.engine.graph.normal_form import Calls, NormalCall, Step
from rewrite.engine.match import outlines
from rewrite.ops import traits
from rewrite.values import Built

# Nested patterns can give a term exponentially many contexts. Later ones ignore their arguments,
# which only makes the check say "yes" more often.
_MOST_CONTEXTS = 10_000
_OPTIONAL_CALLS = (terms.Reshape, terms.Expand, terms.Cast)


@dataclass(eq=False, slots=True)
class Context:
    """What the parameters of a pattern stand for, in one use of it. A rule's own is empty."""

    wants: dict[Term, Want | None] = field(default_factory=dict)
    inner: dict[Use, Context] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Want:
    """A term in its context. None stands for a want that any value meets."""

    term: terms.Compound
    context: Context


_Questions = Generator[tuple[Want | None, Any], Any, bool]


class Prospects:
    def __init__(self, calls: Calls) -> None:
        self.top = Context()
        self._calls = calls
        self._contexts: dict[Any, Context] = {}
        self._starts: dict[Want, list[Want] | None] = {}
        self._answers: dict[Node, dict[Want, bool]] = defaultdict(dict)
        self._askers: dict[Node, set[Node]] = defaultdict(set)

    def enter(self, use: Use, caller: Context) -> Context:
        """The context of the cases of a pattern."""
        if use not in caller.inner:
            # An argument that grows with each recursion would give contexts without end.
            grows = outlines.recurses(use)
            wants: dict[Term, Want | None] = {
                param: _want(arg, caller)
                for param, arg in zip(use.pattern.params, use.args, strict=True)
                if not isinstance(param.declared.type, str) and (type(arg) is Var or not grows)
                if len(self._contexts) < _MOST_CONTEXTS
            }
            caller.inner[use] = self._contexts.setdefault(
                (use.pattern, *wants.items()), Context(wants)
            )
        return caller.inner[use]

    def may_match(self, term: Term, context: Context, value: Any) -> bool:
        want = _want(term, context)
        answer: Any = self._known(want, value)
        if want is None or answer is not None:
            return answer
        # An explicit stack, because a chain may be longer than Python's.
        stack = [(want, value, self._ask(want, value))]
        while stack:
            want, node, questions = stack[-1]
            try:
                inner, source = questions.send(answer)
            except StopIteration as done:
                answer = self._answers[node][want] = done.value
                stack.pop()
                continue
            if inner and type(source) is Node:
                self._askers[source].add(node)
            answer = self._known(inner, source)
            if inner and answer is None:
                stack.append((inner, source, self._ask(inner, source)))
        return answer

    def forget(self, changed: Iterable[Node]) -> list[Node]:
        """Drop the answers that depend on changed nodes, and return the nodes that had them."""
        stale, stack = [], list(changed)
        while stack:
            node = stack.pop()
            if self._answers.pop(node, None):
                stale.append(node)
            stack += self._askers.pop(node, ())
        return stale

    def _known(self, want: Want | None, value: Any) -> bool | None:
        if want is None or type(value) is Built or self._first_calls(want) is None:
            return True
        return type(value) is Node and self._answers[value].get(want)

    def _ask(self, want: Want, node: Node) -> _Questions:
        """Yields questions about the node's arguments, and returns the answer for the node."""
        call = self._calls.of(node)
        if call and call.step is Step.IDENTITY and (yield want, call.source):
            return True
        for start in self._first_calls(want) or ():
            term, context = start.term, start.context
            if type(term) is terms.Call:
                found = call and call.op in term.forms and (yield from _operands(start, call))
            elif type(term) is terms.Item:
                is_item = node.target is operator.getitem
                found = is_item and (yield _want(term.args[0], context), node.args[0])
            elif type(term) is terms.Reshape:
                passes = call and (call.step is Step.RESHAPE or call.name in traits.PERMUTES)
                found = call and passes and (yield start, call.source)
            else:
                passes = call and call.step in (Step.CAST, Step.EXPAND)
                found = call and passes and (yield _want(term.args[0], context), call.source)
            if found:
                return True
        return False

    def _first_calls(self, want: Want) -> list[Want] | None:
        """The terms that could match the first call. None if there need be no call."""
        if want not in self._starts:
            roots: list[Want | None] = [want]
            reached = list(terms.post_order(roots, self._at_same_value))
            kinds = (terms.Call, terms.Item, *_OPTIONAL_CALLS)
            starts = [other for other in reached if other and type(other.term) in kinds]
            self._starts[want] = None if None in reached else starts
        return self._starts[want]

    def _at_same_value(self, want: Want | None) -> list[Want | None]:
        if want is None:
            return []
        term, context = want.term, want.context
        if type(term) is Use:
            inner = self.enter(term, context)
            return [_want(case.body, inner) for case in term.pattern.cases]
        if type(term) is terms.Either:
            return [_want(option, context) for option in term.args]
        # A step that is used twice may meet a copy in one place, and the original in the other.
        may_be_idle = type(term) is terms.Call and term.op in traits.MAYBE_RESHAPES
        if may_be_idle or type(term) in (terms.Typed, *_OPTIONAL_CALLS):
            return [_want(term.args[0], context)]
        return []


def _want(term: Term, context: Context) -> Want | None:
    if term not in context.wants:
        is_open = type(term) in (terms.Apply, terms.Seq, terms.Star)
        has_calls = isinstance(term, terms.Compound) and not is_open
        context.wants[term] = Want(term, context) if has_calls else None  # type: ignore[arg-type]
    return context.wants[term]


def _operands(want: Want, call: NormalCall) -> _Questions:
    assert isinstance(want.term, terms.Call)
    orders = [call.args]
    if call.name in traits.COMMUTES:
        a, b = traits.COMMUTES[call.name]
        orders.append({**call.args, a: call.args[b], b: call.args[a]})
    for args in orders:
        for name, term in want.term.forms[call.op].items():
            inner = _want(term, want.context)
            if inner and not (yield inner, args[name]):
                break
        else:
            return True
    return False
