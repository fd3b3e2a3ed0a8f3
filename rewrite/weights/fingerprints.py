"""Tell whether a weight still is what it was when something was computed from it.

A tensor's version misses writes through `.data` or NumPy, a fused optimizer's, and a norm's update
of its statistics. So its storage is marked, and PyTorch clears the mark before any write. Some
readers clear it too, and a checksum then tells them from writers.

A pointer that was handed out earlier can write behind PyTorch's back, and a file's mapping cannot
be marked. So on a CPU the elements are sampled as well.
"""

from __future__ import annotations

import ctypes
import operator
import sys
import threading
import traceback
import weakref
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress, repeat
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor, UntypedStorage, cuda

from rewrite.compat.dispatch import version_of
from rewrite.compat.storage import address_of, is_marked, mark, storage_address
from rewrite.compat.wrappers import is_wrapper, unwrapped
from rewrite.kernels import strides

Key = TypeVar("Key", bound=Hashable)

RUNS, RUN_BYTES = 5, 64
"""A sample is this many runs, evenly spaced from a tensor's first element to its last."""


class _Marks:
    """The checksum of each marked storage. `count` grows whenever one is marked."""

    def __init__(self) -> None:
        self.count, self._lock = 0, threading.RLock()
        self._sums: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()

    def checksum(self, weight: Tensor) -> int | None:
        """Of the storage as it is now, which is marked again if need be. None if it cannot be."""
        storage = weight.untyped_storage()
        with self._lock:
            is_captured = weight.is_cuda and cuda.is_current_stream_capturing()  # it must not wait
            if storage not in self._sums or not (is_marked(weight) or is_captured):
                self._sums.pop(storage, None)
                self.count += 1  # first, so that no fingerprint takes the new mark for the old one
                if not storage.nbytes() or _others_run_torch() or not mark(weight):
                    return None
                host = storage.cpu()
                start = storage_address(weight) if host is storage else host.data_ptr()
                self._sums[storage] = zlib.crc32(_memory(start, storage.nbytes()))
            return self._sums[storage]


_MARKS = _Marks()


def _others_run_torch() -> bool:
    """PyTorch's readers clear a mark without a lock, so a new one could free memory under them."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())  # noqa: SLF001
    names = ((str(frame.f_globals.get("__name__")) for frame, _ in stack) for stack in stacks)
    packages = ({name.partition(".")[0] for name in stack} for stack in names)
    return any("torch" in stack and "rewrite" not in stack for stack in packages)


class Fingerprint:
    """Some tensors' places, versions, checksums and samples. It keeps no tensor or storage alive.

    A test of many at once is far quicker than one of each: their cache misses overlap.
    """

    def __init__(self, *weights: Tensor) -> None:
        self._count = -1
        self._counted = [not weight.is_inference() for weight in weights]
        self._places = self._places_of(weights)
        self._sums = list(map(_MARKS.checksum, weights))
        self._marked = [checksum is not None for checksum in self._sums]
        self._unmarked = [w.is_cpu > mark for w, mark in zip(weights, self._marked, strict=True)]
        unmarked = compress(weights, self._unmarked)
        self._storages = [weakref.ref(weight.untyped_storage()) for weight in unmarked]
        self._window = _window([run for w in weights if w.is_cpu for run in _runs(w)])
        self._samples = self._window()

    def is_unchanged(self, *weights: Tensor) -> bool:
        try:
            if self._places_of(weights) != self._places:
                return False
        except RuntimeError:  # one is now an inference tensor, or has no storage
            return False
        if not all(map(is_marked, compress(weights, self._marked))) or self._count != _MARKS.count:
            count, marked = _MARKS.count, list(compress(weights, self._marked))
            if list(map(_MARKS.checksum, marked)) != list(compress(self._sums, self._marked)):
                return False
            self._count = count
        # The window is raw memory, and may be read only once it is known to be the weights'.
        # A mark and its checksum have shown that already.
        storages = map(Tensor.untyped_storage, compress(weights, self._unmarked))
        is_same = all(map(operator.is_, storages, map(operator.call, self._storages)))
        return is_same and self._window() == self._samples

    def _places_of(self, weights: Sequence[Tensor]) -> list[Any]:
        versions = map(version_of, compress(weights, self._counted))
        return [*map(address_of, weights), *map(Tensor.stride, weights), *versions]


class Fingerprints(Generic[Key]):
    """Many tensors' fingerprints. That of a wrapper is of the tensors inside it."""

    def __init__(self, weights: Mapping[Key, Tensor]) -> None:
        self._inside: Any = (
            unwrapped if any(map(is_wrapper, weights.values())) else lambda given: given
        )
        self._fingerprints = {key: Fingerprint(*self._inside([w])) for key, w in weights.items()}
        self._all = Fingerprint(*self._inside(weights.values()))

    def changed(self, weight_of: Callable[[Key], Tensor | None]) -> set[Key]:
        """The keys of those that have changed. One that is None is gone, and so has not."""
        weights: list[Any] = list(map(weight_of, self._fingerprints))
        is_all = not any(map(operator.is_, weights, repeat(None)))
        if not weights or (is_all and self._all.is_unchanged(*self._inside(weights))):
            return set()
        pairs = zip(self._fingerprints.items(), weights, strict=True)
        return {
            key
            for (key, fingerprint), now in pairs
            if now is not None and not fingerprint.is_unchanged(*self._inside([now]))
        }


def _runs(weight: Tensor) -> list[tuple[int, int]]:
    """The start and the end of each run to sample."""
    if not (weight.numel() and weight.untyped_storage().nbytes()):
        return []
    extent = strides.extent(weight) * weight.itemsize
    start, size = address_of(weight), min(extent, RUN_BYTES)
    starts = (start + (extent - size) * run // (RUNS - 1) for run in range(RUNS))
    return [(place, place + size) for place in starts]


def _window(runs: list[tuple[int, int]]) -> Callable[[], list[bytes]]:
    """Reads these runs, and none of the memory between them."""
    parts = []
    for size in {stop - start for start, stop in runs}:
        starts = np.unique([start for start, stop in runs if stop - start == size])
        first, count = int(starts[0]), int(starts[-1] - starts[0]) + 1
        every = np.ndarray((count,), f"V{size}", _memory(first, count - 1 + size), strides=(1,))
        parts.append((every, starts - first))
    return lambda: [every[chosen].tobytes() for every, chosen in parts]


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)
