"""Run a stretch of fused calls and views from a tape, once its arguments' layouts have recurred."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.compat.dispatch import any_requires_grad, layout_check
from rewrite.kernels.recording import CURRENT
from rewrite.replacements.runtime import selector
from rewrite.replacements.runtime.records import LOGS
from rewrite.replacements.runtime.tape import Recorder, Tape

MOST_TAPES = 256
"""For one stretch. Beyond this, all are made afresh."""

_NUMBERS = (int, float, bool)


class Stretch:
    """`body(settings, *arguments)` gives a list, and has no effect. Its last arguments are weights.

    Weights rarely change their layout, so only the others tell the tapes apart. All are checked.
    """

    def __init__(self, body: Callable[..., list[Any]], weights: int) -> None:
        self._body, self._weights = body, weights
        self._seen: set[Hashable] = set()
        self._tapes: dict[Hashable, tuple[Callable[..., bool], Tape] | None] = {}

    def run(self, now: selector.Settings, *arguments: Any) -> list[Any]:
        if LOGS or (torch.is_grad_enabled() and any_requires_grad(*arguments)):
            return self._body(now, *arguments)
        count = len(arguments) - self._weights
        tensors, parts = list(arguments[count:]), [now]
        for argument in arguments[:count]:
            if type(argument) in _NUMBERS:
                parts.append(argument)
            elif selector.is_plain(argument):
                parts.append(argument.shape)
                tensors.append(argument)
            else:
                return self._body(now, *arguments)
        key = tuple(parts)
        if known := self._tapes.get(key):
            if known[0](*tensors) and (results := known[1].play(tensors)) is not None:
                return results
            self._tapes.pop(key, None)
        elif key not in self._seen:
            if len(self._seen) >= MOST_TAPES:
                self._seen, self._tapes = set(), {}
            self._seen.add(key)
        elif key not in self._tapes and all(map(selector.is_plain, tensors)):
            return self._record(key, tensors, now, arguments)
        return self._body(now, *arguments)

    def _record(
        self, key: Hashable, tensors: list[Tensor], now: selector.Settings, arguments: Sequence[Any]
    ) -> list[Any]:
        CURRENT.listener = recorder = Recorder(tensors)
        try:
            results = self._body(now, *arguments)
        finally:
            CURRENT.listener = None
        tape, fits = recorder.tape(results), layout_check(tensors)
        self._tapes[key] = (fits, tape) if tape and fits(*tensors) else None
        return results
