"""What happens after a fault of our own: a warning for users, and an error for our tests."""

from __future__ import annotations

import os
import warnings


class InternalError(RuntimeError):
    """A fault in this package. It reaches the caller only if `REWRITE_STRICT` is set."""


class FallbackWarning(RuntimeWarning):
    """Something failed or gave a wrong result, and the model runs without it."""


def give_up(message: str, error: BaseException | None = None) -> None:
    """Say what the caller is about to go on without. `error` is the cause, if there is one."""
    if os.environ.get("REWRITE_STRICT"):
        raise InternalError(message) from error
    warnings.warn(f"rewrite: {message}", FallbackWarning, stacklevel=2)
