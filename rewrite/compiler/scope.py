"""The variables and terms of one rule or pattern."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rewrite.compat.operators import OpOverloadPacket
from rewrite.compiler import terms
from rewrite.compiler.builtins.record import BUILTINS
from rewrite.compiler.terms import Apply, Call, Const, Pattern, Term, Use, Var
from rewrite.diagnostics import Span
from rewrite.ops import traits

Target = Span | OpOverloadPacket
"""A span is where a variable, a step, a pattern, a `param` or a rule is first named."""


class Link(NamedTuple):
    """What a name refers to, for an editor to follow. A definition links to itself."""

    span: Span
    target: Target
    is_written: bool = True
    """If not, the span is that of an expression such as `a + b`, which calls the target unnamed."""


@dataclass
class Scope:
    """The names that one rule or pattern can use, and the terms that it has made."""

    patterns: dict[str, Pattern]
    spellings: frozenset[Pattern]  # patterns that each stand for one function, such as matmul
    broken: set[str]  # patterns that are missing because of a fault that has been reported
    settings: dict[str, Const]  # the value of each `param`, with the place of its name
    links: list[Link]
    variables: dict[str, Var] = field(default_factory=dict)
    places: dict[Term, Span] = field(default_factory=dict)
    _shared: dict[tuple[Any, ...], Term] = field(default_factory=dict)

    def fresh(self) -> Scope:
        """The scope of another rule or pattern in the same file."""
        return replace(self, variables={}, places={}, _shared={})

    def link(self, span: Span, target: Target, is_written: bool = True) -> None:
        self.links.append(Link(span, target, is_written))

    def place(self, term: Term) -> Span:
        """Where a term is written in the expression at hand. Its own span is its first place."""
        return self.places.get(term, term.span)

    def share(self, term: Term) -> Term:
        """One object for a subterm, whether it is named once or written out twice.

        A term that makes choices is not shared: each writing of it may choose differently.
        """
        if isinstance(term, terms.Either | terms.Anything | terms.Typed | terms.Invoke):
            return term
        if isinstance(term, Use) and term.pattern not in self.spellings:
            return term
        free = commuting(term)
        fixed = tuple(part for at, part in enumerate(term.parts) if at not in free)
        either = frozenset(term.parts[at] for at in free)
        return self._shared.setdefault((type(term), label(term), fixed, either), term)

    def stop_sharing(self, term: Term) -> None:
        """This value is overwritten, so the same words mean a new one from here on."""
        self._shared = {key: other for key, other in self._shared.items() if other is not term}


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
        case terms.After():
            return f"after {term.slot}"
    return None


def commuting(term: Term) -> tuple[int, ...]:
    """The positions of the parts of a term whose order does not matter."""
    if isinstance(term, Call):
        names = traits.commuting_arguments(term.op, None if "alpha" in term.names else 1) or ()
        pair = tuple(at for at, name in enumerate(term.names) if name in names)
        return pair if len(pair) == 2 else ()
    if isinstance(term, Apply) and BUILTINS[term.function].commutes:
        joins_lists = term.function == "+" and term.kind is not terms.Kind.NUMBER
        return () if joins_lists else (0, 1)
    return ()
