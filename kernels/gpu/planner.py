"""Work out once what a launcher does for some layouts, and repeat just that for each call.

A launcher is a function of a `Planner` and of meta tensors that stand for its operands. It may take
views freely. For anything else it asks the planner, which keeps each tensor as an offset from an
operand, from a copy or from a new buffer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.kernels import strides
from rewrite.kernels.gpu.chip import Chip, chip_of, require_supported
from rewrite.kernels.gpu.launches import Described, Launch, Maker, Place, Steps

ALIGNMENT = 16
"""Triton builds one kernel for addresses that are multiples of this, and another for the rest."""

Launcher = Callable[..., Any]


class Tiles(NamedTuple):
    """An argument that the kernel gets as a tensor descriptor, with tiles of this shape."""

    tensor: Tensor
    strides: list[int]
    tile: list[int]


class Planner:
    """Notes a launcher's buffers, copies and launches, on a `chip`."""

    def __init__(self, chip: Chip, device: torch.device, operands: Sequence[Tensor | None]) -> None:
        self.chip, self._device = chip, device
        self._bases: list[Any] = list(operands)
        self._storages = [None if x is None else x.untyped_storage() for x in operands]
        self._makers: list[Maker] = []
        self._launches: list[Launch] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] = ()) -> Tensor:
        """A new buffer. `order` lists its axes as they lie in memory, the outermost first."""
        steps = strides.dense(shape, order or range(len(shape)))
        buffer = torch.empty_strided(shape, steps, dtype=dtype, device="meta")
        return self._added(buffer, self._allocator(buffer))

    def derived(self, compute: Callable[[Tensor], Tensor], operand: Tensor) -> Tensor:
        """`compute(operand)`. Unless that is a view, each call computes it before any launch."""
        result = compute(operand)
        if result.untyped_storage() is operand.untyped_storage():
            return result
        source = self._place(operand)
        return self._added(
            result.contiguous(), lambda held: compute(source.view(held)).contiguous()
        )

    def launch(
        self, kernel: Any, programs: int, *args: Any, roomy: bool = False, **options: int
    ) -> None:
        """Run `programs` instances of `kernel`. See `Chip.options` for the rest."""
        options = self.chip.options(programs, roomy, options)
        kept = tuple(map(self._argument, args))
        self._launches.append(Launch(self.chip, self._device, kernel, programs, kept, options))

    def finish(self, result: Any) -> Steps:
        """`result` is one tensor, or a tuple. Each covers a whole buffer, which takes its shape."""
        given, places = len(self._bases) - len(self._makers), []
        for tensor in result if isinstance(result, tuple) else [result]:
            places.append(base := self._place(tensor).base)
            self._makers[base - given] = self._allocator(tensor)
        return Steps(self._device, self._makers, self._launches, places)

    def _allocator(self, like: Tensor) -> Maker:
        shape, steps, dtype, device = tuple(like.shape), like.stride(), like.dtype, self._device
        return lambda _: torch.empty_strided(shape, steps, dtype=dtype, device=device)

    def _added(self, base: Tensor, maker: Maker) -> Tensor:
        self._bases.append(base)
        self._storages.append(base.untyped_storage())
        self._makers.append(maker)
        return base

    def _place(self, tensor: Tensor) -> Place:
        base = self._storages.index(tensor.untyped_storage())
        offset = _start(tensor) - _start(self._bases[base])
        return Place(base, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, Tiles):
            return Described(self._place(arg.tensor), arg.strides, arg.tile)
        return self._place(arg) if isinstance(arg, Tensor) else arg


def plan(launcher: Launcher, *operands: Tensor | None, chip: Chip | None = None) -> Launcher:
    """A function that does what `launcher` says, for tensors that are laid out as these are."""
    require_supported(*operands)
    device = next(x.device for x in operands if x is not None)
    chip = chip or chip_of(device)
    outlines = twins(operands)
    known: dict[tuple[int, ...], Steps] = {}

    def steps_for(offsets: tuple[int, ...]) -> Steps:
        given = twins(outlines, offsets) if offsets else outlines
        planner = Planner(chip, device, given)
        steps = known[offsets] = planner.finish(launcher(planner, *given))
        return steps

    def run(*tensors: Tensor | None) -> Any:
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        all_aligned = math.gcd(ALIGNMENT, *addresses) == ALIGNMENT
        offsets = () if all_aligned else tuple(address % ALIGNMENT for address in addresses)
        return (known.get(offsets) or steps_for(offsets)).play(list(tensors), addresses)

    return run


def run_once(
    launcher: Launcher, *operands: Tensor | None, chip: Chip | None = None, **options: Any
) -> Any:
    """Plan one call of a launcher, and run it."""
    return plan(partial(launcher, **options), *operands, chip=chip)(*operands)


def is_aligned(twin: Tensor) -> bool:
    """Whether the tensor that this one stands for starts at an aligned address."""
    return _start(twin) % ALIGNMENT == 0


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def twins(operands: Sequence[Tensor | None], offsets: Sequence[int] = ()) -> list[Any]:
    """Meta tensors with these layouts, which start this many bytes past an aligned address.

    Each has a storage of its own, since the next call's operands may not share theirs.
    """
    pairs = zip_longest(operands, offsets, fillvalue=0)
    return [None if x is None else _twin(x, offset) for x, offset in pairs]


def _twin(tensor: Any, offset: Any) -> Tensor:
    shape, steps, start = tensor.shape, tensor.stride(), offset // tensor.itemsize
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    whole = torch.empty(start + extent, dtype=tensor.dtype, device="meta")
    return whole.as_strided(shape, steps, start)
