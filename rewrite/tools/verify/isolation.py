"""Run tests in a forked process, so that a kernel which kills it raises an exception instead.

Each risky step is numbered. If the child dies, a new one repeats the work, and raises `Crash` in
place of the step that was running.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import multiprocessing.sharedctypes
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import IO, Any, NoReturn, TypeVar

import torch

from rewrite.compat import process

_T = TypeVar("_T")
MAX_CRASHES = 5

_step = ctypes.c_int64()  # in a child, this is shared with the parent
_fatal: dict[int, str] = {}


class Crash(Exception):
    """A step has killed a process."""


def risky_step() -> None:
    _step.value += 1
    if _step.value in _fatal:
        raise Crash(_fatal[_step.value])


def isolated(work: Callable[[], _T]) -> _T:
    """`work()`, which must be repeatable and give what can be pickled."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if sys.platform != "linux" or has_ranks:
        return work()
    fatal: dict[int, str] = {}
    for _ in range(MAX_CRASHES):
        step = multiprocessing.sharedctypes.RawValue(ctypes.c_int64)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()  # or the child would print it again
        with tempfile.TemporaryFile() as answer:
            with process.exclusively(), process.without_warnings():
                if not (child := os.fork()):
                    _serve(work, step, fatal, answer)
            status = _wait(child)
            answer.seek(0)
            if not status and answer.peek(1):
                result = pickle.load(answer)
                if isinstance(result, BaseException):
                    raise result
                return work() if result is NotImplemented else result
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        fatal[step.value] = f"kills the process with {how}"
    raise Crash(fatal[step.value])


def _wait(child: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except BaseException:  # such as Ctrl-C
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise


def _serve(
    work: Callable[[], object], step: Any, fatal: dict[int, str], answer: IO[bytes]
) -> NoReturn:
    global _step, _fatal
    status = 1
    try:
        _step, _fatal = step, fatal
        gc.freeze()  # a collection would copy every page of the parent
        faulthandler.disable()
        torch.set_num_threads(1)  # the parent's threads are gone
        # Compiling a native kernel for each program takes many times as long as all else.
        os.environ.setdefault("REWRITE_KERNELS", "library")
        try:
            result = work() if _has_autograd() else NotImplemented
        except Exception as error:
            error.add_note(traceback.format_exc())
            result = error
        pickle.dump(result, answer)
        for stream in (answer, sys.stdout, sys.stderr):
            stream.flush()
        status = 0
    finally:
        os._exit(status)


@torch.enable_grad()
def _has_autograd() -> bool:
    """A child has none if its parent has run a backward pass on a machine with a GPU."""
    try:
        torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        return False
    return True
