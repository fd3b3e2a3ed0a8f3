"""Symbolic sizes, and the guards that PyTorch adds about them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = ["ValueRanges", "bound_sympy", "functions"]


class NeedsGuard(Exception):
    """A computation holds only for some of the sizes that the program accepts."""


@contextlib.contextmanager
def refusing_guards(shape_env: Any) -> Iterator[None]:
    def refuse(condition: Any, value: Any) -> None:
        raise NeedsGuard(f"it would hold only if {condition} is {value}")

    # Assigning would succeed without the hook too, and guards would then be added unseen.
    if not hasattr(shape_env, "_check_frozen"):
        raise RuntimeError("rewrite does not support dynamic sizes with this version of PyTorch")
    shape_env._check_frozen = refuse
    try:
        with shape_env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        del shape_env._check_frozen
