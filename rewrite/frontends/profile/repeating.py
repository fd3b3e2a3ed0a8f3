"""Make one call many times, each from the state that the first has found."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewrite.frontends.check.reference import RandomState
from rewrite.frontends.export.capture.state import Snapshot, tables
from rewrite.values import bytes_of


class Repeated:
    """A call that can be undone. `roots` are what it may change: a model and its arguments."""

    def __init__(self, call: Callable[[], Any], roots: Any) -> None:
        held = {id(x): x for table in tables(roots, "", {}) for x in table.values()}.values()
        self._devices = {x.device for x in held if isinstance(x, Tensor) and x.is_cuda}
        self._call, self._snapshot = call, Snapshot({"": roots})
        self._snapshot.add_globals({"random": random, "np": np}, {"random", "np"})
        self._random = RandomState(list(held))
        # Parameters are not copied, since there may be no room for that.
        dense = (x for x in held if type(x) is Tensor and x.layout is torch.strided)
        self._written = [(x, x.clone()) for x in dense if not (x.is_nested or x.is_meta)]
        try:
            call()
        finally:
            self._written = [(x, old) for x, old in self._written if not _is_same(x, old)]
            self._undo()

    @property
    def is_on_gpu(self) -> bool:
        return bool(self._devices)

    def _undo(self) -> None:
        self._snapshot.close()
        self._random.restore()
        with torch.inference_mode():  # in which any tensor may be written
            for tensor, old in self._written:
                (tensor if tensor.shape == old.shape else tensor.resize_(old.shape)).copy_(old)

    def undoing(self, run: Callable[[], Any]) -> Any:
        """`run` makes the call."""
        try:
            return run()
        finally:
            self._undo()

    def seconds(self) -> float:
        start = self._now()
        self._call()
        return self._now() - start

    def _now(self) -> float:
        for device in self._devices:
            torch.cuda.synchronize(device)
        return time.perf_counter()


def _is_same(now: Tensor, old: Tensor) -> bool:
    if now.is_floating_point() and now.shape == old.shape:  # a NaN is no change
        now, old = bytes_of(now), bytes_of(old)
    return torch.equal(now, old)
