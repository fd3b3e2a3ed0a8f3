"""A rewritten graph as data: a list of calls, which prints and pickles."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from rewrite.compat.operators import HigherOrderOperator, OpOverload, full_name, short_name
from rewrite.ops import schemas
from rewrite.values import leaves, mapped


class Slot(int):
    """Stands for a value: the inputs of a program come first, and then each step's result."""

    def __repr__(self) -> str:
        return f"v{int(self)}"


Type = tuple[torch.dtype, tuple[Any, ...]]
"""The dtype and the symbolic shape of a tensor."""


class Step(NamedTuple):
    """A call whose arguments may hold slots."""

    target: Callable[..., Any]
    args: Any
    kwargs: Any
    type: Type | None = None
    """Of a result that is one tensor."""
    node: str = ""
    """The name of the graph's node that it comes from."""
    origin: Any = None
    """For a profile, that node itself and its place in the model."""

    @property
    def op(self) -> str:
        """So that it can be asked about as a node is."""
        return "call_function"

    def reads(self) -> list[Slot]:
        return slots_in((self.args, self.kwargs))

    def with_slots(self, values: Any) -> Step:
        """With `values[slot]` in the place of each slot."""
        return Step(self.target, filled(self.args, values), filled(self.kwargs, values), *self[3:])

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.target, OpOverload):  # an operator itself cannot be pickled
            return _by_name, (str(self.target), *self[1:])
        if isinstance(self.target, HigherOrderOperator):
            return _by_name, (f"higher_order.{self.target.name()}", *self[1:])
        return Step, tuple(self)

    def __str__(self) -> str:
        name = short_name(self.target)
        named = [*((None, a) for a in self.args), *self.kwargs.items()]
        if isinstance(op := self.target, OpOverload):
            name, given = full_name(op), schemas.by_name(op, self.args, self.kwargs)
            named = [
                (None if p.required else p.name, given[p.name])
                for p in schemas.parameters(op)
                if p.required or repr(given[p.name]) != repr(p.default)
            ]
        return f"{name}({', '.join(f'{key}={a!r}' if key else repr(a) for key, a in named)})"


def _by_name(name: str, *rest: Any) -> Step:
    return Step(operator.attrgetter(name)(torch.ops), *rest)


def slots_in(nested: Any) -> list[Slot]:
    return [leaf for leaf in leaves(nested) if type(leaf) is Slot]


def filled(nested: Any, values: Any) -> Any:
    return mapped(nested, lambda leaf: values[leaf] if type(leaf) is Slot else leaf)


@dataclass(frozen=True, repr=False)
class Program:
    """Its constants are the last of its `inputs`, so one program serves any set of weights."""

    inputs: int
    steps: Sequence[Step]
    outputs: Sequence[Any]
    segments: Sequence[range] = ()
    """The runs of steps that one native loop can launch."""
    types: Sequence[Any] = ()
    """For each input, its `Type` or None."""

    @cached_property
    def last_reads(self) -> list[int]:
        """For each slot, the last step that needs it. For an output that is past the end."""
        last = [-1] * self.inputs + list(range(len(self.steps)))
        for at, reads in enumerate([*map(Step.reads, self.steps), slots_in(self.outputs)]):
            for slot in reads:
                last[slot] = at
        return last

    @cached_property
    def dead(self) -> list[list[int]]:
        """For each step, the slots that are freed after it."""
        dead: list[list[int]] = [[] for _ in range(len(self.steps) + 1)]
        for slot, last in enumerate(self.last_reads):
            dead[last].append(slot)
        return dead

    def __call__(self, *inputs: Any) -> list[Any]:
        """Make each call through PyTorch's dispatcher. This is what a program means."""
        values = list(inputs)
        for step, dead in zip(self.steps, self.dead, strict=False):
            args, kwargs = filled((step.args, step.kwargs), values)
            values.append(step.target(*args, **kwargs))
            for slot in dead:
                values[slot] = None
        return list(filled(self.outputs, values))

    def __repr__(self) -> str:
        inside = f"{sum(map(len, self.segments))} of them in {_count(self.segments, 'segment')}"
        return f"a program of {_count(self.steps, 'step')}" + f", {inside}" * bool(self.segments)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"program(v0 to v{self.inputs - 1}):"
        for at, step in enumerate(self.steps):
            segment = next((steps for steps in self.segments if at in steps), None)
            if segment and at == segment.start:
                yield "    segment:"
            slot = Slot(self.inputs + at)
            kind = step.type and f": {str(step.type[0]).removeprefix('torch.')}{list(step.type[1])}"
            yield f"{'    ' * (1 + bool(segment))}{slot}{kind or ''} = {step}"
        yield f"    return {', '.join(map(repr, self.outputs))}"


def _count(items: Sequence[Any], word: str) -> str:
    return f"{len(items):,} {word}{'s' * (len(items) != 1)}"
