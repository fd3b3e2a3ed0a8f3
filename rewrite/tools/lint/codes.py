"""Every code that `lint` can report. Codes are stable: scripts and comments name them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from rewrite.compiler.terms import Rule
from rewrite.diagnostics import Diagnostic

_Find = TypeVar("_Find", bound=Callable[[Any], Iterable[Diagnostic]])

# With one of these a file does not load, so no comment can silence it.
FAULTS = (
    "ambiguous-axis",
    "bad-import",
    "bad-param",
    "duplicate-name",
    "empty-match",
    "encoding",
    "indentation",
    "misplaced",
    "syntax",
    "too-deep",
    "too-large",
    "unbound-variable",
    "undeclared-variable",
    "unknown-argument",
    "unknown-attribute",
    "unknown-decorator",
    "unknown-operator",
    "unknown-pattern",
    "unknown-type",
    "writes",
    "wrong-arity",
    "wrong-type",
)


class RuleOrder(NamedTuple):
    """The rules that are being checked, and all that they will run with, in that order."""

    checked: set[Rule]
    together: list[Rule]


class Check(NamedTuple):
    """`find` gets each `Analysis`, `Pattern`, `Rule` or `RuleOrder` that is a `subject`."""

    subject: Any
    find: Callable[[Any], Iterable[Diagnostic]]


CHECKS: dict[str, Check] = {}


def check(subject: Any, *codes: str) -> Callable[[_Find], _Find]:
    """A decorator that adds a check to `lint`, with the codes that its findings have."""

    def register(find: _Find) -> _Find:
        CHECKS.update(dict.fromkeys(codes, Check(subject, find)))
        return find

    return register
