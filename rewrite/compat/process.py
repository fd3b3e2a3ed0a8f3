"""What the threads of a process share, and how a rewrite keeps out of their way.

PyTorch's tracers and fake tensors save and restore process-wide state, so two must never overlap.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Hold the one lock of the process. It is re-entrant, and this is a decorator too.

    The lock is Dynamo's, which changes the same state as export does. Dynamo holds it when it calls
    a back end, and takes it when export meets a `cond`. A second lock could deadlock with it.
    """
    from torch._dynamo.convert_frame import compile_lock  # slow to import, and not always needed

    with compile_lock:
        yield


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value for a while."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    """The same for a variable that other threads do not see."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def watching(function: Any) -> Iterator[None]:
    """Show this thread's calls and returns to a function, as `sys.setprofile` does."""
    before: Any = sys.getprofile()
    try:
        sys.setprofile(function)
        yield
    finally:
        sys.setprofile(None)
        getattr(before, "enable", functools.partial(sys.setprofile, before))()  # as of cProfile


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """For `make_fx`. Unless it passes for a compiler, compiled functions raise in every thread."""
    with exclusively(), replaced(torch.compiler, "_is_compiling_flag", True):
        yield


class _ThisThread:
    """A filter, as `logging` and `warnings` take one, that drops what its own thread says."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self.thread

    def filter(self, record: logging.LogRecord) -> bool:
        return threading.get_ident() != self.thread


@contextlib.contextmanager
def without_logs(names: Sequence[str]) -> Iterator[None]:
    """Drop what this thread sends to these loggers."""
    own = _ThisThread()
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            logger.addFilter(own)
            stack.callback(logger.removeFilter, own)
        yield


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Drop this thread's warnings. `catch_warnings` would drop those of every thread."""
    own = _ThisThread()
    filters: Any = warnings.filters
    entry = "ignore", own, Warning, None, 0
    filters.insert(0, entry)
    try:
        yield
    finally:
        own.thread = None  # another thread may have copied the list
        with contextlib.suppress(ValueError):  # or emptied it
            filters.remove(entry)
