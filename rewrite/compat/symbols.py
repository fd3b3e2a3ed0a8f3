"""Symbolic sizes, and the guards that PyTorch adds about them."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import sympy
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from rewrite.compat.process import replaced

__all__ = ["ValueRanges", "bound_sympy", "functions"]

MAX_REPEATS = 40
"""Of one symbol in a quotient. A scan in chunks reaches 26, and does not grow with each layer."""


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


def short_formulas() -> contextlib.AbstractContextManager[None]:
    """While tracing, fix a size to the example's once one quotient repeats its symbol too often.

    "Same" padding and windows put several copies of each layer's formula into the next layer's.
    PyTorch simplifies each quotient, and would take minutes over a few such layers.
    """
    general = SymNode.int_floordiv

    def divide(a: Any, b: Any) -> Any:
        env, parts = a.shape_env, sympy.preorder_traversal((a.expr, b.expr))
        for part, count in Counter(parts).items():
            if count > MAX_REPEATS and isinstance(part, sympy.Symbol):
                with contextlib.suppress(NeedsGuard, KeyError):  # it may depend on data
                    env.evaluate_expr(sympy.Eq(part, example_sizes(env)[part]))
        return general(a, b)

    return replaced(SymNode, "int_floordiv", divide)


def example_sizes(env: Any) -> Any:
    """The value of each symbol in the call that is being traced."""
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
