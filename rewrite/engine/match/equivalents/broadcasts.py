"""An operand that broadcasts need not have the axes along which it does.

So `x * w.view(1, 1, D)` is `x * w`, and `x / s.expand_as(x).sqrt()` is `x / s.sqrt()`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.automaton import State
from rewrite.engine.match.equivalents.moving import Moving
from rewrite.engine.match.equivalents.provider import Equivalent, Provider, Request
from rewrite.ops import traits
from rewrite.ops.shapes import Size
from rewrite.ops.views import View
from rewrite.values import Value, mapped

if TYPE_CHECKING:
    from rewrite.engine.match.index import Index

MAX_CALLS = 6
"""Between an expand and the call that has no need of it."""


class Broadcasts(Provider):
    order = 2

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._depths: dict[Value, int] = {}  # of what is computed from expanded tensors alone

    def state(self, value: Value, call: NormalCall | None) -> State | None:
        if call and call.view is View.EXPAND:
            self._depths[value] = 0
            return self.index.state(call.source)
        if self._depths and call and traits.is_elementwise(call.op):
            depths = list(map(self._depths.get, value.all_input_nodes))
            if None not in depths and (depth := max(filter(None, depths), default=0)) < MAX_CALLS:
                self._depths[value] = depth + 1
            if depths.count(None) < len(depths):
                return self.automaton.tensor
        return self.automaton.tensor if call and self._padded(call) else None

    def of(self, value: Value, request: Request) -> Iterator[Equivalent]:
        call, moving = self.facts.calls.of(value), Moving(self, [value], value)
        if call is None or not traits.is_elementwise(call.op):
            return
        if not self._depths.keys().isdisjoint(value.all_input_nodes):
            moving.change(call, **mapped(call.args, lambda arg: self._narrowed(arg, moving.covers)))
            call = self.facts.calls.of(moving.value)
        if call and (name := self._padded(call)):
            padded = call.args[name]
            moving.change(
                call, **{name: moving.reshaped(padded, self.facts.fakes.shape(padded)[-1:])}
            )
        if moving.value is not value and self.facts.fakes.have_one_type(value, moving.value):
            yield Equivalent(moving.value, moving.covers)

    def _narrowed(self, operand: object, covers: list[Value]) -> object:
        call = self.facts.calls.of(operand)
        if not (isinstance(operand, Value) and call and operand in self._depths):
            return operand
        covers.append(operand)
        if call.view is View.EXPAND:
            return call.source
        return self.virtual.named(call.op, mapped(call.args, lambda x: self._narrowed(x, covers)))

    def _padded(self, call: NormalCall) -> str | None:
        """The operand of a sum or a product that is `[1, ..., 1, N]`, beside one that is more."""
        if call.name not in traits.TAKES_NUMBERS:
            return None
        fakes, pair = self.facts.fakes, (call.args["self"], call.args["other"])
        if fakes.tensor(pair[0]) is None or fakes.tensor(pair[1]) is None:
            return None
        shapes = list(map(fakes.shape, pair))
        if not 1 < len(shapes[0]) == len(shapes[1]) or not (
            _is_one(shapes[0][0]) or _is_one(shapes[1][0])
        ):
            return None
        first, second = (
            all(map(_is_one, shape[:-1])) and not _is_one(shape[-1]) for shape in shapes
        )
        return None if first == second else "self" if first else "other"


def _is_one(size: Size) -> bool:
    return type(size) is int and size == 1
