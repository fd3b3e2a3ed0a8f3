"""Tell whether a weight still is what it was when something was computed from it.

PyTorch counts most writes in a tensor's version. It does not count those through `.data` or NumPy,
a fused optimizer's, or a norm's update of its statistics. These change the whole tensor, so a few
samples of its bytes show them, at the cost of a few cache misses.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress, repeat
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from rewrite import values
from rewrite.compat.dispatch import version_of
from rewrite.kernels.strides import unexpanded

Key = TypeVar("Key", bound=Hashable)

RUNS, RUN_BYTES = 5, 64
"""A dense tensor on a CPU is sampled in this many evenly spaced runs, the first and last too."""
PROBED = 256
"""Of any other tensor, this many neighbouring elements in the middle are the sample."""


class Stamp:
    """Some tensors' places, versions and, on a CPU, samples. It keeps no tensor or storage alive.

    A test of many at once is far quicker than one of each: their cache misses overlap.
    """

    __slots__ = ("_counted", "_places", "_probed", "_samples", "_storages", "_window")

    def __init__(self, *weights: Tensor) -> None:
        self._counted = [not weight.is_inference() for weight in weights]
        self._places = self._places_of(weights)
        self._storages = [weakref.ref(weight.untyped_storage()) for weight in weights]
        runs = [_runs(weight) for weight in weights]
        self._probed = [at for at, starts in enumerate(runs) if starts is None]
        self._window = _window([start for starts in runs for start in starts or ()])
        self._samples = self._samples_of(weights)

    def holds(self, *weights: Tensor) -> bool:
        try:
            if self._places_of(weights) != self._places:
                return False
        except RuntimeError:  # one is now an inference tensor, or has no storage
            return False
        # The window is raw memory, and may be read only once it is known to be the weights'.
        storages = map(Tensor.untyped_storage, weights)
        if not all(map(operator.is_, storages, map(operator.call, self._storages))):
            return False
        return self._samples_of(weights) == self._samples

    def _places_of(self, weights: Sequence[Tensor]) -> list[Any]:
        versions = map(version_of, compress(weights, self._counted))
        return [*map(Tensor.data_ptr, weights), *map(Tensor.stride, weights), *versions]

    def _samples_of(self, weights: Sequence[Tensor]) -> Any:
        runs = self._window()
        return (runs, [_probed(weights[at]) for at in self._probed]) if self._probed else runs


class Stamps(Generic[Key]):
    """Many tensors' stamps. Samples on an accelerator are read together, as each read waits."""

    def __init__(self, weights: Mapping[Key, Tensor]) -> None:
        self._stamps = {key: Stamp(weight) for key, weight in weights.items()}
        self._whole = Stamp(*weights.values())
        groups: dict[Any, dict[Key, Tensor]] = {}
        for key, weight in weights.items():
            if _is_remote(weight) and weight.numel():
                groups.setdefault((weight.device, weight.dtype), {})[key] = weight
        self._groups = list(map(_Group, groups.values()))

    def changed(self, weight_of: Callable[[Key], Tensor | None]) -> set[Key]:
        """The keys of those that have changed. One that is None is gone, and so has not."""
        if not self._stamps:
            return set()
        weights: list[Any] = list(map(weight_of, self._stamps))
        found = set()
        if any(map(operator.is_, weights, repeat(None))) or not self._whole.holds(*weights):
            pairs = zip(self._stamps.items(), weights, strict=True)
            found = {key for (key, stamp), now in pairs if now is not None and not stamp.holds(now)}
        for group in self._groups:
            found.update(group.changed(skipped=found))
        return found


class _Group(Generic[Key]):
    """The samples of tensors of one dtype on one accelerator."""

    def __init__(self, weights: Mapping[Key, Tensor]) -> None:
        self._probes = probes = {key: _probe(weight) for key, weight in weights.items()}
        self._samples = {key: _bytes([probe]) for key, probe in probes.items()}
        self._joined = _bytes(list(probes.values()))
        # A probe is a view, and must not keep the memory of a weight that is gone.
        self._owners = [
            weakref.ref(weight, lambda _, key=key: probes.pop(key, None))  # type: ignore[misc]
            for key, weight in weights.items()
        ]

    def changed(self, skipped: set[Key]) -> list[Key]:
        if self._joined.is_cuda and torch.cuda.is_current_stream_capturing():
            return []  # waiting is an error there
        probes = {key: probe for key, probe in self._probes.copy().items() if key not in skipped}
        if not probes or torch.equal(now := _bytes(list(probes.values())), self._joined):
            return []
        found = [k for k, p in probes.items() if not torch.equal(_bytes([p]), self._samples[k])]
        if not found:
            self._joined = now  # there are only fewer of them
        return found


def _is_remote(weight: Tensor) -> bool:
    return not weight.is_cpu


def _runs(weight: Tensor) -> list[int] | None:
    """The addresses of the runs to sample. None for a tensor on a CPU that is not read that way."""
    if _is_remote(weight) or not (weight.numel() and weight.untyped_storage().nbytes()):
        return []
    weight = unexpanded(weight)
    axes = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    if not weight.detach().permute(axes).is_contiguous():
        return None
    start, last = weight.data_ptr(), weight.nbytes - RUN_BYTES
    if last < 0:
        return None
    count = min(RUNS, -(-weight.nbytes // RUN_BYTES))
    inner = (start + last * run // (count - 1) for run in range(1, count - 1))
    # A run that starts a cache line costs one miss, and not two.
    return [start, *(max(start, place - place % RUN_BYTES) for place in inner), start + last]


def _window(starts: list[int]) -> Callable[[], Any]:
    """Reads the runs at these addresses, and none of the memory between them."""
    if not starts:
        return tuple
    lowest = end = min(starts)
    fields = []
    for start in sorted(starts):
        gap = start - end  # below zero where runs overlap
        fields.append(f"{max(gap, 0)}x{RUN_BYTES + min(gap, 0)}s")
        end = start + RUN_BYTES
    memory = (ctypes.c_char * (end - lowest)).from_address(lowest)
    return functools.partial(struct.Struct("".join(fields)).unpack, memory)


def _probe(weight: Tensor) -> Tensor:
    row = weight.detach()
    if row.is_contiguous():
        row = row.view(-1)
    while row.dim() > 1:
        axis = min(range(row.dim()), key=row.size)
        row = row.select(axis, row.size(axis) // 2)
    start = max(0, (len(row) - PROBED) // 2)
    return row[start : start + PROBED]


def _probed(weight: Tensor) -> bytes:
    if weight.nbytes < RUN_BYTES and weight.is_contiguous():
        return ctypes.string_at(weight.data_ptr(), weight.nbytes)
    return _bytes([_probe(weight)]).numpy().tobytes()


def _bytes(probes: list[Tensor]) -> Tensor:
    return values.bytes_of(torch.cat(probes))
