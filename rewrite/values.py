"""The values that rules see: nodes of the graph, and calls that are not in it yet."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Literal

import torch
from torch.fx import Node

from rewrite.compat.operators import OpOverload, short_name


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

_CONTAINERS = (list, tuple, dict)

# The `op` of a Built that stands for its one argument, computed at rewrite time.
FOLD = "fold"
# That of a Built that stands for its first argument, after its second has written it.
AFTER = "after"


Check = Literal[
    "condition", "frozen", "fold", "shared", "effect", "write", "order", "build",
    "size", "shape", "dtype", "device", "result", "alias", "strides", "limit",
]  # fmt: skip


class Declined(Exception):
    """Why a rewrite cannot be made. `check` names the check that said so.

    `condition` is the text of the `require` that failed, if one did.
    """

    def __init__(self, check: Check, reason: str, condition: str = "") -> None:
        super().__init__(check, reason)
        self.check, self.reason, self.condition = check, reason, condition
        self.covered: tuple[Node, ...] = ()  # the match, if there was one

    def __str__(self) -> str:
        return self.reason


class Absent(Declined):
    """A value that is None was used as if it were there. `default(...)` catches this."""

    def __init__(self, what: str) -> None:
        super().__init__("build", f"{what} is None")


def leaves(nested: Any) -> list[Any]:
    if not isinstance(nested, _CONTAINERS):
        return [nested]
    found: list[Any] = []
    for item in nested.values() if isinstance(nested, dict) else nested:
        found += leaves(item) if isinstance(item, _CONTAINERS) else (item,)
    return found


def values_in(nested: Any) -> Iterator[Value]:
    return (leaf for leaf in leaves(nested) if isinstance(leaf, Value))


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, torch.Tensor)]


def mapped(nested: Any, change: Callable[[Any], Any]) -> Any:
    """`nested`, in plain containers, with each leaf changed."""
    if not isinstance(nested, _CONTAINERS):
        return change(nested)
    if isinstance(nested, dict):
        return {key: mapped(item, change) for key, item in nested.items()}
    items = [mapped(item, change) for item in nested]
    return items if isinstance(nested, list) else tuple(items)


def picker(places: Sequence[Any]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `itemgetter`, but it gives a sequence for one place or none too."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """For comparisons in which a NaN equals itself, and a zero differs from its negative."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def call_key(arg: Any) -> Hashable:
    """Equal for arguments that are the same values and the same literals."""
    if isinstance(arg, list | tuple):
        return tuple(map(call_key, arg))
    if isinstance(arg, dict):
        return tuple((name, call_key(value)) for name, value in arg.items())
    return arg if isinstance(arg, Value) else repr(arg)


def title(value: Value) -> str:
    """The name that a user would know a call by."""
    wraps = value.args and isinstance(value.args[0], OpOverload)
    return short_name(value.args[0] if wraps else value.target)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
