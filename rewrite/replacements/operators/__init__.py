"""What each fused operator means: one record for each."""

from typing import Any

from rewrite.replacements.operators import (
    attention,
    composites,
    conv,
    linear,
    no_gradient,
    norms,
    rotary,
)
from rewrite.replacements.operators.record import Operator

__all__ = ["OPERATORS", "composites", "no_gradient"]

_ALL: tuple[Operator[Any], ...] = (
    attention.OPERATOR,
    conv.OPERATOR,
    linear.OPERATOR,
    rotary.OPERATOR,
    *norms.OPERATORS,
)
OPERATORS = {operator.name: operator for operator in _ALL}
