"""The automaton's state at each value of one graph, kept current while the graph changes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

from torch.fx import Node

from rewrite.compat.graphs import is_erased
from rewrite.compat.symbols import NeedsGuard
from rewrite.compiler.terms import Rule, Term
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match import pattern_analysis
from rewrite.engine.match.automaton import State, compiled
from rewrite.engine.match.equivalents.provider import Equivalents
from rewrite.ops import traits
from rewrite.ops.views import View
from rewrite.values import Value


class Index:
    """Says in constant time which rules are worth trying at a node, and which terms could match."""

    def __init__(self, rules: Iterable[Rule], facts: GraphFacts) -> None:
        self.facts, self.automaton = facts, compiled(tuple(rules), Builder(facts).has_codes())
        self._states: dict[Value, State] = {}
        self._as_roots: dict[Value, State] = {}  # a view is looked through only from its users
        self.ambiguous: set[Value] = set()
        """The values that may have equivalents."""
        self.parts: set[Node] = set()
        """The nodes that may lie inside a single call of an equivalent."""
        self.stale: dict[Node, None] = {}
        """The nodes whose states `update` has yet to compute again."""
        self.equivalents = Equivalents(self)
        for node in facts.graph.nodes:
            self._states[node] = self._computed(node)

    def rules_at(self, node: Node) -> Sequence[Rule]:
        if node.op != "call_function":
            return ()
        name = None if self._may_have_any_name(node) else self.facts.calls.name(node) or ""
        return self.automaton.rules_at(name, self._as_roots.get(node) or self._states[node])

    def may_be_root(self, output: Term, node: Node) -> bool:
        """By its operator alone."""
        is_named = pattern_analysis.may_start(output, self.facts.calls.name(node))
        return node.op == "call_function" and (is_named or self._may_have_any_name(node))

    def _may_have_any_name(self, node: Node) -> bool:
        return node in self.ambiguous and (node in self.parts or node not in self._as_roots)

    def state(self, value: object) -> State:
        if isinstance(value, Value):
            if (state := self._states.get(value)) is None:
                state = self._states[value] = self._computed(value)
            return state
        if type(value) is list and value and isinstance(value[0], Value):
            return self.automaton.unknown  # it may be a call's results, or matches of a loop
        if type(value) is int or type(value) is float:
            return self.automaton.numbers.get(value, self.automaton.plain)
        return self.automaton.any_number

    def update(self, nodes: Iterable[Node]) -> list[Node]:
        """Take in new nodes, and nodes with new arguments. Returns those with a new state."""
        changed = []
        self.stale |= dict.fromkeys(nodes)
        while self.stale:
            del self.stale[node := next(iter(self.stale))]
            old = self._states.get(node)
            if not is_erased(node) and (state := self._computed(node)) is not old:
                self._states[node] = state
                changed.append(node)
                self.stale |= node.users
        return changed

    def _computed(self, value: Value) -> State:
        automaton, call = self.automaton, self.facts.calls.of(value)
        fake = self.facts.fakes.tensor(value)
        # A tensor of rank 0 may be a constant, and so stand for a number.
        own = (
            automaton.any_number if fake is None else automaton.of_type(fake.dtype, not fake.dim())
        )
        state = as_root = own
        if value.target is operator.getitem:
            state = automaton.transition(value.target, None, own, self.state(value.args[0]))
        elif call:
            args = list(map(self.state, call.args.values()))
            state = as_root = automaton.transition(call.op, call.view, own, *args)
            if call.view is View.IDENTITY and (source := self._as_roots.get(call.source)):
                as_root = automaton.transition(call.op, call.view, own, source, *args[1:])
        for provider in self.equivalents.providers:
            try:
                more = provider.state(value, call)
            except NeedsGuard:  # it holds only for some sizes
                continue
            if more is not None:
                self.ambiguous.add(value)
                state = automaton.joined(state, more)
                as_root = as_root if provider.rounds else automaton.joined(as_root, more)
        if call and (call.view or call.name in traits.PERMUTES):
            self._as_roots[value] = as_root
        return state
