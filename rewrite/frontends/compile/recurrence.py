"""Which calls are worth a trace. Only calls are counted, so that all ranks and runs agree."""

from __future__ import annotations

import contextlib
import itertools
import threading
import types
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from rewrite.compat.tracers import aot

Mode = Literal["recurring", "all", "none"]

RECURRENCES = 3
"""The calls that a module's second trace waits for. Each further one waits for twice as many."""
OTHER_SIZES = 8
"""If a kind's graph does not serve all sizes, so many calls with other sizes count as one."""
MAX_DEPTH, MAX_ITEMS, MAX_PARTS = 5, 4, 256
"""How much of the arguments is looked at. The first layers of a cache stand for all."""
MAX_COUNTS = 4096

_mode: Mode = "recurring"
own_mode = ContextVar[Mode]("own_mode")
"""A profile's, which leaves that of the other threads alone."""


def tracing(mode: Mode) -> contextlib.AbstractContextManager[Any]:
    """Choose which calls `accelerate` traces when no graph fits them. The others run as before.

    "recurring", the default, traces a module's first call and those that keep coming. "all" is for
    a warm-up, and "none" for afterwards. The mode holds for all threads from now on, or until the
    end of the `with` block.

    >>> import rewrite, torch
    >>> model = rewrite.accelerate(torch.nn.Linear(8, 8))
    >>> with rewrite.tracing("all"), torch.no_grad():
    ...     warm = [model(torch.randn(rows, 8)) for rows in (1, 2)]
    """
    global _mode
    if mode not in get_args(Mode):
        raise ValueError(f"`tracing` takes 'recurring', 'all' or 'none', not {mode!r}")
    undo = contextlib.ExitStack()
    undo.callback(tracing, _mode)
    _mode = mode
    return undo


class Recurrences:
    """Counts the calls of one module that no graph has served.

    A call's kind is the form of its arguments, in which a size is only 0, 1 or more. One graph
    usually serves a whole kind.
    """

    def __init__(self) -> None:
        self._traces = 0
        self._traced_kinds: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._lock, self._is_tracing = threading.Lock(), False

    def admits(self, signature: tuple[int, int], is_urgent: bool) -> bool:
        """Count a call, and say whether to trace it. An urgent one need not have recurred."""
        if (mode := own_mode.get(_mode)) != "recurring":
            return mode == "all"
        with self._lock:
            if len(self._counts) > MAX_COUNTS:
                self._counts = Counter(dict(self._counts.most_common(MAX_COUNTS // 2)))
            self._counts.update(signature)
            kind, exact = signature
            similar = self._counts[kind] // (OTHER_SIZES if kind in self._traced_kinds else 1)
            needed = self._traces and RECURRENCES << (self._traces - 1)
            # Another thread may be making the very graph that this call needs.
            is_due = max(similar, self._counts[exact]) >= needed and not self._is_tracing
            self._is_tracing |= is_due
            return is_due or is_urgent

    def finish(self, signature: tuple[int, int], has_traced: bool, has_failed: bool) -> None:
        """After an admitted call. A failure counts too, but the first graph waits for nothing."""
        with self._lock:
            self._is_tracing = False
            if has_traced or (has_failed and self._traces):
                self._traces += 1
                self._traced_kinds.add(signature[0])
                for digest in signature:
                    self._counts.pop(digest, None)


def signature_of(arguments: dict[Any, Any]) -> tuple[int, int]:
    """Digests of a call's kind, and of that with its sizes."""
    forms, sizes = zip(*itertools.islice(_parts(arguments, MAX_DEPTH), MAX_PARTS), strict=True)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), aot.is_autocast_on()
    kind = hash((forms, tuple(arguments), modes))
    return kind, hash((kind, sizes))


def _parts(value: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    """The form and the sizes of a value and of what it holds, such as the tensors of a cache."""
    if isinstance(value, Tensor):
        sizes = () if value.is_nested else tuple(value.shape)
        yield (value.dtype, value.requires_grad, *(min(size, 2) for size in sizes)), sizes
    elif type(value) in (bool, int, float, str):
        yield value if type(value) is bool else type(value), value
    else:
        yield type(value), None
        if isinstance(value, list | tuple):
            items = value[:MAX_ITEMS]
        else:
            is_code = isinstance(value, nn.Module | type | types.ModuleType)
            fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            items = [] if is_code else list(fields.values())
        for item in items if depth else ():
            yield from _parts(item, depth - 1)
