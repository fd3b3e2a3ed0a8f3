"""The one source of equivalent expressions, and what each kind of them has to provide."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch.fx import Node

from rewrite.compat.symbols import NeedsGuard
from rewrite.compiler.terms import Term
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.automaton import State, Subpattern
from rewrite.values import Declined, Value

if TYPE_CHECKING:
    from rewrite.engine.match.index import Index


class Equivalent(NamedTuple):
    """`value` stands for the calls that it `covers`."""

    value: Value
    covers: Sequence[Value]
    undo: Callable[[Builder, Value], Value] | None = None
    """For a root with its axes rearranged, what puts those of its replacement back."""


class Request(NamedTuple):
    """What the matcher is looking for. Without a subpattern, a near miss is wanted too."""

    term: Term
    subpattern: Subpattern | None
    may_round: bool


class Provider:
    """One kind of equivalence, for one graph. To define a subclass is to register it."""

    order = 0
    """A provider also gets the expressions of those with a lower order."""
    rounds = True

    def __init__(self, index: Index) -> None:
        self.index, self.facts, self.automaton = index, index.facts, index.automaton
        self.builder, self.virtual = Builder(index.facts), Builder(index.facts, is_virtual=True)
        self.prepare()

    def prepare(self) -> None:
        """Set up what it keeps about the graph, before any state is asked for."""

    def state(self, value: Value, call: NormalCall | None) -> State | None:
        """Every subpattern that a value's equivalents may add to its own; None if it has none."""
        raise NotImplementedError

    def of(self, value: Value, request: Request) -> Iterable[Equivalent]:
        """It may raise `Declined` in place of giving any more."""
        raise NotImplementedError

    def of_root(self, root: Node) -> Iterable[Equivalent]:
        """Expressions for a whole match, each with an `undo`."""
        return ()


class Equivalents:
    """Builds expressions when they are first asked for, and keeps them until the graph changes."""

    def __init__(self, index: Index) -> None:
        self._memo = index.facts.scratch
        kinds = sorted(Provider.__subclasses__(), key=lambda kind: (kind.order, kind.__name__))
        self.providers = [kind(index) for kind in kinds]

    def of(self, value: Value, request: Request) -> list[Equivalent]:
        if (value, request) not in self._memo:
            found = [Equivalent(value, ())]
            for provider in self.providers:
                for earlier in found[:] if request.may_round or not provider.rounds else ():
                    try:
                        for new in provider.of(earlier.value, request):
                            found.append(new._replace(covers=[*earlier.covers, *new.covers]))
                    except (Declined, NeedsGuard):
                        continue
            self._memo[value, request] = found[1:]
        return self._memo[value, request]

    def of_root(self, root: Node) -> list[Equivalent]:
        if root not in self._memo:
            self._memo[root] = [found for p in self.providers for found in p.of_root(root)]
        return self._memo[root]
