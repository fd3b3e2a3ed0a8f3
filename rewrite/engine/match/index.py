"""The automaton's state at each node of one graph, kept current while the graph changes."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from rewrite.compat.graphs import is_erased
from rewrite.compiler.terms import Rule
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.automaton import State, compiled
from rewrite.values import Value


class Index:
    """Says in constant time which rules are worth trying at a node, and which terms could match."""

    def __init__(self, rules: Iterable[Rule], facts: GraphFacts) -> None:
        self.facts, self.automaton = facts, compiled(tuple(rules))
        self._states: dict[Node, State] = {}
        for node in facts.graph.nodes:
            self._states[node] = self._computed(node)

    def rules_at(self, node: Node) -> Sequence[Rule]:
        if node.op != "call_function":
            return ()
        return self.automaton.rules_at(self.facts.calls.name(node), self._states[node])

    def state(self, value: Any) -> State:
        if isinstance(value, Value):  # a call that a `with` clause has built is not in the graph
            return self._states.get(value, self.automaton.unknown)  # type: ignore[arg-type]
        if type(value) in (int, float):
            return self.automaton.numbers.get(value, self.automaton.plain)
        return self.automaton.any_number

    def update(self, nodes: Iterable[Node]) -> list[Node]:
        """Take in new nodes, and nodes with new arguments. Returns those with a new state."""
        changed, worklist = [], deque(nodes)
        while worklist:
            node = worklist.popleft()
            state = None if is_erased(node) else self._computed(node)
            if state is not None and state is not self._states.get(node):
                self._states[node] = state
                changed.append(node)
                worklist += node.users
        return changed

    def _computed(self, node: Node) -> State:
        automaton, fake = self.automaton, self.facts.fakes.tensor(node)
        # A tensor of rank 0 may be a constant, and so stand for a number.
        own = automaton.tensor if fake is not None and fake.dim() else automaton.any_number
        if node.target is operator.getitem:
            return automaton.transition(node.target, None, own, self.state(node.args[0]))
        if call := self.facts.calls.of(node):
            states = map(self.state, call.args.values())
            return automaton.transition(call.op, call.view, own, *states)
        return own
