"""Tell whether a weight still is what it was when something was computed from it.

PyTorch counts most writes in a tensor's version. It does not count those through `.data` or NumPy,
a fused optimizer's, or a norm's update of its statistics. These change the whole tensor, so a few
samples of its bytes show them, at the cost of a few cache misses.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)

RUNS, RUN_BYTES = 8, 64
"""A dense tensor on a CPU is sampled in this many evenly spaced runs, the first and last too."""
PROBED = 256
"""Of any other tensor, this many neighbouring elements in the middle are the sample."""


class Stamp:
    """One tensor's place, version and, on a CPU, sample. It keeps no tensor or storage alive."""

    __slots__ = ("_place", "_sample", "_storage", "_window")

    def __init__(self, weight: Tensor) -> None:
        self._place, self._storage = _place(weight), weakref.ref(weight.untyped_storage())
        self._window = _window(weight)
        self._sample = _probed(weight) if self._window is None else self._window.tobytes()

    def holds(self, weight: Tensor) -> bool:
        # The window is raw memory, and may be read only once it is known to be the weight's.
        if _place(weight) != self._place or weight.untyped_storage() is not self._storage():
            return False
        return self._sample == (_probed(weight) if self._window is None else self._window.tobytes())


class Stamps(Generic[Key]):
    """Many tensors' stamps. Samples on an accelerator are read together, as each read waits."""

    def __init__(self, weights: Mapping[Key, Tensor]) -> None:
        self._stamps = {key: Stamp(weight) for key, weight in weights.items()}
        groups: dict[Any, dict[Key, Tensor]] = {}
        for key, weight in weights.items():
            if _is_remote(weight) and weight.numel():
                groups.setdefault((weight.device, weight.dtype), {})[key] = weight
        self._groups = list(map(_Group, groups.values()))

    def changed(self, weight_of: Callable[[Key], Tensor | None]) -> set[Key]:
        """The keys of those that have changed. One that is None is gone, and so has not."""
        found = {
            key
            for key, stamp in self._stamps.items()
            if (weight := weight_of(key)) is not None and not stamp.holds(weight)
        }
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


def _place(weight: Tensor) -> tuple[int, int, tuple[int, ...]]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version, weight.stride()


def _window(weight: Tensor) -> np.ndarray | None:
    """The sampled runs of a dense tensor on a CPU, as an array over the tensor's own memory."""
    if _is_remote(weight) or not weight.numel():
        return np.empty(0)
    axes = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    if not weight.detach().permute(axes).is_contiguous():
        return None
    memory: Any = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    if weight.nbytes <= RUNS * RUN_BYTES:
        return np.frombuffer(memory, np.uint8)
    step = (weight.nbytes - RUN_BYTES) // (RUNS - 1)
    return np.ndarray(RUNS, f"V{RUN_BYTES}", memory, strides=(step,))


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
    return _bytes([_probe(weight)]).numpy().tobytes()


def _bytes(probes: list[Tensor]) -> Tensor:
    """Bytes, so that a NaN equals itself."""
    return torch.cat(probes).view(torch.uint8)
