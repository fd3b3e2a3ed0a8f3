"""The variables of a rule, or of one use of a pattern, while it is being matched."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rewrite.compiler.terms import Apply, Const, Loop, Seq, Term, Use
from rewrite.engine.graph.evaluate import Unbound
from rewrite.engine.match.automaton import Instance


@dataclass(eq=False, slots=True)
class Frame:
    """`values` holds the variables, and the steps, that are bound. A rule's own has no `use`."""

    use: Use | None = None
    caller: Frame | None = None
    instance: Instance = field(default_factory=lambda: Instance({}))
    subject: object = None
    """The value that the pattern is to match."""
    values: dict[Term, Any] = field(default_factory=dict)
    causes: dict[Term, int] = field(default_factory=dict)
    """For each of the values, the choices of the search that led to it."""

    def argument(self, var: Term) -> Term | None:
        """What the caller has written for a parameter."""
        params = self.use.pattern.params if self.use else ()
        return self.use.args[params.index(var)] if self.use and var in params else None

    def resolve(self, term: Term) -> tuple[Term, Frame]:
        """A term that is bound, or can be computed, and has this one's value; with its frame.

        A parameter that is not bound yet has the value of the caller's argument.
        """
        frame = self
        while term not in frame.values and type(term) not in (Const, Apply, Seq, Loop):
            argument = frame.argument(term)
            if argument is None or frame.caller is None:
                raise Unbound
            term, frame = argument, frame.caller
        return term, frame
