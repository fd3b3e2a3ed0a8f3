"""A sum or a product with other brackets: `x * (w / r)` is `(x * w) / r`, `x + -y` is `x - y`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch.fx import Node

from rewrite.compat.operators import OpOverload, short_name
from rewrite.engine.graph.aliases import real_users
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.automaton import Automaton, State
from rewrite.engine.match.equivalents.axes import beneath, pushed
from rewrite.engine.match.equivalents.provider import Equivalent, Provider, Request
from rewrite.ops.views import View
from rewrite.values import Built, Value

aten = torch.ops.aten
_T = TypeVar("_T")

MAX_OPERANDS = 4
"""That change places at once. Each may be a sum or a product itself."""
MAX_LENGTH = 8
"""Operands of the whole sum or product."""
MAX_FLATTENINGS = 64

Operands = tuple[tuple[_T, bool], ...]
"""Each with whether it is subtracted, or divides."""


class Family(NamedTuple):
    """An operator whose brackets can move, its inverse, and the inverse of one operand."""

    joins: OpOverload
    parts: OpOverload
    inverts: OpOverload


_SUM = Family(aten.add.Tensor, aten.sub.Tensor, aten.neg.default)
_PRODUCT = Family(aten.mul.Tensor, aten.div.Tensor, aten.reciprocal.default)
_FAMILIES: dict[object, Family] = {op: family for family in (_SUM, _PRODUCT) for op in family[:2]}


class Reassociation(Provider):
    order = 1

    def state(self, value: Value, call: NormalCall | None) -> State | None:
        family = call and _FAMILIES.get(call.op)
        if not (family and any(self._may_open(x, family) for x in value.all_input_nodes)):
            return None
        if not (found := self._flattenings(value, family, moves_views=False)):
            return None
        states = _States(self.automaton, family, self.facts.fakes.of(value).dtype)
        return self.automaton.joined(*(_bracketed(states, self._states(x)) for x, _ in found))

    def of(self, value: Value, request: Request) -> Iterator[Equivalent]:
        family = _FAMILIES.get(self.facts.calls.op(value))
        if family is None or getattr(request.term, "forms", {}).keys().isdisjoint(family):
            return
        for operands, covers in self._flattenings(value, family, moves_views=True):
            states = _States(self.automaton, family, self.facts.fakes.of(value).dtype)
            for op, *sides in _splits(family, operands):
                state = states.of_split(op, *map(self._states, sides))
                if request.subpattern is None or request.subpattern in state:
                    left, right = (self._total(family, side) for side in sides)
                    yield Equivalent(self.virtual.arithmetic(short_name(op), left, right), covers)

    def _may_open(self, operand: Value, family: Family) -> bool:
        call = self.facts.calls.of(operand)
        return call is not None and (call.op in family or call.source is not None)

    def _states(self, operands: Operands[object]) -> Operands[State]:
        return tuple((self.index.state(operand), is_inverse) for operand, is_inverse in operands)

    def _total(self, family: Family, operands: Operands[object]) -> object:
        # It starts with a tensor that is added, or that multiplies, if there is one.
        (total, _), *rest = sorted(operands, key=lambda x: (x[1], not isinstance(x[0], Value)))
        for operand, is_inverse in rest:
            total = self.virtual.arithmetic(short_name(family[is_inverse]), total, operand)
        return total

    def _flattenings(
        self, value: Value, family: Family, moves_views: bool
    ) -> list[tuple[Operands[object], list[Value]]]:
        """Each way to take out brackets beyond the outermost, with those calls."""
        calls, fake = self.facts.calls, self.facts.fakes.tensor(value)
        if fake is None or not fake.is_floating_point():
            return []

        def has_dtype(operand: object) -> bool:
            held = self.facts.fakes.tensor(operand)
            return type(operand) in (int, float) if held is None else held.dtype == fake.dtype

        found: list[tuple[Operands[object], list[Value], int]] = [(((value, False),), [], 0)]
        for operands, covers, start in found:
            if len(operands) >= MAX_OPERANDS or len(found) >= MAX_FLATTENINGS:
                continue
            for at in range(start, len(operands)):
                operand, is_inverse = operands[at]
                chain = calls.chain(operand, View.IDENTITY)
                if not moves_views:  # for a state, the call under them is as good
                    chain += beneath(calls, chain[-1])[1:]
                elif moved := pushed(self, chain[-1]):
                    chain += [*moved.covers, moved.value]
                call = calls.of(chain[-1])
                if call is None or call.op not in family or call.args.get("alpha", 1) != 1:
                    continue
                pair, inner = list(call.args.values())[:2], chain[operand is value :]
                is_shared = any(type(node) is Node and len(real_users(node)) > 1 for node in inner)
                if not is_shared and all(map(has_dtype, pair)):
                    signs = [is_inverse, is_inverse != (call.op is not family.joins)][-len(pair) :]
                    more = *operands[:at], *zip(pair, signs, strict=True), *operands[at + 1 :]
                    found.append((more, covers + chain, at))
        flat = [(operands, covers) for operands, covers, _ in found[2:]]
        return [] if flat and self._is_long(value, family) else flat

    def _is_long(self, value: Value, family: Family) -> bool:
        """Whether a call is part of a sum or product that is too long to search in every order."""
        calls = [value]
        for call in calls:
            users = real_users(call) if isinstance(call, Node) else []
            inner = [x for x in call.all_input_nodes if isinstance(x, Built) or len(x.users) == 1]
            for other in inner + users * (len(users) == 1):
                if other not in calls and self.facts.calls.op(other) in family:
                    calls.append(other)
            if len(calls) >= MAX_LENGTH:
                return True
        return False


def _splits(
    family: Family, operands: Operands[_T]
) -> Iterator[tuple[OpOverload, Operands[_T], Operands[_T]]]:
    """Each last operation that could give the total, with the operands on its two sides."""
    for sides in itertools.product((True, False), repeat=len(operands)):
        left = tuple(itertools.compress(operands, sides))
        right = tuple(operand for operand, side in zip(operands, sides, strict=True) if not side)
        if all(is_inverse for _, is_inverse in left):
            continue
        if sides[0] and not all(is_inverse for _, is_inverse in right):
            yield family.joins, left, right
        if any(is_inverse for _, is_inverse in right):
            yield family.parts, left, tuple((operand, not inverse) for operand, inverse in right)


class _States(NamedTuple):
    """The states of sums, or of products, in one dtype."""

    automaton: Automaton
    family: Family
    dtype: torch.dtype

    def of_split(self, op: OpOverload, *sides: Operands[State]) -> State:
        automaton, (left, right) = self.automaton, (_bracketed(self, side) for side in sides)
        alpha = [automaton.numbers.get(1, automaton.plain)] if self.family is _SUM else []
        own = automaton.of_type(self.dtype, automaton.plain <= left & right)
        return automaton.transition(op, None, own, left, right, *alpha)


@functools.lru_cache(maxsize=1 << 14)
def _bracketed(states: _States, operands: Operands[State]) -> State:
    """The state of a sum or a product, with its brackets anywhere."""
    if len(operands) == 1:
        return operands[0][0]
    splits = _splits(states.family, operands)
    return states.automaton.joined(*itertools.starmap(states.of_split, splits))
