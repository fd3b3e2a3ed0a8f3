"""The distinct calls of a segment, and the records of their launches for some sizes.

Layouts that are equal when a segment is planned get one number, and calls on the same numbers are
one *signature*. All the layers of a model thus come down to the signatures of one. For new sizes,
only those that read a changed layout are declared again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rewrite.kernels.cpu.jit import run
from rewrite.kernels.cpu.jit.machine import FAULT, WORKSPACE
from rewrite.kernels.launch import Layout, Place
from rewrite.kernels.unsupported import Unsupported
from rewrite.runtime.declarations import BaseIndex, Declaration, declare, operands
from rewrite.runtime.program import Slot, Step


class Bound(NamedTuple):
    """A signature for some sizes."""

    declared: Declaration
    layouts: Sequence[Any]
    """Of its buffers, and then of its results. A number stands for itself."""
    records: Sequence[bytes]

    def outline(self) -> Any:
        """All that a table's rows depend on."""
        results, _, buffers, launches, packings, _ = self.declared
        bases = [r.base if type(r) is Place else type(r) is BaseIndex and (r,) for r in results]
        uses = {at: packing.use for at, packing in packings.items()}
        return bases, len(buffers), [[base for base, _ in x.places] for x in launches], uses


class Signature(NamedTuple):
    """Its slots are numbers of layouts."""

    step: Step
    packed: torch.dtype | None
    reads: frozenset[int]
    gives: Sequence[int]
    first: Bound
    record: int
    """The number of its first record."""


class Signatures:
    def __init__(self) -> None:
        self.layouts: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._known: dict[Any, Signature] = {}
        self._records = 0

    def number(self, layout: Any, group: Any = None) -> Slot:
        """Of a layout or a number. Those of different groups are kept apart."""
        key = group, layout if isinstance(layout, Layout) else repr(layout)
        if key not in self._numbers:
            self._numbers[key] = len(self.layouts)
            self.layouts.append(layout)
        return Slot(self._numbers[key])

    def of(self, step: Step, packed: torch.dtype | None) -> Signature:
        """Raises `Unsupported` for a step that cannot be launched."""
        if (key := (step.target, repr(step[1:3]), packed)) not in self._known:
            first = _bound(step, packed, self.layouts)
            gives = list(map(self.number, first.layouts))
            reads = frozenset(step.reads())
            self._known[key] = Signature(step, packed, reads, gives, first, self._records)
            self._records += len(first.records)
        return self._known[key]

    def bind(self, given: Mapping[Slot, Any]) -> tuple[Sequence[Any], list[Bound]] | None:
        """All layouts and signatures, if some inputs have these layouts. None if the steps would
        do something else, or if layouts that have one number would differ."""
        layouts, bounds, settled = list(self.layouts), [], set[int](given)
        changed = set[int](at for at, layout in given.items() if layout != layouts[at])
        for at, layout in given.items():
            layouts[at] = layout
        for step, packed, reads, gives, first, _ in self._known.values():
            bound = first
            if not changed.isdisjoint(reads):
                try:
                    bound = _bound(step, packed, layouts)
                except Unsupported:
                    return None
                if bound.outline() != first.outline():
                    return None
            settled |= reads
            for number, layout in zip(gives, bound.layouts, strict=True):
                if layout != layouts[number]:
                    if number in settled:
                        return None
                    layouts[number] = layout
                    changed.add(number)
                settled.add(number)
            bounds.append(bound)
        return layouts, bounds


def on_blanks(step: Step, layouts: Sequence[Any]) -> Step:
    """Memory that is never touched costs nothing."""
    own = ((slot, layouts[slot]) for slot in step.reads())
    return step.with_slots({n: x.empty("cpu") if isinstance(x, Layout) else x for n, x in own})


def _bound(step: Step, packed: torch.dtype | None, layouts: Sequence[Any]) -> Bound:
    declared = declare(on_blanks(step, layouts), packed)
    bases = [*(layouts[x] if type(x) is Slot else None for x in operands(step)), *declared.buffers]
    starts = [getattr(layout, "offset", 0) for layout in (*bases, FAULT, WORKSPACE)]

    def placed(result: Any) -> Any:
        if type(result) is Place:
            return result.layout._replace(offset=starts[result.base] + result.layout.offset)
        return bases[result] if type(result) is BaseIndex else result

    records = [run.record(x, [starts[at] + n for at, n in x.places]) for x in declared.launches]
    return Bound(declared, [*declared.buffers, *map(placed, declared.results)], records)
