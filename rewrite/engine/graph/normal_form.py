"""Each call of a graph in one normal form, and whether it only rearranges its input."""

from __future__ import annotations

import contextlib
import operator
from dataclasses import dataclass
from typing import Any

import torch

from rewrite.compat import functional
from rewrite.compat.operators import OpOverload
from rewrite.compat.symbols import NeedsGuard
from rewrite.engine.graph.fakes import Fakes
from rewrite.ops import axes, effects, schemas, traits
from rewrite.ops.shapes import simplest
from rewrite.ops.views import View, permutation, view_kind
from rewrite.values import Declined, Value, leaves

_MAX_CANCELLING = 10  # calls, from a permutation to the one that it undoes
GETITEM = "getitem"


@dataclass(slots=True)
class NormalCall:
    """A call with every argument named, under the one name that all its spellings share.

    `x.mul_(2)` is `NormalCall(aten.mul.Tensor, "aten.mul", {"self": x, "other": 2})`. If the call
    only rearranges a tensor, `view` says how and `source` is that tensor.
    """

    op: OpOverload
    name: str
    args: dict[str, Any]
    view: View | None = None
    source: Any = None


class Calls:
    """The normal forms of one graph's calls. Each is worked out once."""

    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._known: dict[Value, NormalCall | None] = {}

    def of(self, value: object) -> NormalCall | None:
        if not isinstance(value, Value):
            return None
        try:
            return self._known[value]
        except KeyError:
            self._known[value] = None
            with contextlib.suppress(NeedsGuard):  # what the call is depends on a size
                self._known[value] = self._read(value)
            return self._known[value]

    def name(self, value: Value) -> str | None:
        if isinstance(value.target, OpOverload):
            return schemas.respelled_name(value.target)
        if inner := effects.functionalized(value):
            return schemas.name_of(inner)
        return GETITEM if value.target is operator.getitem else None

    def op(self, value: object) -> OpOverload | None:
        return getattr(self.of(value), "op", None)

    def view(self, value: object) -> View | None:
        return getattr(self.of(value), "view", None)

    def source(self, value: object) -> Any:
        return getattr(self.of(value), "source", None)

    def computes(self, value: object) -> bool:
        """Whether a value is a call that does more than rearrange, copy or cast a tensor."""
        call = self.of(value)
        return call is not None and not call.view and call.name not in traits.PERMUTES

    def axes(self, call: NormalCall) -> axes.AxesMap | None:
        return axes.map_of(call.op, self._fakes.of_arguments(call.args, {})[0])

    def forget(self, value: Value) -> None:
        self._known.pop(value, None)

    def chain(self, value: object, *kinds: View) -> list[Any]:
        """`value`, and each value that it comes from by such views alone."""
        chain = [value]
        while (call := self.of(chain[-1])) and call.view in kinds:
            chain.append(call.source)
        return chain

    def cancelling(self, value: object) -> list[Value]:
        """From a permutation to the tensor whose order it restores, through those that it undoes
        and the reshapes between them. Empty if there is no such tensor."""
        sizes, chain = self._fakes.sizes, list[Any]([value])
        order: list[int] = []  # where the last axes of `value` lie now, without those of size 1
        while len(chain) <= _MAX_CANCELLING and (call := self.of(chain[-1])):
            is_reshape = call.view in (View.IDENTITY, View.RESHAPE)
            may_pass = is_reshape or call.name in traits.PERMUTES
            if not may_pass or self._fakes.tensor(call.source) is None:
                break
            shape = self._fakes.shape(call.source)
            long = [axis for axis, size in enumerate(shape) if not sizes.equal(size, 1)]
            if is_reshape:
                ends = [n for n in self._fakes.shape(chain[-1]) if not sizes.equal(n, 1)]
                last = slice(-len(order), None)
                if not sizes.same_shape(ends[last], [shape[axis] for axis in long[last]]):
                    break
            else:
                axes = permutation(call.name, call.args, len(shape))
                moved = [long.index(axis) - len(long) for axis in axes if axis in long]
                order = [*moved[: len(moved) - len(order)], *(moved[at] for at in order)]
                while order and order[0] == -len(order):
                    del order[0]
            chain.append(call.source)
            if not order:
                return chain
        return []

    def _read(self, value: Value) -> NormalCall | None:
        written, inner = value.target, effects.functionalized(value)
        if isinstance(written, OpOverload):
            named = schemas.by_name(written, value.args, value.kwargs)
        elif inner and (given := functional.unwrapped(inner, value.kwargs)):
            written, named = inner, schemas.by_name(inner, (), given)
        else:
            return None
        op, args = schemas.respell(written, named)
        result = self._fakes.tensor(value)
        in_place = op is not written and schemas.computes_in_place(written)
        if in_place and (result is None or self._functional_dtype(op, args) != result.dtype):
            return None  # storing the result also casts it
        rank = None
        if schemas.takes_axes(op):
            tensors = map(self._fakes.tensor, leaves(args))
            rank = max((tensor.dim() for tensor in tensors if tensor is not None), default=None)
        for name, arg in args.items():
            if isinstance(arg, Value):
                args[name] = self._plain(arg)
            elif isinstance(arg, list | tuple):
                args[name] = [self._plain(a) if isinstance(a, Value) else a for a in arg]
        call = NormalCall(op, schemas.name_of(op), schemas.normalise(op, args, rank))
        if call.name in traits.MAYBE_RESHAPES and result is not None:
            call.source = next(iter(args.values()))
            if (source := self._fakes.tensor(call.source)) is not None:
                call.view = view_kind(call.name, call.args, source, result, self._fakes.sizes)
        return call

    def _plain(self, value: Value) -> Any:
        """A size instead of the node that computes it."""
        held = self._fakes.of(value)
        return simplest(held) if type(held) in (torch.SymInt, int) else value

    def _functional_dtype(self, op: OpOverload, args: dict[str, Any]) -> torch.dtype | None:
        try:
            return getattr(self._fakes.run(op, *schemas.as_written(op, args)), "dtype", None)
        except Declined:
            return None
