"""What each fused operator means. Every `Operator` that a module here defines is registered."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from rewrite.replacements.operators.record import Operator

OPERATORS: dict[str, Operator[Any]] = {
    value.name: value
    for module in iter_modules(__path__, f"{__name__}.")
    for value in vars(import_module(module.name)).values()
    if isinstance(value, Operator)
}


def operator_of(call: Any) -> Operator[Any]:
    return next(operator for operator in OPERATORS.values() if operator.call is type(call))
