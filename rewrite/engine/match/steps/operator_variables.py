"""Match `f(x, ...)`, where the variable `f` stands for a class of operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.builtins.classes import Function, Operand
from rewrite.engine.graph.aliases import real_users
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.search import Goal, Outcome
from rewrite.engine.match.steps.variables import step_once
from rewrite.ops import effects, traits
from rewrite.ops.views import View
from rewrite.values import Declined, Value, mapped, values_in

MAX_CALLS = 64
"""In a chain or a region."""


@step_once(terms.Invoke)
def _invoke(m: Matcher, term: terms.Invoke, value: object, frame: Frame, rest: Goal) -> Outcome:
    function, operands = term.args
    kind = function.declared.type if isinstance(function, terms.Var) else "Op"
    *copies, last = m.through_identities(value)
    if not _is_member(m, last, str(kind)):
        return m.miss(term, last, frame, None)

    def attempt(calls: list[Value]) -> Goal:
        found, inputs, passed = _function_of(m, calls)
        m.cover([*copies, *calls, *passed])
        return m.goal(function, found, frame, m.goal(operands, inputs, frame, rest))

    return map(attempt, _fragments(m, last, str(kind)))


def _is_member(m: Matcher, value: Value, kind: str) -> bool:
    call = m.facts.calls.of(value)
    if call is None or m.facts.fakes.tensor(value) is None:
        return False
    if kind == "Op":
        is_pure = effects.effect_of(value) is effects.Effect.PURE
        return is_pure and not traits.reads_memory(call.op)
    is_single = kind != "Chain" or len(_operands(m, value)) == 1
    return is_single and traits.is_elementwise(call.op)


def _operands(m: Matcher, value: Value) -> list[Value]:
    call = m.facts.calls.of(value)
    found = values_in(call.args if call else ())
    return [operand for operand in found if m.facts.fakes.tensor(operand) is not None]


def _fragments(m: Matcher, last: Value, kind: str) -> Iterator[list[Value]]:
    """The calls that the variable may stand for, each after its operands. The most first."""
    calls, inside = [last], {last}
    for call in calls if kind in ("Chain", "Region") else ():
        for operand in _operands(m, call):
            *copies, inner = m.facts.calls.chain(operand, View.IDENTITY)
            m.seen.update(copies, [inner])
            inside.update(copies)
            users = (u for v in (*copies, inner) if isinstance(v, Node) for u in real_users(v))
            is_own = all(user in inside or user in m.facts.dead for user in users)
            if is_own and inner not in inside and _is_member(m, inner, kind):
                calls.append(inner)
                inside.add(inner)
        if len(calls) > MAX_CALLS:
            raise Declined("limit", f"an operator variable stands for up to {MAX_CALLS} calls")

    def parts(call: Value) -> list[Value]:
        sources = (m.facts.calls.chain(x, View.IDENTITY)[-1] for x in _operands(m, call))
        return [source for source in sources if source in calls]

    while calls:
        yield list(terms.post_order([last], parts))
        calls.pop()


def _function_of(m: Matcher, calls: Sequence[Value]) -> tuple[Function, list[Value], list[Value]]:
    """With it, its operands, and the copies between its calls."""
    inputs: list[Value] = []
    passed: list[Value] = []
    inner: dict[Value, int] = {}
    for operand in (x for call in calls for x in _operands(m, call)):
        *copies, source = m.facts.calls.chain(operand, View.IDENTITY)
        if source in calls:
            inner[operand] = calls.index(source)
            passed += copies
        elif len(calls) == 1 or operand not in inputs:
            inputs.append(operand)
    places = iter(range(len(inputs)))

    def slot(leaf: object) -> object:
        if not isinstance(leaf, Value):
            return leaf
        if leaf in inner:
            return Operand(len(inputs) + inner[leaf])
        if leaf not in inputs:  # a number that is known only at run time
            return leaf
        return Operand(next(places) if len(calls) == 1 else inputs.index(leaf))

    normal = [call for call in map(m.facts.calls.of, calls) if call]
    steps = [(call.op, mapped(call.args, slot)) for call in normal]
    return Function.of(len(inputs), steps), inputs, passed
