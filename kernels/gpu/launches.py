"""Play the steps that a `Planner` has noted, with as little work on the host as may be.

`held` lists a call's operands, and then its copies and buffers. `addresses` has their addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from rewrite.kernels.gpu.chip import Chip, ensure_context

Maker = Callable[[list[Any]], Tensor]
"""Gives the next of `held`, from the earlier ones."""


class Place(NamedTuple):
    """A view that starts `offset` bytes after the tensor `held[base]`."""

    base: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def view(self, held: list[Any]) -> Tensor:
        base = held[self.base]
        start = base.storage_offset() + self.offset // base.itemsize
        view = base.as_strided(self.shape, self.strides, start)
        return view if view.dtype == self.dtype else view.view(self.dtype)


class Described(NamedTuple):
    """A tensor descriptor for a `Place`. It reads zeros past the edges."""

    place: Place
    strides: list[int]
    tile: list[int]

    def view(self, held: list[Any]) -> TensorDescriptor:
        return TensorDescriptor(self.place.view(held), [*self.place.shape], self.strides, self.tile)


class Launch:
    """A kernel with its arguments. Its first start builds it, and later ones skip the JIT."""

    def __init__(
        self,
        chip: Chip,
        device: torch.device,
        kernel: Any,
        programs: int,
        args: tuple[Any, ...],
        options: dict[str, int],
    ) -> None:
        self._chip, self._device, self._kernel = chip, device, kernel
        self._programs, self._args, self._options = programs, args, options
        self._pointers = [(at, *a[:2]) for at, a in enumerate(args) if isinstance(a, Place)]
        self._descriptors: list[tuple[int, Place, dict[str, Any]]] = []
        self.built: Any = None

    def start(self, held: list[Any]) -> None:
        """Through the JIT or the interpreter, which look at each argument."""
        args = tuple(a.view(held) if isinstance(a, Place | Described) else a for a in self._args)
        grid = (self._programs,)
        built = self._chip.start(self._kernel, grid, self._device, args, self._options)
        self._descriptors = [
            (at, arg.place, vars(args[at]) | {"base": None})
            for at, arg in enumerate(self._args)
            if isinstance(arg, Described)
        ]
        self.built = built

    def restart(self, held: list[Any], addresses: list[int], stream: int) -> None:
        """Hand the addresses straight to the launcher that Triton has built."""
        args, built = list(self._args), self.built
        for at, base, offset in self._pointers:
            args[at] = addresses[base] + offset
        if self._descriptors:
            ensure_context(self._device)
        for at, place, fields in self._descriptors:
            # The constructor would check the layout again.
            args[at] = descriptor = object.__new__(TensorDescriptor)
            descriptor.__dict__ = fields.copy()
            descriptor.base = place.view(held) if place.offset else held[place.base]
        function, metadata = built.function, built.packed_metadata
        built.run(self._programs, 1, 1, stream, function, metadata, None, None, None, *args)


class Steps:
    """What one call does: make copies and buffers, launch, and return some of the buffers."""

    def __init__(
        self,
        device: torch.device,
        makers: Sequence[Maker],
        launches: Sequence[Launch],
        results: Sequence[int],
    ) -> None:
        self._index, self._makers, self._launches = device.index or 0, makers, launches
        self._results = itemgetter(*results)

    def play(self, held: list[Any], addresses: list[int]) -> Any:
        for make in self._makers:
            held.append(made := make(held))
            addresses.append(made.data_ptr())
        if self._launches[-1].built is None or _is_profiled():
            for launch in self._launches:
                launch.start(held)
        elif (active := driver.active).get_current_device() == self._index:
            self._restart(held, addresses, active)
        else:
            with torch.cuda.device(self._index):
                self._restart(held, addresses, active)
        return self._results(held)

    def _restart(self, held: list[Any], addresses: list[int], active: Any) -> None:
        stream = active.get_current_stream(self._index)
        for launch in self._launches:
            launch.restart(held, addresses, stream)


def _is_profiled() -> bool:
    """Whether Triton has a hook to call at each launch: a function, or a chain of some."""
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
