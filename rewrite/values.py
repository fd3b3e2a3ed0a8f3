"""The values that rules see: nodes of the graph, and calls that are not in it yet."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from rewrite.compat.operators import short_name


@dataclass(eq=False, repr=False)
class Built:
    """A call that a rule has built. It reads like a `Node`, so that rules can match it too."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    op: str = "call_function"

    @property
    def all_input_nodes(self) -> list[Value]:
        return list(dict.fromkeys(values_in([self.args, self.kwargs])))


Value = Node | Built

# The `op` of a Built that stands for its one argument, computed at rewrite time.
FOLD = "fold"


class Declined(Exception):
    """Why a rewrite cannot be made. `check` names the check that said so."""

    def __init__(self, check: str, reason: str) -> None:
        super().__init__(check, reason)
        self.check, self.reason = check, reason
        self.covered: tuple[Node, ...] = ()  # the match, if there was one

    def __str__(self) -> str:
        return self.reason


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves(item)
    else:
        yield nested


def values_in(nested: Any) -> Iterator[Value]:
    return (leaf for leaf in leaves(nested) if isinstance(leaf, Value))


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, torch.Tensor)]


def mapped(nested: Any, change: Callable[[Any], Any]) -> Any:
    """`nested`, in plain containers, with each leaf changed."""
    if isinstance(nested, list):
        return [mapped(item, change) for item in nested]
    if isinstance(nested, tuple):
        return tuple([mapped(item, change) for item in nested])
    if isinstance(nested, dict):
        return {key: mapped(item, change) for key, item in nested.items()}
    return change(nested)


def call_key(arg: Any) -> Hashable:
    """Equal for arguments that are the same values and the same literals."""
    if isinstance(arg, list | tuple):
        return tuple(map(call_key, arg))
    if isinstance(arg, dict):
        return tuple((name, call_key(value)) for name, value in arg.items())
    return arg if isinstance(arg, Value) else repr(arg)


def title(value: Value) -> str:
    """The name that a user would know a call by."""
    return short_name(value.target)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def has_family(family: str, dtype: torch.dtype) -> bool:
    if family == "Float":
        return dtype.is_floating_point
    if family == "Integer":
        return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    return family == "Tensor" or dtype == torch.bool


def has_value_type(name: str, value: Any) -> bool:
    if name in ("Ints", "Dims"):
        return isinstance(value, list) and all(has_value_type("Int", item) for item in value)
    return isinstance(value, _VALUE_TYPES[name]) and isinstance(value, bool) == (name == "Flag")


_VALUE_TYPES: dict[str, Any] = {
    "Scalar": (int, float),
    "Int": (int, torch.SymInt),
    "Flag": bool,
    "Str": str,
    "DType": torch.dtype,
    "Device": torch.device,
}
