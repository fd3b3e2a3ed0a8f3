"""The record of a function or an operator of the rule language."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from rewrite.compiler.terms import Kind
from rewrite.ops.shapes import Sizes
from rewrite.values import Value

_Body = TypeVar("_Body", bound=Callable[..., Any])


class Mode(enum.Enum):
    """The part of a rule in which an expression stands."""

    MATCH = "a match"
    BUILD = "a replacement"
    TEST = "a condition"


@dataclass(frozen=True)
class Builtin:
    """All that the compiler, the engine and the tools know of one function or operator."""

    body: Callable[..., Any]
    takes: tuple[Kind, ...] | None = None
    """None for an operator such as `+`, which has syntax of its own and cannot be called."""
    gives: Kind | None = None
    """None if it gives what it is given."""
    only_in: Mode | None = None
    on_tensors: str | None = None
    """The ATen operator that it stands for when an argument is a tensor."""
    commutes: bool = False
    is_lazy: bool = False
    """The body gets a function that evaluates a term, and then its arguments as terms."""
    needs_graph: bool = False
    """The body's first argument is a `Graph`."""
    takes_none: bool = False
    """Otherwise an argument that is None makes the result absent, which `default` can catch."""
    reads_graph: bool = False
    """The result depends on what only a real graph can say, such as which tensors are constants."""


BUILTINS: dict[str, Builtin] = {}
"""By name. That of an attribute starts with a dot.

`sum/1` is `sum` with one argument. It is meant only if the text shows that its arguments fit, so it
may share its name with an operator.
"""


def define(name: str, *signature: Any, **traits: Any) -> Callable[[_Body], _Body]:
    """A decorator that adds a function to the language. `Builtin`'s other fields follow `name`.

    For example, `@define("even", (Kind.NUMBER,), Kind.FLAG)` over `def even(n): ...`.
    """

    def register(body: _Body) -> _Body:
        BUILTINS[name] = Builtin(body, *signature, **traits)
        return body

    return register


def function_names() -> list[str]:
    names = (name for name, known in BUILTINS.items() if known.takes is not None and name[0] != ".")
    return list(dict.fromkeys(name.partition("/")[0] for name in names))


class Graph(Protocol):
    """What a body may ask of the graph that is being rewritten. The engine's `Builder` is one."""

    sizes: Sizes
    memo: dict[Any, Any]

    def tensor(self, value: Any, what: str) -> torch.Tensor: ...
    def call(self, target: Any, *args: Any, **kwargs: Any) -> Value: ...
    def listed(self, value: Any) -> Any: ...
    def users(self, value: Any) -> list[Value]: ...
    def module_path(self, value: Any) -> str: ...
    def permute(self, value: Value, axes: list[int]) -> Value: ...
    def fold(self, value: Any) -> Value: ...
    def is_frozen(self, value: Any) -> bool: ...
    def stacked(self, values: list[Any]) -> Value | None: ...
    def has_codes(self) -> bool: ...
    def codes_of(self, value: Any) -> list[Any] | None: ...
    def is_inference(self) -> bool: ...
    def read(self, value: Any) -> torch.Tensor | None: ...
