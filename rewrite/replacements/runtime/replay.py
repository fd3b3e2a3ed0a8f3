"""Run a stretch of fused calls and views from a tape, once its arguments' layouts have recurred."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.compat.dispatch import any_requires_grad, layout_check
from rewrite.kernels.recording import CURRENT
from rewrite.replacements.runtime import selector
from rewrite.replacements.runtime.recorder import Recorder
from rewrite.replacements.runtime.records import LOGS
from rewrite.replacements.runtime.tape import Gap, Misfit, Tape

MOST_TAPES = 256
"""For one stretch. Beyond this, all are made afresh."""

_NUMBERS = (int, float, bool)


def crossing(gap: Gap) -> Callable[..., list[Any]]:
    """What the body of a stretch calls for one of its gaps."""

    def cross(*arguments: Any) -> list[Any]:
        recorder = CURRENT.listener
        return (
            recorder.cross(gap, arguments)
            if isinstance(recorder, Recorder)
            else gap.function(*arguments)
        )

    return cross


class Stretch:
    """`body(settings, *arguments)` gives a list, and has no effect.

    The first `varying` arguments tell the tapes apart. Then come `weights`, which rarely change
    their layout, and are only checked. The rest are for the gaps alone. `sources` says of each
    result which of the settings, the arguments and the gaps' results it is, if any.
    """

    def __init__(
        self,
        body: Callable[..., list[Any]],
        varying: int,
        weights: int,
        sources: Sequence[int | None],
    ) -> None:
        self._body, self._varying, self._weights, self._sources = body, varying, weights, sources
        self._seen: set[Hashable] = set()
        self._tapes: dict[Hashable, tuple[Callable[..., bool], Tape] | None] = {}

    def run(self, now: selector.Settings, *arguments: Any) -> list[Any]:
        if LOGS or (torch.is_grad_enabled() and any_requires_grad(*arguments)):
            return self._body(now, *arguments)
        count = self._varying
        tensors, parts = list(arguments[count : count + self._weights]), [now]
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
            fits, tape = known
            try:
                if (
                    fits(*tensors)
                    and (results := tape.play(tensors, [now, *arguments])) is not None
                ):
                    return results
                self._tapes.pop(key, None)
            except Misfit:
                self._tapes[key] = None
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
        tape, fits = recorder.tape(results, self._sources), layout_check(tensors)
        self._tapes[key] = (fits, tape) if tape and fits(*tensors) else None
        return results
