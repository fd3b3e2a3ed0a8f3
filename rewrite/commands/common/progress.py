"""Progress on standard error, for work that turns out to be long."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

# How long a log goes without a line. A terminal gets a spinner at once.
QUIET_SECONDS = 10.0


@contextlib.contextmanager
def progress(step: str) -> Iterator[Callable[[str], None]]:
    """Show `step` while the block runs. The block gets a function that changes the text."""
    console = Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
    if console.is_terminal:
        with console.status(Text(step)) as status:
            yield lambda text: status.update(Text(text))
        return
    done, start, current = threading.Event(), time.monotonic(), step

    def change(text: str) -> None:
        nonlocal current
        current = text

    def tick() -> None:
        while not done.wait(QUIET_SECONDS):
            console.print(f"{current} ({time.monotonic() - start:.0f} s)")

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield change
    finally:
        done.set()
        ticker.join()
