"""Keep Python's cycle collector out of the way of a compiler."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For work that builds large graphs of objects and then drops them. This is a decorator too.

    Left on, the collector would scan them again and again, and then take them for old and keep
    them. Instead they all go in one collection of the youngest objects.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
            gc.collect(0)
