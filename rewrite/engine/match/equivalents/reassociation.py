"""Read a sum or a product with other brackets: `x * (r * w)` as `(x * r) * w`, or `x * w / r`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node

from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.aliases import real_users
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.equivalents.provider import Reading, virtual
from rewrite.ops.views import View
from rewrite.values import Value

aten = torch.ops.aten
_T = TypeVar("_T")

MAX_OPERANDS = 4
"""That change places at once. Each may be a sum or a product itself."""
MAX_LENGTH = 8
"""Operands of the whole sum or product."""

Operands = tuple[tuple[_T, bool], ...]
"""Each with whether it is subtracted, or divides."""


Pushed = Callable[[Any], Reading | None]
"""Reads a view of a call as that call."""


class Family(NamedTuple):
    """An operator whose brackets can move, and its inverse."""

    joins: OpOverload
    parts: OpOverload


_SUM, _PRODUCT = Family(aten.add.Tensor, aten.sub.Tensor), Family(aten.mul.Tensor, aten.div.Tensor)
_FAMILIES = {op: family for family in (_SUM, _PRODUCT) for op in family}


class Flat(NamedTuple):
    """A sum or a product without its brackets, and the calls that had them."""

    family: Family
    operands: Operands[Any]
    covers: list[Value]


def flattenings(facts: GraphFacts, value: Value, pushed: Pushed = lambda _: None) -> list[Flat]:
    """Each way to take out brackets that leaves three operands or more, up to the limit."""
    call, fake = facts.calls.of(value), facts.fakes.tensor(value)
    family = _FAMILIES.get(call.op) if call else None
    if family is None or fake is None or not fake.is_floating_point():
        return []

    def opened(operand: Any) -> tuple[NormalCall, list[Value]] | None:
        chain = facts.calls.chain(operand, View.IDENTITY)
        if reading := pushed(chain[-1]):
            chain = [*chain, *reading.covers, reading.value]
        call = facts.calls.of(chain[-1])
        if call is None or call.op not in family or call.args.get("alpha", 1) != 1:
            return None
        inner = chain[operand is value :]
        is_shared = any(isinstance(node, Node) and len(real_users(node)) > 1 for node in inner)
        is_mixed = not all(_has_dtype(facts, call.args[n], fake.dtype) for n in ("self", "other"))
        return None if is_shared or is_mixed else (call, chain)

    found = [(Flat(family, ((value, False),), []), 0)]
    for (_, operands, covers), start in found:
        for at in range(start, len(operands) if len(operands) < MAX_OPERANDS else 0):
            operand, is_inverse = operands[at]
            if parts := opened(operand):
                call, chain = parts
                first = call.args["self"], is_inverse
                second = call.args["other"], is_inverse != (call.op is family.parts)
                more = (*operands[:at], first, second, *operands[at + 1 :])
                found.append((Flat(family, more, covers + chain), at))
    flats = [flat for flat, _ in found if len(flat.operands) > 2]
    return [] if flats and _is_long(facts, family, value) else flats


def _is_long(facts: GraphFacts, family: Family, value: Value) -> bool:
    """Whether a call is part of a sum or product that is too long to search in every order."""
    calls = [value]
    for call in calls:
        users = real_users(call) if isinstance(call, Node) else []
        inner = [x for x in call.all_input_nodes if not isinstance(x, Node) or len(x.users) == 1]
        for other in inner + users * (len(users) == 1):
            if other not in calls and facts.calls.op(other) in family:
                calls.append(other)
        if len(calls) >= MAX_LENGTH:
            return True
    return False


def _has_dtype(facts: GraphFacts, operand: Any, dtype: torch.dtype) -> bool:
    fake = facts.fakes.tensor(operand)
    return type(operand) in (int, float) if fake is None else fake.dtype == dtype


def splits(
    family: Family, operands: Operands[_T]
) -> Iterator[tuple[OpOverload, Operands[_T], Operands[_T]]]:
    """Each last operation that could give the whole, with the operands on its two sides."""
    for sides in itertools.product((True, False), repeat=len(operands)):
        left = tuple(itertools.compress(operands, sides))
        right = tuple(operand for operand, side in zip(operands, sides, strict=True) if not side)
        if all(is_inverse for _, is_inverse in left):
            continue
        if sides[0] and not all(is_inverse for _, is_inverse in right):
            yield family.joins, left, right
        if any(is_inverse for _, is_inverse in right):
            yield family.parts, left, tuple((operand, not inverse) for operand, inverse in right)


def readings(
    builder: Builder, value: Value, wanted: Sequence[OpOverload], pushed: Pushed
) -> Iterator[Reading]:
    """Those whose last operation is one that is `wanted`."""

    def joined(op: OpOverload, *pair: Any) -> Any:
        return virtual(builder.arithmetic(op.overloadpacket.__name__, *pair))

    def whole(family: Family, operands: Operands[Any]) -> Any:
        # It starts with a tensor that is added, or that multiplies, if there is one.
        (total, _), *rest = sorted(operands, key=lambda x: (x[1], not isinstance(x[0], Value)))
        for operand, is_inverse in rest:
            total = joined(family[is_inverse], total, operand)
        return total

    for family, operands, covers in flattenings(builder.facts, value, pushed):
        for op, left, right in splits(family, operands):
            if op in wanted:
                total = joined(op, whole(family, left), whole(family, right))
                yield Reading(builder, covers, total)
