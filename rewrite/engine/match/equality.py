"""Whether two values that a match meets are one and the same."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from rewrite.compiler.builtins.functions import ABOUT, About
from rewrite.compiler.builtins.operators import equal
from rewrite.compiler.terms import same_literal
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.ops import effects, traits
from rewrite.ops.schemas import Axis
from rewrite.ops.views import View
from rewrite.values import Declined, Value

MAX_COMPARED = 64


def same_plain(facts: GraphFacts, wanted: Any, found: Any) -> bool:
    """For numbers, sizes, lists, dtypes and the like."""
    if isinstance(wanted, list):
        if not isinstance(found, list) or len(wanted) != len(found):
            return False
        return all(same_plain(facts, a, b) for a, b in zip(wanted, found, strict=True))
    if isinstance(found, Value) and isinstance(wanted, int | float | About):
        found = facts.constants.number(found)
    if isinstance(wanted, About):
        is_number = type(found) in (int, float)
        return is_number and abs(found - wanted.value) <= ABOUT * abs(wanted.value)
    if isinstance(wanted, int | float) and isinstance(found, int | float):
        return (
            wanted == found if Axis in (type(wanted), type(found)) else same_literal(wanted, found)
        )
    return bool(equal(facts.sizes, wanted, found))


def duplicate_calls(facts: GraphFacts, first: Value, second: Value) -> list[Value] | None:
    """If two tensors provably hold the same, the calls that `second` has of its own.

    They do when they differ only by copies, or when the same pure calls compute both.
    """
    own: list[Value] = []
    pairs, seen = [(first, second)], set()
    while pairs:
        a, b = pair = pairs.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        left, right = (facts.calls.chain(value, View.IDENTITY) for value in pair)
        if facts.aliases.is_written(*left, *right):
            return None
        if len(seen) > MAX_COMPARED:
            reason = f"two tensors may be the same, but only {MAX_COMPARED} calls are compared"
            raise Declined("limit", reason)
        common = set(left)
        own += [value for value in right[:-1] if value not in common]
        if left[-1] is right[-1]:
            continue
        x, y = facts.calls.of(left[-1]), facts.calls.of(right[-1])
        if not (x and y and x.op is y.op and traits.is_repeatable(x.op)):
            return None
        if effects.effect_of(left[-1]) is not effects.Effect.PURE:
            return None
        if _reads_differ(facts, left[-1], right[-1]):
            return None
        own.append(right[-1])
        for one, other in _aligned(x, y):
            if isinstance(one, Value) and isinstance(other, Value):
                pairs.append((one, other))
            elif type(one) is not type(other) or not same_plain(facts, one, other):
                return None
    return own


def _reads_differ(facts: GraphFacts, a: Value, b: Value) -> bool:
    """Whether something between two calls may change what they read."""
    aliases, read = facts.aliases, [*a.all_input_nodes, *b.all_input_nodes]
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return aliases.is_written(*read)
    span = min(a, b), max(a, b)
    writes = any(any(aliases.writers_between(value, *span)) for value in read)
    return writes or any(aliases.barriers_between(*span))


def _aligned(x: NormalCall, y: NormalCall) -> list[tuple[Any, Any]]:
    """The arguments of two calls in pairs, with commuting ones so that most pairs are one value."""
    orders = traits.argument_orders(y.name, y.args)
    pairings = ([(value, theirs[name]) for name, value in x.args.items()] for theirs in orders)
    return max(pairings, key=lambda pairs: sum(a is b for a, b in pairs))
