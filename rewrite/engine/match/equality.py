"""Whether two values that a match meets are one and the same."""

from __future__ import annotations

import operator
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
from torch.fx import Node

from rewrite.compiler.builtins.functions import ABOUT, About
from rewrite.compiler.builtins.operators import equal
from rewrite.compiler.terms import same_literal
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.ops import effects, traits
from rewrite.ops.schemas import Axis
from rewrite.ops.views import View
from rewrite.values import Declined, Value, leaves, mapped, tensors_in

MAX_COMPARED = 64


def same_plain(facts: GraphFacts, wanted: Any, found: Any) -> bool:
    """For numbers, sizes, lists, dtypes and the like."""
    if type(wanted) is int and type(found) is int:
        return wanted == found
    if isinstance(wanted, list):
        is_alike = isinstance(found, list) and len(wanted) == len(found)
        return is_alike and all(map(same_plain, repeat(facts), wanted, found))
    if isinstance(found, Value) and isinstance(wanted, int | float | About):
        found = facts.constants.number(found)
    if isinstance(wanted, About):
        is_number = type(found) in (int, float)
        return is_number and abs(found - wanted.value) <= ABOUT * abs(wanted.value)
    if isinstance(wanted, int | float) and isinstance(found, int | float):
        is_axis = Axis in (type(wanted), type(found))
        return wanted == found if is_axis else same_literal(wanted, found)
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


def same_calls(facts: GraphFacts, first: Value, second: Value) -> bool:
    """Whether two values are the same calls on the same values, however views are spelled."""
    pairs: list[tuple[Any, Any]] = [(first, second)]
    seen = set()
    while pairs:
        a, b = pair = pairs.pop()
        if not (isinstance(a, Value) and isinstance(b, Value)):
            if isinstance(a, Value) or isinstance(b, Value) or not same_plain(facts, a, b):
                return False
        elif a is not b and pair not in seen:
            seen.add(pair)
            if not facts.fakes.have_one_type(a, b) or (inner := _operands(facts, a, b)) is None:
                return False
            pairs += inner
    return True


def _operands(facts: GraphFacts, a: Value, b: Value) -> list[tuple[Any, Any]] | None:
    """What must be the same for two values of one type to be. None if they cannot."""
    a, b = (facts.calls.chain(value, View.IDENTITY, View.RESHAPE)[-1] for value in (a, b))
    x, y = facts.calls.of(a), facts.calls.of(b)
    if a is b:
        return []
    if not facts.fakes.have_one_type(a, b):
        return None
    if a.target is operator.getitem and b.target is operator.getitem:
        return list(zip(a.args, b.args, strict=True))
    if x and y and x.view and x.view is y.view:
        return [(x.source, y.source)]
    if not (x and y and x.op is y.op):
        return None
    # The types have been compared, and a trace may spell out those that a call leaves open.
    x, y = (replace(c, args=c.args | dict.fromkeys({"device"} & c.args.keys())) for c in (x, y))
    lists = [(leaves(one), leaves(other)) for one, other in _aligned(x, y)]
    if any(len(one) != len(other) for one, other in lists):
        return None
    pairs = [pair for one, other in lists for pair in zip(one, other, strict=True)]
    held = tensors_in([facts.fakes.of(value) for value in (a, *a.all_input_nodes)])
    is_single = all(x.is_floating_point() and x.dtype.itemsize <= 4 for x in held)
    return mapped(pairs, as_typed) if is_single else pairs


def as_typed(leaf: Any) -> object:
    """The shortest number that is the same in float32. Some decompositions round to that."""
    is_in_range = type(leaf) is float and 1e-37 < abs(leaf) < 1e38
    return float(str(np.float32(leaf))) if is_in_range else leaf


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
