"""Plan a run of steps: the launches that they make, and the memory that each launch uses."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.compat.fakes import storage_of
from rewrite.kernels.launch import Layout, Place
from rewrite.kernels.unsupported import Unsupported
from rewrite.replacements.backends.native_plan import WEIGHT
from rewrite.replacements.selection import selector
from rewrite.replacements.selection.records import KernelCall
from rewrite.runtime import lower
from rewrite.runtime.declarations import BaseIndex, native_plan, operands
from rewrite.runtime.program import Program, Slot, Step
from rewrite.runtime.signatures import Signatures, on_blanks
from rewrite.values import leaves, tensors_in
from rewrite.weights.packing import Constant


@dataclass(eq=False)
class Value:
    """A tensor or a number. One that has no `base` is its own: an input, a copy or a buffer."""

    layout: Slot
    base: Value | None = None
    given: int | None = None
    """For an input, its slot."""

    @property
    def root(self) -> Value:
        return self.base or self


class Row(NamedTuple):
    """A launch. Its bases are values, `WORKSPACE` and `FAULT`."""

    record: int
    bases: Sequence[Any]


class Table:
    """The steps from the first of `steps`, as far as they can be launched for these values.

    `steady` are the slots that seldom change their layout.
    """

    def __init__(
        self, program: Program, steps: range, values: Sequence[Any], steady: Collection[int]
    ) -> None:
        self.signatures = Signatures()
        self.rows: list[Row] = []
        self.buffers: list[Value] = []
        self.inputs: dict[int, Value] = {}
        self.copies: dict[Value, Tensor] = {}
        """The packed ones. `given` is the slot of each one's weight."""
        self.calls: list[KernelCall] = []
        self.written: dict[int, Any] = {}
        """The inputs that a launch writes, with their storages."""
        self.stop = steps.start
        self._program, self._values, self._steady = program, values, steady
        self._made: dict[int, Any] = {}
        self._packings: dict[Any, Any] = {}
        with contextlib.suppress(Unsupported):
            for step in program.steps[steps.start : steps.stop]:
                self._made[program.inputs + self.stop] = self._add(step)
                self.stop += 1
        self.outputs = {s: v for s, v in self._made.items() if program.last_reads[s] >= self.stop}
        self.dead = [
            s for s in self.inputs if program.inputs <= s and program.last_reads[s] < self.stop
        ]
        del self._values

    def _add(self, step: Step) -> Any:
        is_item = step.target is operator.getitem and list(map(type, step.args)) == [Slot, int]
        if is_item and isinstance(items := self._made.get(step.args[0]), list):
            return items[step.args[1]]
        known = {slot: self._value(slot) for slot in step.reads()}
        bases: list[Any] = [known[x] if type(x) is Slot else None for x in operands(step)]
        step = step.with_slots({slot: value.layout for slot, value in known.items()})
        copies = self._packed(step, bases) if lower.fused(step.target) else {}
        signature = self.signatures.of(step, copies[WEIGHT].dtype if WEIGHT in copies else None)
        if step.target in lower.WRITES:
            self._write(*(value.root for value in (bases[0], *filter(None, bases[1:]))))
        for at, copy in copies.items():
            bases[at] = Value(bases[at].layout, given=bases[at].given)
            self.copies[bases[at]] = copy
        declared, numbers = signature.first.declared, map(Slot, signature.gives)
        self.buffers += (made := [Value(next(numbers)) for _ in declared.buffers])
        bases += made
        for record, launch in enumerate(declared.launches, signature.record):
            self.rows.append(
                Row(record, [at if at < 0 else bases[at].root for at, _ in launch.places])
            )
        self.calls += filter(None, [declared.record])

        def value(result: Any, number: Slot) -> Value:
            if type(result) is BaseIndex:
                return bases[result]
            return Value(number, bases[result.base].root if type(result) is Place else None)

        results = list(map(value, declared.results, numbers))
        return results if declared.is_list else results[0]

    def _value(self, slot: Slot) -> Value:
        if isinstance(made := self._made.get(slot), Value):
            return made
        if slot not in self.inputs:
            held: Any = None if made else self._values[slot]
            if not (type(held) in (int, Constant) or (selector.is_plain(held) and held.is_cpu)):
                raise Unsupported("an operand is no plain tensor, and no size")
            if torch.is_grad_enabled() and getattr(held, "requires_grad", False):
                raise Unsupported("an operand has a gradient")
            layout = Layout.of(held) if isinstance(held, Tensor) else getattr(held, "layout", held)
            group = "steady" if slot in self._steady else "varying"
            self.inputs[slot] = Value(self.signatures.number(layout, group), given=slot)
        return self.inputs[slot]

    def _write(self, target: Value, *sources: Value) -> None:
        """PyTorch itself is to refuse an overlap, and a write to an inference tensor."""
        is_given = target.given is not None
        if target in sources or (is_given and sources[-1].given is not None):
            raise Unsupported("a write may overlap what it reads")
        if target.given is not None:
            if self._values[target.given].is_inference() > torch.is_inference_mode_enabled():
                raise Unsupported("the target is an inference tensor")
            self.written[target.given] = storage_of(self._values[target.given])

    def _packed(self, step: Step, bases: Sequence[Any]) -> dict[int, Tensor]:
        """The copies that a fused step's kernel takes in place of its operands."""
        if (key := (step.target, repr(step.args))) not in self._packings:
            self._packings[key] = native_plan(on_blanks(step, self.signatures.layouts))[0].packings
        copies = {}
        for at, packing in self._packings[key].items():
            if (slot := bases[at].given) is None or slot >= self._program.inputs:
                raise Unsupported("the weight is computed at each call")
            if any(storage_of(x) in self.written.values() for x in tensors_in(self._values[slot])):
                raise Unsupported("the weight has just been written")
            if (copy := packing.kept(self._values[slot])) is not None:
                copies[at] = copy
            elif packing.is_required or isinstance(self._values[slot], Constant):
                raise Unsupported("the weight has no lasting copy for this kernel")
        return copies

    def returned(self) -> list[Value]:
        """The buffers that later steps need. They must lie outside the arena."""
        roots = {value.root for value in leaves(list(self.outputs.values()))}
        return [buffer for buffer in self.buffers if buffer in roots]

    def words(self, bases: Sequence[Sequence[Any]]) -> list[int]:
        """The rows as the native loop reads them. Each base stands for some values."""
        numbers = {value: at for at, values in enumerate(bases) for value in values}
        rows = ([row.record, *map(numbers.__getitem__, row.bases)] for row in self.rows)
        return list(itertools.chain.from_iterable(rows))
