"""A call that writes, in each form that a graph may have it.

It may really write. In a functional graph it is wrapped in `auto_functionalized`, or is the twin of
an in-place operator, and gives what it would have written.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch.fx import Node

from rewrite.compat import functional
from rewrite.compat.operators import OpOverload, schema_of
from rewrite.engine.graph.facts import GraphFacts
from rewrite.ops import effects, schemas
from rewrite.ops.views import View
from rewrite.values import leaves


def results(facts: GraphFacts, call: Node) -> list[list[Node]]:
    """For each result of a call with several, the nodes that pick it."""
    found: list[list[Node]] = [[] for _ in facts.fakes.of(call)]
    for user in facts.users(call):
        if user.target is operator.getitem:
            found[cast(int, user.args[1])].append(user)
    return found


class Run(NamedTuple):
    """Some of the `total` results of a call, in order, with the nodes that pick and copy them."""

    call: Node
    start: int
    stop: int
    total: int
    nodes: list[Node]

    @property
    def is_all(self) -> bool:
        return self.stop - self.start == self.total


def run_of_results(facts: GraphFacts, items: object) -> Run | None:
    chains = [facts.calls.chain(x, View.IDENTITY) for x in items] if type(items) is list else []
    ends = [chain[-1] for chain in chains]
    if not ends or any(getattr(end, "target", None) is not operator.getitem for end in ends):
        return None
    call, start = ends[0].args
    if any(end.args != (call, start + at) for at, end in enumerate(ends)):
        return None
    return Run(call, start, start + len(ends), len(facts.fakes.of(call)), leaves(chains))


def holders(facts: GraphFacts, call: Any, slot: str | int, with_buffer: bool) -> list[Node]:
    """The nodes that hold a call's result, or what it leaves in an argument.

    After a real write, the argument itself holds that. It counts only `with_buffer`.
    """
    normal = facts.calls.of(call)
    if type(call) is not Node or normal is None:
        return []
    if effects.functionalized(call):
        is_written = any(p.name == slot and p.written for p in schemas.parameters(normal.op))
        at = functional.place_of(normal.op, call.kwargs, str(slot)) if is_written else slot
        found = results(facts, call)
        return found[at] if isinstance(at, int) and at < len(found) else []
    if isinstance(slot, int):
        if len(schema_of(normal.op).returns) == 1:
            return [call]
        return [node for part in results(facts, call)[slot : slot + 1] for node in part]
    buffer: Any = normal.args.get(slot)
    gives_it = normal.op.namespace == "aten" and slot == next(iter(normal.args), None)
    is_written = with_buffer and buffer in effects.written_by(call)
    return [call] * gives_it + [buffer] * is_written


def are_alike(facts: GraphFacts, calls: Sequence[Node]) -> bool:
    """Whether all of them write, or else all stand in a functional graph for calls that would."""
    writes = {bool(effects.written_by(call)) for call in calls if not is_assert(call)}
    return len(writes) < 2 and (writes != {False} or facts.functional is not None)


def is_assert(call: Node) -> bool:
    return effects.waiver_for(call) == "asserts"


def form_for(facts: GraphFacts, matched: Sequence[Node]) -> Any:
    """The wrapper for a replacement's statements, or None if they are to write."""
    if any(map(effects.written_by, matched)):
        return None
    wrappers = [call.target for call in matched if effects.functionalized(call)]
    return wrappers[0] if wrappers else facts.functional


def writes(op: Any) -> bool:
    return isinstance(op, OpOverload) and any(p.written for p in schemas.parameters(op))
