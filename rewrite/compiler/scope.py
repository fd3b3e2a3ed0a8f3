"""The variables and terms of one rule or pattern."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rewrite.compiler import terms
from rewrite.compiler.terms import Apply, Call, Const, Pattern, Term, Use, Var
from rewrite.ops.traits import COMMUTES

_COMMUTING_FUNCTIONS = {"+", "*", "==", "!=", "and", "or", "min", "max", "promote"}


@dataclass
class Scope:
    patterns: dict[str, Pattern]
    spellings: frozenset[Pattern]  # patterns that each stand for one function, such as matmul
    variables: dict[str, Var] = field(default_factory=dict)
    _shared: dict[tuple[Any, ...], Term] = field(default_factory=dict)

    def share(self, term: Term) -> Term:
        """One object for a subterm, whether it is named once or written out twice.

        A term that makes choices is not shared: each writing of it may choose differently.
        """
        if isinstance(term, terms.Either | terms.Anything | terms.Typed):
            return term
        if isinstance(term, Use) and term.pattern not in self.spellings:
            return term
        free = commuting(term)
        fixed = tuple(part for at, part in enumerate(term.parts) if at not in free)
        either = frozenset(term.parts[at] for at in free)
        return self._shared.setdefault((type(term), label(term), fixed, either), term)


def label(term: Term) -> Any:
    """What tells a term from others of its class that have the same parts."""
    match term:
        case Const():
            return repr(term.value)
        case Call():
            return term.op, term.names
        case Apply():
            return term.function
        case Use():
            return term.pattern
        case terms.Item() if term.count:
            return f"item of {term.count}"
    return None


def commuting(term: Term) -> tuple[int, ...]:
    """The positions of the parts of a term whose order does not matter."""
    if isinstance(term, Call) and term.op in COMMUTES and "alpha" not in term.names:
        pair = tuple(_positions(term.names, COMMUTES[term.op]))
        return pair if len(pair) == 2 else ()
    if isinstance(term, Apply) and term.function in _COMMUTING_FUNCTIONS:
        joins_lists = term.function == "+" and term.kind is not terms.Kind.NUMBER
        return () if joins_lists else (0, 1)
    return ()


def _positions(names: tuple[str, ...], wanted: tuple[str, str]) -> Iterator[int]:
    return (at for at, name in enumerate(names) if name in wanted)
