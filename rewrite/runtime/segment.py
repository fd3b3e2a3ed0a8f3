"""Run a table of launches: check its inputs, bind their sizes, and call the native loop."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate, chain, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.compat.dispatch import any_requires_grad, empty_on_cpu, layout_check
from rewrite.compat.storage import address_of
from rewrite.kernels.cpu.jit import operands, run, targets, threads
from rewrite.kernels.cpu.jit.machine import FAULT, WORKSPACE
from rewrite.kernels.cpu.jit.memory import LINE
from rewrite.kernels.launch import Layout
from rewrite.replacements.backends.native_plan import is_freed
from rewrite.replacements.selection import records
from rewrite.runtime import memory
from rewrite.runtime.table import Table, Value
from rewrite.values import mapped, picker
from rewrite.weights.fingerprints import Fingerprint

MAX_BINDINGS = 256
"""The sets of sizes that one segment remembers."""
_ANY_OFFSET = 1 << 32  # the address of a view of a freed storage is its offset


class _Binding(NamedTuple):
    """What depends on sizes."""

    layouts: Sequence[Any]
    records: Any
    returned: Sequence[Any]
    has_large: bool
    regions: Sequence[int]
    """Where the workspace and each region start in the arena, and then where it ends."""


class Segment:
    """It keeps no tensor alive but packed copies. Any number of threads may run it at once."""

    def __init__(self, table: Table, values: Sequence[Any], steady: Collection[int]) -> None:
        self.stop, self._signatures, self._outputs = table.stop, table.signatures, table.outputs
        self._calls = [call.by("segment") for call in table.calls]
        self._dead, self._written = table.dead, picker(list(table.written))
        self._guard(table, values, steady)
        used = dict.fromkeys(chain.from_iterable(row.bases for row in table.rows))
        read = [value for value in table.inputs.values() if value in used]
        self._read, self._returned = picker([value.given for value in read]), table.returned()
        regions = _regions(table, set(self._returned))
        self._regions = [{buffer.layout for buffer in region} for region in regions]
        self._copies = list(table.copies.values())
        self._addresses = list(map(address_of, self._copies))
        before = ([base] for base in (*read, *self._returned, WORKSPACE))
        after = ([base] for base in (*table.copies, FAULT))
        self._loop = run.loop(targets.host(), table.words([*before, *regions, *after]))
        self._bindings: dict[Hashable, _Binding | None] = {}

    def _guard(self, table: Table, values: Sequence[Any], steady: Collection[int]) -> None:
        tensors = [slot for slot in table.inputs if isinstance(values[slot], Tensor)]
        # PyTorch's check refuses one tensor twice, so a repeat is compared with the first.
        firsts = {id(values[slot]): slot for slot in sorted(tensors, key=steady.__contains__)}
        repeats = [slot for slot in tensors if slot != firsts[id(values[slot])]]
        self._repeats = picker(repeats), picker([firsts[id(values[slot])] for slot in repeats])
        self._tensors = picker(list(firsts.values()))
        varies = [slot not in steady for slot in firsts.values()]
        self._fits = layout_check(self._tensors(values), varies)
        self._has_gradients = any_requires_grad(*self._tensors(values))
        varying = [slot for slot in tensors if slot not in steady]
        sizes = [slot for slot in table.inputs if type(values[slot]) is int]
        self._varying, self._sizes = picker(varying), picker(sizes)
        # Inputs whose layouts have one number must go on having one layout.
        numbers = [table.inputs[slot].layout for slot in (*varying, *sizes)]
        self._numbers = list(dict.fromkeys(numbers))
        self._distinct = picker(list(map(numbers.index, self._numbers)))
        self._spread = picker(list(map(self._numbers.index, numbers)))
        slots = {copy.given for copy in table.copies}
        self._weights = picker([slot for slot in tensors if slot in slots])
        self._fingerprint = Fingerprint(*self._weights(values))

    def is_stale(self, values: Sequence[Any]) -> bool:
        """Whether a weight has changed since it was packed."""
        return bool(self._copies) and not self._fingerprint.is_unchanged(*self._weights(values))

    def run(self, values: list[Any]) -> bool:
        """Put its outputs among the values. False if it is not for such inputs."""
        if not self._fits(*self._tensors(values)):
            return False
        if self._has_gradients and torch.is_grad_enabled():
            return False
        repeats, firsts = self._repeats
        if not all(map(operator.is_, repeats(values), firsts(values))):
            return False
        varying = self._varying(values)
        strided = zip(map(Tensor.size, varying), map(Tensor.stride, varying), strict=True)
        layouts = (*strided, *self._sizes(values))
        if self._spread(key := self._distinct(layouts)) != layouts:
            return False
        if not (binding := self._bindings.get(key) or self._bind(key)):
            return False
        if written := self._written(values):
            # As any writer does, this ends a storage's copy-on-write.
            list(map(Tensor.data_ptr, written))
            torch.autograd.graph.increment_version(written)
        addresses = list(map(address_of, read := self._read(values)))
        if min(addresses, default=0) < _ANY_OFFSET and any(map(is_freed, read, addresses)):
            return False
        self._launch(binding, addresses, values)
        return True

    def _launch(self, binding: _Binding, addresses: list[int], values: list[Any]) -> None:
        layouts, regions = binding.layouts, binding.regions
        made = dict(zip(self._returned, starmap(empty_on_cpu, binding.returned), strict=True))
        for tensor in made.values() if binding.has_large else ():
            operands.on_huge_pages(tensor)
        arena = threads.workspace(regions[-1])
        addresses += map(Tensor.data_ptr, made.values())
        addresses += [arena.address + at for at in regions[:-1]]
        if not self._loop(arena.address, binding.records, addresses + self._addresses):
            raise IndexError("index out of range in self")
        result = functools.partial(_result, layouts, made, values)
        for slot, output in self._outputs.items():
            values[slot] = result(output) if type(output) is Value else mapped(output, result)
        for slot in self._dead:
            values[slot] = None
        for call in self._calls if records.LOGS else ():
            records.note(call)

    def _bind(self, key: Any) -> _Binding | None:
        if key in self._bindings:
            return None
        if len(self._bindings) >= MAX_BINDINGS:
            self._bindings = {}
        first, binding = self._signatures.layouts, None
        given = {
            number: now if type(now) is int else Layout(now[0], now[1], first[number].dtype)
            for number, now in zip(self._numbers, key, strict=True)
        }
        if bound := self._signatures.bind(given):
            layouts, bounds = bound
            own = [record for each in bounds for record in each.records]
            workspace = max(x.workspace for each in bounds for x in each.declared.launches)
            sizes = (max(_bytes(layouts[n]) for n in numbers) for numbers in self._regions)
            regions = list(accumulate(sizes, initial=workspace))
            made = [layouts[buffer.layout] for buffer in self._returned]
            returned = [(tuple(layout.shape), *layout[1:3]) for layout in made]
            has_large = any(_bytes(layout) >= operands.LARGE for layout in set(made))
            pointers = (ctypes.c_char_p * len(own))(*own)
            binding = _Binding(layouts, pointers, returned, has_large, [0, *regions])
        self._bindings[key] = binding
        return binding


def _result(layouts: Any, made: dict[Value, Tensor], values: list[Any], value: Value) -> Any:
    if value not in made:
        if not value.base:
            return layouts[value.layout] if value.given is None else values[value.given]
        made[value] = layouts[value.layout].view(_result(layouts, made, values, value.base))
    return made[value]


def _bytes(layout: Layout) -> int:
    """Of a buffer, in whole cache lines."""
    return -(-torch.Size(layout.shape).numel() * layout.dtype.itemsize // LINE) * LINE


def _regions(table: Table, returned: Collection[Value]) -> list[list[Value]]:
    """The buffers that share each region of the arena."""
    uses: dict[Value, list[int]] = {
        buffer: [] for buffer in table.buffers if buffer not in returned
    }
    for at, row in enumerate(table.rows):
        for base in filter(uses.__contains__, row.bases):
            uses[base].append(at)
    layouts = table.signatures.layouts
    lifetimes = [
        memory.Lifetime(at[0], at[-1], _bytes(layouts[b.layout])) for b, at in uses.items()
    ]
    regions: dict[int, list[Value]] = {}
    for buffer, region in zip(uses, memory.regions(lifetimes), strict=True):
        regions.setdefault(region, []).append(buffer)
    return list(regions.values())
