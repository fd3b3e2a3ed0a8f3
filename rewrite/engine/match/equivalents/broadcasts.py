"""An operand that broadcasts need not have the axes along which it does.

So `x * w.view(1, 1, D)` is `x * w`, and `x / s.expand_as(x).sqrt()` is `x / s.sqrt()`.
"""

from __future__ import annotations

from collections.abc import Iterator

from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.automaton import State
from rewrite.engine.match.equivalents.moving import Moving
from rewrite.engine.match.equivalents.provider import Equivalent, Provider, Request
from rewrite.ops import traits
from rewrite.ops.shapes import Size
from rewrite.ops.views import View
from rewrite.values import Value, mapped

MAX_CALLS = 6
"""Between an expand and the call that has no need of it."""


class Broadcasts(Provider):
    order = 2

    def prepare(self) -> None:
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
            row = self.facts.fakes.shape(call.args[name])[-1:]
            moving.change(call, **{name: moving.reshaped(call.args[name], row)})
        if moving.value is not value and self.facts.fakes.have_one_type(value, moving.value):
            yield Equivalent(moving.value, moving.covers)

    def _narrowed(self, operand: object, covers: list[Value]) -> object:
        call = self.facts.calls.of(operand)
        if not (isinstance(operand, Value) and call and operand in self._depths):
            return operand
        covers.append(operand)
        if call.view is View.EXPAND:
            return call.source
        moving = Moving(self, covers, operand)
        moving.change(call, **mapped(call.args, lambda arg: self._narrowed(arg, covers)))
        return moving.value

    def _padded(self, call: NormalCall) -> str | None:
        """The operand of a sum or a product that is `[1, ..., 1, N]`, beside one that is more."""
        if call.name not in traits.TAKES_NUMBERS:
            return None
        fakes, pair = self.facts.fakes, (call.args["self"], call.args["other"])
        if fakes.tensor(pair[0]) is None or fakes.tensor(pair[1]) is None:
            return None
        a, b = map(fakes.shape, pair)
        if not 1 < len(a) == len(b) or (is_first := _is_row(a)) == _is_row(b):
            return None
        return "self" if is_first else "other"


def _is_row(shape: list[Size]) -> bool:
    *leading, last = [type(size) is int and size == 1 for size in shape]
    return all(leading) and not last
