"""Read the end of a fragment with its axes in another order, and put the result back after."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.equivalents.axes import Arranging, rearranges
from rewrite.ops import traits
from rewrite.ops.views import View, inverse, permutation
from rewrite.values import Declined, Value

MAX_CALLS = 24
"""Before a root, among which a reduction is looked for."""


@dataclass(frozen=True)
class Arrangement:
    """A permutation, and then a reshape."""

    axes: list[int]
    permuted: list[Any]
    shape: list[Any]

    def undo(self, builder: Builder, result: Value) -> Value:
        return builder.permute(builder.reshape(result, self.permuted), inverse(self.axes))


def may_turn(call: NormalCall) -> bool:
    """Whether a fragment with this call may have a root with options."""
    if call.name in traits.ALONG_AXES:
        return call.args.get("dim") not in (-1, [-1])
    return call.name in traits.MATRIX_PRODUCTS or call.name in traits.PER_CHANNEL


def options(builder: Builder, root: Node) -> Iterator[tuple[Arrangement, Arranging]]:
    """Each way in which the fragment may lie, with the root as it reads that way."""
    start = Arranging(builder, [root], root)
    call, fake = builder.facts.calls.of(root), builder.facts.fakes.tensor(root)
    if call is None or fake is None or fake.dim() < 2:
        return
    shape, every = start.shape_of(root), list(range(fake.dim()))

    def with_last(last: list[int]) -> Arrangement:
        axes = [axis for axis in every if axis not in last] + last
        permuted, others = [shape[axis] for axis in axes], len(axes) - len(last)
        return Arrangement(axes, permuted, [*permuted[:others], math.prod(permuted[others:])])

    read = _arranged
    if call.name in traits.MATRIX_PRODUCTS:
        found = [with_last([axis]) for axis in every[0 if "equation" in call.args else -2 : -1]]
    elif call.name in traits.PER_CHANNEL and len(shape) > 2:
        turned = with_last([1])
        rows = [math.prod(turned.shape[:-1]), shape[1]]
        found = [Arrangement(turned.axes, turned.permuted, rows)]
        read = _on_rows
    else:
        found = [with_last(last) for last in _working_axes(start) if last != every[-1:]]
        if back := _unpermuted(start):
            found.append(Arrangement(back, *[[shape[axis] for axis in back]] * 2))
    for arrangement in found:
        with contextlib.suppress(Declined):
            yield arrangement, read(builder, root, arrangement)


def _working_axes(start: Arranging) -> list[list[int]]:
    """The axes of the reductions that the root is computed from, element by element."""
    facts, shape = start.builder.facts, start.shape_of(start.value)
    found, queue = [], [start.value]
    for value in queue:
        call = facts.calls.of(value)
        if call is None or len(queue) > MAX_CALLS:
            continue
        if own := start.axes_of(call):
            operand = start.shape_of(call.args["self"])
            if own not in found and facts.sizes.same_shape(operand, shape):
                found.append(own)
        elif call.view or rearranges(call) or traits.is_elementwise(call.op):
            queue += [operand for operand in value.all_input_nodes if operand not in queue]
    return found


def _unpermuted(start: Arranging) -> list[int] | None:
    """If the root is a function of one permuted tensor, the axes that undo the permutation."""
    calls, value = start.builder.facts.calls, start.value
    for _ in range(MAX_CALLS):
        call, sources = calls.of(value), value.all_input_nodes
        if call is None or len(sources) != 1:
            break
        if call.name in traits.PERMUTES:
            return inverse(permutation(call.name, call.args, len(start.shape_of(value))))
        if not (call.view is View.IDENTITY or traits.is_elementwise(call.op)):
            break
        value = sources[0]
    return None


def _arranged(builder: Builder, root: Node, arrangement: Arrangement) -> Arranging:
    reading = Arranging(builder, [root], root)
    reading.permute(arrangement.axes)
    reading.reshape(arrangement.shape)
    return reading


def _on_rows(builder: Builder, root: Node, arrangement: Arrangement) -> Arranging:
    """A call on each channel is the same on a matrix with a column for each channel."""
    reading = Arranging(builder, [root])
    call = reading.call_of(root)
    turned = reading.permuted(call.args["input"], arrangement.axes)
    matrix = reading.reshaped(turned, arrangement.shape)
    reading.value = reading.call(call.op, call.args | {"input": matrix})
    return reading
