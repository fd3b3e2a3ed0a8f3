"""The checks of `lint` that run examples, in a process of their own.

They take seconds and run PyTorch's kernels. So they can neither delay the server nor crash it.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch

from rewrite.diagnostics import Diagnostic, Source
from rewrite.dsl.recovery import MAX_ERRORS
from rewrite.patterns.loader import Loader, Params
from rewrite.tools.lint.run import lint_analysis
from rewrite.tools.lsp.project import Unsaved, read

MAX_SECONDS = 300


class WorkerFailed(Exception):
    pass


def work(requests: BinaryIO, replies: BinaryIO, params: Params) -> None:
    """Answer `Worker.lint` until the server goes away."""
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            text, folder, unsaved = pickle.load(requests)
            loader = Loader(params=params, read=partial(read, unsaved=unsaved))
            analysis = loader.analyse(text, folder, MAX_ERRORS)
            pickle.dump(lint_analysis(analysis, as_set=True), replies)
            replies.flush()


class Worker:
    """`command` runs `work`. It starts at the first request, and again after a failure."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = ThreadPoolExecutor(1)

    async def lint(self, text: Source, folder: Path, unsaved: Unsaved) -> list[Diagnostic]:
        try:
            if self._process is None:
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe)
            reply = self._thread.submit(_ask, self._process, (text, folder, unsaved))
            return await asyncio.wait_for(asyncio.wrap_future(reply), MAX_SECONDS)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.stop()
            is_slow = isinstance(error, TimeoutError)
            why = f"they took over {MAX_SECONDS} s" if is_slow else "their process ended"
            raise WorkerFailed(why) from error

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None


def _ask(process: subprocess.Popen[bytes], request: object) -> list[Diagnostic]:
    assert process.stdin and process.stdout
    pickle.dump(request, process.stdin)
    process.stdin.flush()
    return list(pickle.load(process.stdout))
