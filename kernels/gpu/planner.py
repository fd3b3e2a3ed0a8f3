"""Work out once what a launcher does on a GPU for some layouts, and repeat that for each call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels import launch
from rewrite.kernels.gpu.chip import Chip, chip_of, require_supported
from rewrite.kernels.gpu.launches import Copies, Launch, play
from rewrite.kernels.launch import Launcher, Schedule, start_of, twins

ALIGNMENT = 16
"""Triton builds one kernel for addresses that are multiples of this, and another for the rest."""


class Specialization(dict[str, Any]):
    """All that one build of a kernel is specialised on, as its `SPEC`. No length is part of it.

    While a profiler or a server has a compile hook installed, Triton writes each constant as JSON,
    and the build fails if it cannot. So this is a dictionary, whose entries are attributes too.
    Triton hashes it, so it must not change once it has been given to a launch.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


class Planner(launch.Planner):
    """For a `chip`. PyTorch makes the copies that a launcher needs."""

    def __init__(self, chip: Chip, device: torch.device, operands: Sequence[Tensor | None]) -> None:
        super().__init__(operands)
        self.chip, self._device = chip, device
        self.copies: Copies = {}

    def derived(self, compute: Callable[[Tensor], Tensor], operand: Tensor) -> Tensor:
        """`compute(operand)`. Unless that is a view, each call computes it before any launch."""
        result = compute(operand)
        if result.untyped_storage() is operand.untyped_storage():
            return result
        copy = self.empty(result.shape, result.dtype)
        self.copies[self.place(copy).base] = compute, self.place(operand)
        return copy

    def launch(
        self, kernel: Any, programs: int, *args: Any, roomy: bool = False, **options: int
    ) -> None:
        """Run `programs` instances of `kernel`. See `Chip.options` for the rest."""
        options = self.chip.options(programs, roomy, options)
        kept = tuple(self.place(arg) if isinstance(arg, Tensor) else arg for arg in args)
        self.launches.append(Launch(self.chip, self._device, kernel, programs, kept, options))


def plan(launcher: Launcher, *operands: Tensor | None, chip: Chip | None = None) -> Launcher:
    """A function that does what `launcher` says, for tensors that are laid out as these are."""
    require_supported(*operands)
    device = next(x.device for x in operands if x is not None)
    chip = chip or chip_of(device)
    outlines = twins(operands)
    known: dict[tuple[int, ...], tuple[Schedule, Copies]] = {}

    def declared(offsets: tuple[int, ...]) -> tuple[Schedule, Copies]:
        given = twins(outlines, offsets) if offsets else outlines
        planner = Planner(chip, device, given)
        known[offsets] = planner.finish(launcher(planner, *given)), planner.copies
        return known[offsets]

    def run(*tensors: Tensor | None) -> Any:
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        all_aligned = math.gcd(ALIGNMENT, *addresses) == ALIGNMENT
        offsets = () if all_aligned else tuple(address % ALIGNMENT for address in addresses)
        return play(*known.get(offsets) or declared(offsets), device, list(tensors), addresses)

    return run


def is_aligned(twin: Tensor) -> bool:
    """Whether the tensor that this one stands for starts at an aligned address."""
    return start_of(twin) % ALIGNMENT == 0
