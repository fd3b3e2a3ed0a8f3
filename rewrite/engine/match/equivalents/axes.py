"""A view of a call is that call on views of its operands, as far as its map of axes allows.

`exp(x).mT` is `exp(x.mT)`, and `sum(x, [0], keepdim=True).mT` is `sum(x.mT, [1], keepdim=True)`.
Step by step, this shows a pattern a fragment with its axes where the pattern has them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch.fx import Node

from rewrite.compat.symbols import NeedsGuard
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.normal_form import Calls, NormalCall
from rewrite.engine.match.automaton import State
from rewrite.engine.match.equivalents.moving import Moving
from rewrite.engine.match.equivalents.provider import Equivalent, Provider, Request
from rewrite.ops import axes, traits
from rewrite.ops.shapes import Size
from rewrite.ops.views import View, inverse, permutation
from rewrite.values import Declined, Value

aten = torch.ops.aten

MAX_VIEWS = 6
"""In a row, between two steps of a pattern."""
MAX_CALLS = 24
"""Before a root, among which a reduction is looked for."""

_TURNING = traits.ALONG_AXES | traits.PERMUTES


class Axes(Provider):
    _has_turns = False  # whether the graph permutes, or reduces any axis but the last

    def state(self, value: Value, call: NormalCall | None) -> State | None:
        if call and call.name in _TURNING:
            self._has_turns |= call.args.get("dim") not in (-1, [-1])
        calls, automaton = self.facts.calls, self.automaton
        if call and call.name in traits.MATRIX_PRODUCTS and "equation" not in call.args:
            # With its axes moved, it is a product of views of its operands, in either order.
            chains = (map(self.index.state, _views(calls, x)) for x in call.args.values())
            a, b = (automaton.viewed(automaton.joined(*states)) for states in chains)
            product = partial(automaton.transition, aten.matmul.default, None, automaton.tensor)
            return automaton.joined(product(a, b), product(b, a))
        if not (call and call.source and (chain := beneath(calls, value))):
            return None
        state = self.index.state(call.source)
        if call.name in traits.PERMUTES and calls.name(chain[-1]) in traits.MATRIX_PRODUCTS:
            return automaton.joined(state, automaton.of_operators((aten.einsum.default,)))
        return None if call.view is View.IDENTITY else state

    def of(self, value: Value, request: Request) -> Iterable[Equivalent]:
        return filter(None, [pushed(self, value)])

    def of_root(self, root: Node) -> Iterator[Equivalent]:
        """The root with the axes that its fragment works along at the end."""
        call, fake = self.facts.calls.of(root), self.facts.fakes.tensor(root)
        if call is None or fake is None or fake.dim() < 2:
            return
        if not (self._has_turns or call.name in traits.MATRIX_PRODUCTS | traits.PER_CHANNEL):
            return
        shape, every = self.facts.fakes.shape(root), list(range(fake.dim()))
        is_per_channel = call.name in traits.PER_CHANNEL and len(shape) > 2
        if call.name in traits.MATRIX_PRODUCTS:
            ends = [[axis] for axis in every[0 if "equation" in call.args else -2 : -1]]
        else:
            ends = [[1]] if is_per_channel else self._working_axes(root, shape)
        orders = [([a for a in every if a not in end] + end, len(end)) for end in ends]
        for order, count in orders + [(back, 1) for back in self._unpermuted(root)]:
            permuted = [shape[axis] for axis in order]
            merged = [*permuted[:-count], math.prod(permuted[-count:])]
            moving = Moving(self, [root], root)
            with contextlib.suppress(Declined, NeedsGuard):
                if is_per_channel:  # it is the same on a matrix with a column for each channel
                    rows = moving.permuted(call.args["input"], order)
                    matrix = moving.reshaped(rows, [math.prod(merged[:-1]), merged[-1]])
                    moving.change(call, input=matrix)
                else:
                    moving.permute(order)
                    moving.reshape(merged)
                if moving.value is not root:
                    yield Equivalent(moving.value, moving.covers, partial(_undo, order, permuted))

    def _working_axes(self, root: Node, shape: Sequence[Size]) -> list[list[int]]:
        """Those of the reductions that the root is computed from, element by element."""
        found: list[list[int]] = []
        queue = [root]
        for value in queue:
            call = self.facts.calls.of(value)
            if call is None or len(queue) > MAX_CALLS:
                continue
            if call.name in traits.ALONG_AXES and (own := self.facts.calls.axes(call)):
                is_new = own.mixed() not in (*found, [len(shape) - 1])
                reduced = self.facts.fakes.shape(call.args["self"])
                if is_new and self.facts.sizes.same_shape(reduced, shape):
                    found.append(own.mixed())
            elif call.view or call.name in traits.PERMUTES or traits.is_elementwise(call.op):
                queue += [operand for operand in value.all_input_nodes if operand not in queue]
        return found

    def _unpermuted(self, value: Value) -> Iterator[list[int]]:
        """If a value is a function of one permuted tensor, the axes that undo the permutation."""
        for _ in range(MAX_CALLS):
            call, sources = self.facts.calls.of(value), value.all_input_nodes
            if call is None or len(sources) != 1:
                return
            if call.name in traits.PERMUTES:
                yield inverse(permutation(call.name, call.args, len(self.facts.fakes.shape(value))))
            if not (call.view is View.IDENTITY or traits.is_elementwise(call.op)):
                return
            value = sources[0]


def _undo(order: list[int], permuted: list[Size], builder: Builder, result: Value) -> Value:
    return builder.permute(builder.reshape(result, permuted), inverse(order))


def _views(calls: Calls, value: Value) -> list[Value]:
    """A value, and those of which it is a permutation, a reshape or a copy."""
    chain = [value]
    while len(chain) <= MAX_VIEWS and (call := calls.of(chain[-1])):
        if not (call.view in (View.RESHAPE, View.IDENTITY) or call.name in traits.PERMUTES):
            break
        chain.append(call.source)
    return chain


def beneath(calls: Calls, value: Value) -> list[Value]:
    """The views and copies that lead to a value, and then a call that they may pass."""
    *views, last = chain = _views(calls, value)
    call = calls.of(last)
    is_viewed = any(calls.view(view) is not View.IDENTITY for view in views)
    return chain if is_viewed and call and axes.has_map(call.op) else []


def pushed(provider: Provider, value: Value) -> Equivalent | None:
    """If a value is a view of a call, that call on views."""
    memo, key = provider.facts.scratch, (pushed, value)
    if key not in memo:
        memo[key] = None
        if chain := beneath(provider.facts.calls, value):
            moving = Moving(provider, list(chain), chain[-1])
            with contextlib.suppress(Declined):
                for view in reversed(chain[:-1]):
                    moving.take(view)
                memo[key] = Equivalent(moving.value, moving.covers)
    return memo[key]
