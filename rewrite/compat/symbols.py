"""Symbolic sizes, and the guards that PyTorch adds about them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import sympy
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = ["ValueRanges", "bound_sympy", "functions"]


class NeedsGuard(Exception):
    """A computation holds only for some of the sizes that the program accepts."""


def guard_exact_quotients(shape_env: Any) -> None:
    """If `s // 2` is guarded to be `h` with no remainder, tell PyTorch that `s` is `2 * h`.

    There is none if `s % 2` is guarded to be 0, or `(s + 1) // 2` to be `h` too.
    The guard follows from the others, so it excludes no size. PyTorch does not derive it.
    """
    equal = {guard.expr.args for guard in shape_env.guards if isinstance(guard.expr, sympy.Eq)}
    equal |= {pair[::-1] for pair in equal}
    for floor, quotient in sorted(equal, key=str):
        if isinstance(floor, functions.FloorDiv) and not quotient.has(functions.FloorDiv):
            size, parts = floor.args
            ceiling, rest = functions.FloorDiv(size + parts - 1, parts), functions.Mod(size, parts)
            if (ceiling, quotient) in equal or (rest, sympy.S.Zero) in equal:
                shape_env.evaluate_expr(sympy.Eq(size, parts * quotient))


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
