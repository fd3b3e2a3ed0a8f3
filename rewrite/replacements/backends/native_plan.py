"""The plan of a call on the native kernels: what its launcher declares. This imports llvmlite."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rewrite.compat.storage import address_of
from rewrite.kernels.cpu.jit import operands, threads
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.launch import Launcher, Layout, Schedule
from rewrite.weights.packing import Packing

WEIGHT = 1
"""The operand whose packed copy a launcher is told of."""


class NativePlan:
    """A program puts its schedule into a table. Called, it runs that by itself."""

    def __init__(
        self,
        launcher: Launcher,
        target: Target,
        tensors: Mapping[str, Tensor | None],
        packings: Mapping[str, Packing],
    ) -> None:
        """The launcher takes the tensors by name. A call gives them in this order."""
        self._launcher, self._target = launcher, target
        self._layouts = {name: None if x is None else Layout.of(x) for name, x in tensors.items()}
        self.packings = {at: packings[name] for at, name in enumerate(tensors) if name in packings}
        self._schedules: dict[torch.dtype | None, Schedule] = {}

    def schedule(self, packed: torch.dtype | None) -> Schedule:
        """For a weight whose packed copy has this dtype, or for one that has none."""
        if packed not in self._schedules:
            twins = {name: own and own.empty("meta") for name, own in self._layouts.items()}
            planner = Planner(self._target, list(twins.values()))
            launcher = partial(self._launcher, packed=packed) if packed else self._launcher
            self._schedules[packed] = planner.finish(launcher(planner, **twins))
        return self._schedules[packed]

    def __call__(self, *tensors: Any) -> Any:
        bases, packed = list(tensors), None
        for at, packing in self.packings.items():
            if (copy := packing.kept(tensors[at])) is None and packing.is_required:
                copy = packing.pack(tensors[at])
            if copy is not None:
                bases[at], packed = copy, copy.dtype if at == WEIGHT else packed
        buffers, launches, results = self.schedule(packed)
        bases += map(operands.allocate, buffers)
        addresses = [0 if base is None else address_of(base) for base in bases]
        if any(map(is_freed, bases, addresses)):
            raise RuntimeError("a tensor has elements but no memory; was its storage freed?")
        for entry, numbers, size, places in launches:
            workspace = threads.workspace(size)
            known = *addresses, workspace.address
            entry(numbers, struct.pack(f"{len(places)}Q", *[known[at] + n for at, n in places]))
        return itemgetter(*results)(bases)


def is_freed(tensor: Tensor | None, address: int) -> bool:
    """Whether a tensor has elements but no memory."""
    if tensor is None or address > tensor.storage_offset() * tensor.itemsize:
        return False
    return bool(tensor.numel())
