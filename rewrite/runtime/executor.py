"""Run a program: each segment in the native loop, and the other steps one by one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.compat.dispatch import any_requires_grad, is_intercepted, layout_check
from rewrite.replacements.selection import records, selector
from rewrite.runtime import lower
from rewrite.runtime.program import Program, Slot, Step, slots_in
from rewrite.values import tensors_in
from rewrite.weights.packing import Constant

aten = torch.ops.aten

MAX_SEGMENTS = 8
"""The plans that are kept for the steps from one on. Each serves many sizes."""

around_step: ContextVar[Callable[[Step], Any] | None] = ContextVar("around_step", default=None)
"""Under the profiler, gives a context in which to make a step."""

_Reader = Callable[[list[Any]], Any]


class _Alone(NamedTuple):
    """The plan of a fused step that starts no segment, and a check of the layouts it is for."""

    fits: Callable[..., bool]
    operands: _Reader
    chosen: selector.Chosen


class Executor:
    """A program with its constants. `weights` are the inputs that seldom change their layout."""

    def __init__(
        self, program: Program, constants: Sequence[Any] = (), weights: Collection[int] = ()
    ) -> None:
        self.program, self._constants = program, list(constants)
        own = range(program.inputs - len(constants), program.inputs)
        self._steady = {*weights, *own}
        self._packed = {at for at, x in zip(own, constants, strict=True) if type(x) is Constant}
        self._blank: list[Any] = [*constants, *[None] * len(program.steps)]
        self._runs = {at: steps for steps in program.segments for at in steps if self._is_fused(at)}
        self._calls: list[_Reader | None] = [None] * len(program.steps)
        self._results = self._reader(list(program.outputs))
        self._plans: tuple[Any, dict[int, Any], dict[int, _Alone]] = None, {}, {}

    def __call__(self, *inputs: Any) -> list[Any]:
        if (settings := selector.settings()) != self._plans[0]:
            self._plans = settings, {}, {}
        values, first, dead = [*inputs, *self._blank], self.program.inputs, self.program.dead
        at, count, calls = 0, len(self._calls), self._calls
        runs = () if is_intercepted() else self._runs
        if not runs and (around := around_step.get()):
            calls = [functools.partial(self._call_in, around, at) for at in range(count)]
        while at < count:
            if at in runs and (stop := self._launch(at, values)):
                at = stop
                continue
            values[first + at] = (calls[at] or self._call(at))(values)
            for slot in dead[at]:
                values[slot] = None
            at += 1
        return self._results(values)

    def _is_fused(self, at: int) -> bool:
        return bool(lower.fused(self.program.steps[at].target))

    def _launch(self, at: int, values: list[Any]) -> int | None:
        """Run the steps from this fused one on. Gives the next, or None if it has run none."""
        _, segments, alone = self._plans
        for segment in segments.get(at, ()):
            if segment.is_stale(values):
                segments.clear()  # and with them the old packed copies
                break
            if segment.run(values):
                return segment.stop
        if at in alone and self._run_alone(at, alone[at], values):
            return at + 1
        step: Any = self.program.steps[at]
        held = {slot: values[slot] for slot in step.reads()}
        held |= {slot: held[slot].layout.empty("cpu") for slot in self._packed & held.keys()}
        args, record = step.with_slots(held).args, lower.fused(step.target)
        assert record
        tensors = tensors_in(args)
        if not all(map(selector.is_plain, tensors)) or _records_gradients(tensors):
            return None
        chosen = selector.chosen_for(record, args)
        if chosen.record and chosen.record.backend == "native":
            from rewrite.runtime.segment import Segment  # these need llvmlite
            from rewrite.runtime.table import Table

            table = Table(self.program, range(at, self._runs[at].stop), values, self._steady)
            if table.rows and (new := Segment(table, values, self._steady)).run(values):
                segments[at] = [new, *segments.get(at, ())][:MAX_SEGMENTS]
                return new.stop
        # A size that is computed in the graph may differ for the same layouts.
        if not chosen.lasts or slots_in(record.scalars(step.args)):
            return None
        operands = self._reader(list(record.tensors(step.args)))
        alone[at] = _Alone(layout_check(tensors_in(operands(values))), operands, chosen)
        return at + 1 if self._run_alone(at, alone[at], values) else None

    def _run_alone(self, at: int, alone: _Alone, values: list[Any]) -> bool:
        operands = alone.operands(values)
        tensors = [x for x in operands if x is not None]
        if not alone.fits(*tensors) or _records_gradients(tensors):
            return False
        try:
            values[self.program.inputs + at] = alone.chosen.plan(*operands)
        except Exception:  # the dispatcher's call finds another plan, or raises again
            return False
        if records.LOGS and alone.chosen.record:
            records.note(alone.chosen.record.by("step"))
        for slot in self.program.dead[at]:
            values[slot] = None
        return True

    def _call_in(self, around: Callable[[Step], Any], at: int, values: list[Any]) -> Any:
        with around(self.program.steps[at]):
            return (self._calls[at] or self._call(at))(values)

    def _call(self, at: int) -> _Reader:
        target, args, kwargs, *_ = self.program.steps[at]
        function, given, named = _QUICKER.get(target, target), *map(self._reader, (args, kwargs))
        if target is aten.index_add.default and self._is_partial_sum(args[0]):
            function = _index_add_in_place
        call = self._calls[at] = lambda values: function(*given(values), **named(values))
        return call

    def _is_partial_sum(self, slot: Slot) -> bool:
        """A functional graph has a copy of the whole sum for each turn of a loop."""
        steps, at = self.program.steps, slot - self.program.inputs
        if at < 0 or steps[at].target is not aten.index_add.default:
            return False
        readers = steps[at + 1 : self.program.last_reads[slot] + 1]
        return slots_in([self.program.outputs, *(step[1:3] for step in readers)]).count(slot) == 1

    def _reader(self, nested: Any) -> _Reader:
        """From the values, `nested` with its slots filled."""
        if type(nested) is Slot:
            read = operator.itemgetter(nested)
            return (lambda values: read(values).plain()) if nested in self._packed else read
        if not slots_in(nested):
            return lambda _: nested
        if isinstance(nested, dict):
            named = {name: self._reader(item) for name, item in nested.items()}
            return lambda values: {name: read(values) for name, read in named.items()}
        parts = list(map(self._reader, nested))
        if isinstance(nested, tuple):
            return lambda values: tuple([read(values) for read in parts])
        return lambda values: [read(values) for read in parts]


def _records_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any_requires_grad(*tensors)


def _index_add_in_place(*args: Any, **kwargs: Any) -> Tensor:
    return (torch.index_add if is_intercepted() else Tensor.index_add_)(*args, **kwargs)


def _no_gradient(x: Tensor) -> Tensor:
    return torch.ops.rewrite.no_gradient.default(x) if torch.is_grad_enabled() else x.detach()


# These take the operator's own arguments, in a third of the time.
_QUICKER: dict[Any, Callable[..., Any]] = {
    torch.ops.rewrite.no_gradient.default: _no_gradient,
    aten.cat.default: torch.cat,
    aten.embedding.default: torch.embedding,
    aten.layer_norm.default: torch.layer_norm,
    aten.linear.default: torch.nn.functional.linear,
    aten.transpose.int: torch.transpose,
    aten.select.int: torch.select,
    aten.view.default: Tensor.view,
    **{
        getattr(aten, name).default: getattr(Tensor, name)
        for name in ("reshape", "expand", "permute", "unsqueeze", "contiguous", "split_with_sizes")
    },
}
