"""Move permutations and reshapes from the result of a call to its operands, by its map of axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from string import ascii_letters

import torch

from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.equivalents.provider import Provider
from rewrite.ops import schemas, traits
from rewrite.ops.axes import AxesMap, batch_rank
from rewrite.ops.shapes import Size, Sizes
from rewrite.ops.views import View, permutation
from rewrite.values import Declined, Value, leaves, mapped

aten = torch.ops.aten


class Moving:
    """`value` is a call that stands for those it `covers`. A view that cannot pass it raises."""

    def __init__(self, provider: Provider, covers: list[Value], value: Value) -> None:
        self._builder, self._virtual = provider.builder, provider.virtual
        self._calls, self._sizes = provider.facts.calls, provider.facts.sizes
        self._shape, self.covers, self.value = provider.facts.fakes.shape, covers, value

    def take(self, view: Value) -> None:
        """Do to the value what this view does to its source."""
        call, shape = self._calls.of(view), self._shape(view)
        if call and call.name in traits.PERMUTES:
            self.permute(permutation(call.name, call.args, len(shape)))
        else:
            self.reshape(shape)

    def permute(self, order: list[int]) -> None:
        if order == sorted(order):
            return
        call, axes = self._present()
        count, rank = batch_rank(axes.result), len(order)
        if order[count:] == list(range(count, rank)):

            def move(operand: Value) -> Value:
                others = range(count, len(self._shape(operand)))
                return self.permuted(operand, [*order[:count], *others])

            self._on_batch(call, axes, move)
        elif call.name in traits.MATRIX_PRODUCTS:
            terms = [*axes.operands, [axes.result[axis] for axis in order]]
            letters = dict(zip(dict.fromkeys(leaves(terms)), ascii_letters, strict=False))
            *inputs, result = ("".join(map(letters.__getitem__, term)) for term in terms)
            tensors = call.args.get("tensors") or list(call.args.values())
            equation = f"{','.join(inputs)}->{result}"
            self.value = self._virtual.call(aten.einsum.default, equation, tensors)
        elif call.name in traits.ALONG_AXES and len(axes.operands[0]) == rank:
            moved = sorted(order.index(axis) - rank for axis in axes.mixed())
            self._along(call, self.permuted(call.args["self"], order), moved)
        else:
            raise _stuck()

    def reshape(self, shape: list[Size]) -> None:
        old, same = self._shape(self.value), self._sizes.same_shape
        if same(old, shape):
            return
        call, axes = self._present()
        if call.name in traits.ALONG_AXES:
            source, own, reduces = call.args["self"], axes.mixed(), "keepdim" in call.args
            full = self._shape(source)
            if reduces and same(shape, [1 if axis in own else n for axis, n in enumerate(full)]):
                return self._along(call, source, [axis - len(full) for axis in own])
            are_last = own == list(range(own[0], len(full)))
            if are_last and same(shape[-1:], [1] if reduces else old[-1:]):
                rows = self.reshaped(source, [*shape[:-1], math.prod(full[own[0] :])])
                return self._along(call, rows, [-1])
        count = batch_rank(axes.result)
        new = shape[: max(len(shape) - len(old) + count, 0)]
        if not same(old[count:], shape[len(new) :]):
            raise _stuck()
        self._on_batch(call, axes, lambda operand: self._broadcast_as(operand, old[:count], new))

    def permuted(self, value: Value, order: list[int]) -> Value:
        *copies, inner = self._calls.chain(value, View.IDENTITY)
        if (call := self._calls.of(inner)) and call.name in traits.PERMUTES:
            first = permutation(call.name, call.args, len(order))
            self.covers += [*copies, inner]
            return self.permuted(call.source, [first[axis] for axis in order])
        return self._builder.permute(value, order)

    def reshaped(self, value: Value, shape: Sequence[Size]) -> Value:
        result = self._builder.reshape(value, shape)
        chain = self._calls.chain(value, View.IDENTITY, View.RESHAPE)
        self.covers += chain[: chain.index(result)] if result in chain else ()
        return result

    def change(self, call: NormalCall, /, **args: object) -> None:
        changed, fakes = self._virtual.named(call.op, call.args | args), self._virtual.facts.fakes
        # An operand of rank 0 counts for less in a result's dtype than one of another rank.
        if fakes.of(changed).dtype != fakes.of(self.value).dtype:
            raise _stuck()
        self.value = changed

    def _present(self) -> tuple[NormalCall, AxesMap]:
        call = self._calls.of(self.value)
        if not (call and (axes := self._calls.axes(call))):
            raise _stuck()
        return call, axes

    def _on_batch(self, call: NormalCall, axes: AxesMap, move: Callable[[Value], Value]) -> None:
        """Move each operand that has batch axes, once it has been given all of them."""
        counts, full = map(batch_rank, axes.operands), batch_rank(axes.result)
        if not full:
            raise _stuck()
        if call.op in traits.READS_METADATA_OF_OTHER:
            dtype = self._builder.tensor(self.value, "a view").dtype
            args = schemas.by_name(aten._to_copy.default, [call.source], {"dtype": dtype})
            call = NormalCall(aten._to_copy.default, call.name, args)

        def moved(operand: object) -> object:
            is_plain = self._builder.facts.fakes.tensor(operand) is None
            if is_plain or not (isinstance(operand, Value) and (count := next(counts))):
                return operand
            return move(self.reshaped(operand, [*[1] * (full - count), *self._shape(operand)]))

        self.change(call, **mapped(call.args, moved))

    def _broadcast_as(self, operand: Value, old: list[Size], new: list[Size]) -> Value:
        """The view of an operand that broadcasts to `new` as its leading axes do to `old`."""
        own, shape = self._shape(operand)[:], list[Size]()
        for before, after in _groups(old, new, self._sizes):
            if all(self._sizes.equal(size, 1) for size in own[before]):
                shape += [1] * len(new[after])
            else:
                own[before], shape = old[before], shape + new[after]
        return self.reshaped(self._builder.expand(operand, own), shape + own[len(old) :])

    def _along(self, call: NormalCall, source: Value, axes: list[int]) -> None:
        kept = {"keepdim": True} if "keepdim" in call.args else {}
        dim = axes if isinstance(call.args["dim"], list) else axes[0]
        self.change(call, self=source, dim=dim, **kept)


def _stuck() -> Declined:
    return Declined("build", "the view cannot pass this call")


def _groups(old: list[Size], new: list[Size], sizes: Sizes) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements before a reshape and after it."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        ends = range(cuts[-1][1] + 1, len(new))
        j = next((j for j in ends if sizes.equal(math.prod(old[:i]), math.prod(new[:j]))), None)
        cuts += [(i, j)] if j else []
    pairs = zip(cuts, [*cuts[1:], (len(old), len(new))], strict=True)
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in pairs]
