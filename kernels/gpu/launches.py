"""Play a schedule on a GPU, with as little work on the host as may be.

`held` lists a call's bases: its operands, and then its buffers. `addresses` has their addresses.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from rewrite.kernels.gpu.chip import Chip, ensure_context
from rewrite.kernels.launch import Place, Schedule

Copies = dict[int, tuple[Callable[[Tensor], Tensor], Place]]
"""For each buffer that PyTorch computes, a function and its argument."""


class Described(NamedTuple):
    """A tensor descriptor for a `Place`. It reads zeros past the edges."""

    place: Place
    strides: list[int]
    tile: list[int]

    def view(self, held: list[Any]) -> TensorDescriptor:
        view = self.place.view(held)
        return TensorDescriptor(view, [*view.shape], self.strides, self.tile)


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
        places = ((at, arg) for at, arg in enumerate(args) if isinstance(arg, Place))
        self._pointers = [(at, place.base, place.layout.offset) for at, place in places]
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
            descriptor.base = place.view(held) if place.layout.offset else held[place.base]
        function, metadata = built.function, built.packed_metadata
        built.run(self._programs, 1, 1, stream, function, metadata, None, None, None, *args)


def play(
    schedule: Schedule, copies: Copies, device: torch.device, held: list[Any], addresses: list[int]
) -> Any:
    buffers, launches, results = schedule
    for buffer in buffers:
        copy = copies.get(len(held))
        held.append(copy[0](copy[1].view(held)).contiguous() if copy else buffer.empty(device))
        addresses.append(held[-1].data_ptr())
    if launches[-1].built is None or _is_profiled():
        for launch in launches:
            launch.start(held)
    elif (active := driver.active).get_current_device() == (index := device.index or 0):
        _restart(launches, held, addresses, active.get_current_stream(index))
    else:
        with torch.cuda.device(index):
            _restart(launches, held, addresses, active.get_current_stream(index))
    return itemgetter(*results)(held)


def _restart(launches: Any, held: list[Any], addresses: list[int], stream: int) -> None:
    for launch in launches:
        launch.restart(held, addresses, stream)


def _is_profiled() -> bool:
    """Whether Triton has a hook to call at each launch: a function, or a chain of some."""
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
