"""Read a view of a call as that call on views of its operands.

`exp(x).mT` is `exp(x.mT)`, and `sum(x, [0], keepdim=True).mT` is `sum(x.mT, [1], keepdim=True)`.
Step by step, this shows a pattern a fragment with its axes where the pattern has them.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewrite.compiler.builtins import einsum
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.normal_form import Calls, NormalCall
from rewrite.engine.match.equivalents.provider import Reading
from rewrite.ops import schemas, traits
from rewrite.ops.shapes import Sizes, simplest
from rewrite.ops.views import View, permutation
from rewrite.values import Declined, Value, mapped

aten = torch.ops.aten

MAX_VIEWS = 6
"""In a row, between two steps of a pattern."""
# A permutation of a layer does not pass it, but one after the next step may undo it.
_PASSED = traits.ALONG_AXES | traits.MATRIX_PRODUCTS | traits.LAYERS


def rearranges(call: NormalCall | None) -> bool:
    return call is not None and (call.view is View.RESHAPE or call.name in traits.PERMUTES)


def beneath(calls: Calls, value: Any) -> list[Value]:
    """The views and copies that lead to a value, and then the call that they can pass."""
    chain = [value]
    while (call := calls.of(chain[-1])) and (rearranges(call) or call.view is View.IDENTITY):
        if len(chain) > MAX_VIEWS:
            return []
        chain.append(call.source)
    is_viewed = any(calls.view(view) is not View.IDENTITY for view in chain[:-1])
    is_passed = call and is_viewed and (traits.is_elementwise(call.op) or call.name in _PASSED)
    return chain if is_passed else []


def padded_vectors(facts: GraphFacts, call: NormalCall) -> list[str]:
    """The operands of a sum or a product that are `[1, ..., 1, N]`, beside one that is more."""
    if call.name not in traits.TAKES_NUMBERS:
        return []
    pair = {name: facts.fakes.tensor(call.args[name]) for name in ("self", "other")}
    a, b = pair.values()
    if a is None or b is None or not 1 < a.dim() == b.dim():
        return []

    def is_vector(x: Any) -> bool:
        equal = facts.sizes.equal
        return all(equal(size, 1) for size in x.shape[:-1]) and not equal(x.shape[-1], 1)

    names = [name for name, operand in pair.items() if is_vector(operand)]
    return names if len(names) == 1 else []


def pushed(builder: Builder, value: Value) -> Reading | None:
    """If a value is a view of a call, that call on views."""
    chain = beneath(builder.facts.calls, value)
    if not chain:
        return None
    reading = Arranging(builder, list(chain), chain[-1])
    for view in reversed(chain[:-1]):
        call, shape = reading.call_of(view), reading.shape_of(view)
        if call.name in traits.PERMUTES:
            reading.permute(permutation(call.name, call.args, len(shape)))
        elif call.view is View.RESHAPE:
            reading.reshape(shape)
    return reading


class Arranging(Reading):
    """A reading that `permute` and `reshape` move on. Each raises `Declined` if it cannot."""

    def call_of(self, value: Any) -> NormalCall:
        if (call := self.builder.facts.calls.of(value)) is None:
            raise _stuck()
        return call

    def shape_of(self, value: Any) -> list[Any]:
        return list(map(simplest, self.builder.tensor(value, "a view").shape))

    def permute(self, axes: list[int]) -> None:
        call, rank = self.call_of(self.value), len(axes)
        if axes == sorted(axes):
            return
        if traits.is_elementwise(call.op):
            self._elementwise(call, rank, lambda operand: self.permuted(operand, axes))
        elif call.name in traits.MATRIX_PRODUCTS:
            operands, (*inputs, result) = self._as_einsum(call)
            equation = f"{','.join(inputs)}->{''.join(result[axis] for axis in axes)}"
            args = dict(equation=equation, tensors=operands, path=None)
            self.value = self.call(aten.einsum.default, args)
        elif (own := self.axes_of(call)) and call.args.get("keepdim", True):
            moved = sorted(axes.index(axis) - rank for axis in own)
            self._along(call, self.permuted(call.args["self"], axes), moved)
        else:
            raise _stuck()

    def reshape(self, shape: list[Any]) -> None:
        call, old, sizes = self.call_of(self.value), self.shape_of(self.value), self.builder.sizes
        if sizes.same_shape(old, shape):
            return
        keeps_rows = bool(old and shape and sizes.equal(old[-1], shape[-1]))
        if traits.is_elementwise(call.op):
            self._elementwise(call, len(old), lambda x: self._broadcast_as(x, old, shape))
        elif call.name == "aten.linear" and keeps_rows:
            x = call.args["input"]
            x = self.reshaped(x, [*shape[:-1], self.shape_of(x)[-1]])
            self.value = self.call(call.op, call.args | {"input": x})
        elif own := self.axes_of(call):
            self._reshape_along(call, own, shape, keeps_rows)
        else:
            raise _stuck()

    def axes_of(self, call: NormalCall) -> list[int]:
        """The axes that a call such as a reduction works along, counted from the front."""
        given = call.args.get("dim") if call.name in traits.ALONG_AXES else None
        given = [given] if isinstance(given, int) else given or []
        rank = len(self.shape_of(call.args["self"])) if given else 0
        return sorted(int(axis) % rank for axis in given) if rank else []

    def permuted(self, value: Value, axes: list[int]) -> Value:
        calls = self.builder.facts.calls
        *copies, inner = calls.chain(value, View.IDENTITY)
        if (call := calls.of(inner)) and call.name in traits.PERMUTES:
            first = permutation(call.name, call.args, len(axes))
            self.covers += [*copies, inner]
            return self.permuted(call.source, [first[axis] for axis in axes])
        return self.builder.permute(value, axes)

    def reshaped(self, value: Value, shape: Sequence[Any]) -> Value:
        result = self.builder.reshape(value, shape)
        chain = self.builder.facts.calls.chain(value, View.IDENTITY, View.RESHAPE)
        self.covers += chain[: chain.index(result)] if result in chain else ()
        return result

    def _elementwise(self, call: NormalCall, rank: int, move: Callable[[Value], Value]) -> None:
        def moved(operand: Any) -> Any:
            if self.builder.facts.fakes.tensor(operand) is None or not self.shape_of(operand):
                return operand
            own = self.shape_of(operand)
            return move(self.reshaped(operand, [*[1] * (rank - len(own)), *own]))

        if call.op in traits.READS_METADATA_OF_OTHER:
            dtype = self.builder.tensor(self.value, "a view").dtype
            args = schemas.by_name(aten._to_copy.default, (moved(call.source),), {"dtype": dtype})
            self.value = self.call(aten._to_copy.default, args)
            return
        self.value = self.call(call.op, mapped(call.args, moved))
        self.strip_vectors()

    def strip_vectors(self) -> None:
        """Give a gain or a bias the one axis with which a pattern would declare it."""
        call = self.call_of(self.value)
        if names := padded_vectors(self.builder.facts, call):
            flat = {n: self.reshaped(call.args[n], self.shape_of(call.args[n])[-1:]) for n in names}
            self.value = self.call(call.op, call.args | flat)

    def _broadcast_as(self, operand: Value, old: list[Any], new: list[Any]) -> Value:
        """The view of an operand that broadcasts to `new` as the operand does to `old`."""
        own, sizes = self.shape_of(operand), self.builder.sizes
        spread, shape = list(own), []
        for before, after in _groups(old, new, sizes):
            if all(sizes.equal(size, 1) for size in own[before]):
                shape += [1] * len(new[after])
            else:
                spread[before], shape = old[before], shape + new[after]
        return self.reshaped(self.builder.expand(operand, spread), shape)

    def _reshape_along(
        self, call: NormalCall, own: list[int], shape: list[Any], keeps_rows: bool
    ) -> None:
        source, sizes = call.args["self"], self.builder.sizes
        whole = self.shape_of(source)
        are_last, reduces = own == list(range(own[0], len(whole))), "keepdim" in call.args
        if reduces and sizes.same_shape(shape, [1 if a in own else n for a, n in enumerate(whole)]):
            self._along(call, source, [axis - len(whole) for axis in own])
        elif are_last and (shape and sizes.equal(shape[-1], 1) if reduces else keeps_rows):
            rows = self.reshaped(source, [*shape[:-1], math.prod(whole[own[0] :])])
            self._along(call, rows, [-1])
        else:
            raise _stuck()

    def _along(self, call: NormalCall, source: Value, axes: list[int]) -> None:
        changed = {"self": source, "dim": axes if isinstance(call.args["dim"], list) else axes[0]}
        if "keepdim" in call.args:
            changed["keepdim"] = True
        self.value = self.call(call.op, call.args | changed)

    def _as_einsum(self, call: NormalCall) -> tuple[list[Value], list[str]]:
        """The operands of a product, and the labels of their axes and of the result's."""
        operands = call.args.get("tensors") or list(call.args.values())
        ranks = [len(self.shape_of(operand)) for operand in operands]
        if "equation" not in call.args and min(ranks) < 2:
            raise _stuck()
        labels = einsum.labels(call.args.get("equation", "...ij,...jk->...ik"), ranks)
        every = dict.fromkeys(label for part in labels for label in part)
        letters = dict(zip(every, string.ascii_letters, strict=False))
        return operands, ["".join(map(letters.__getitem__, part)) for part in labels]


def _stuck() -> Declined:
    return Declined("build", "the view cannot pass this call")


def _groups(old: list[Any], new: list[Any], sizes: Sizes) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements before a reshape and after it."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        ends = range(cuts[-1][1] + 1, len(new))
        j = next((j for j in ends if sizes.equal(math.prod(old[:i]), math.prod(new[:j]))), None)
        cuts += [(i, j)] if j else []
    pairs = zip(cuts, [*cuts[1:], (len(old), len(new))], strict=True)
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in pairs]
