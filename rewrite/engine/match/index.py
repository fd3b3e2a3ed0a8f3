"""The automaton's state at each node of one graph, kept current while the graph changes."""

from __future__ import annotations

import contextlib
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from rewrite.compat.graphs import is_erased
from rewrite.compat.operators import OpOverload
from rewrite.compat.symbols import NeedsGuard
from rewrite.compiler.terms import Rule, Term
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match import narrow
from rewrite.engine.match.automaton import State, compiled
from rewrite.engine.match.equivalents import axes, reassociation, roots, symbols, unary_functions
from rewrite.engine.match.equivalents.decompositions import origins
from rewrite.ops import traits
from rewrite.ops.views import View
from rewrite.values import Value


class Index:
    """Says in constant time which rules are worth trying at a node, and which terms could match."""

    def __init__(self, rules: Iterable[Rule], facts: GraphFacts) -> None:
        self.facts, self.automaton = facts, compiled(tuple(rules))
        self._states: dict[Node, State] = {}
        self._as_roots: dict[Node, State] = {}  # a view is looked through only from its users
        self._bent: set[Node] = set()  # elementwise calls that come after a function such as tanh
        self._algebraic: set[Node] = set()  # with other brackets, or another formula
        self._narrow: set[torch.dtype] = set()
        self.ambiguous: set[Node] = set()
        """The nodes that may have another reading."""
        self.parts: set[Node] = set()
        """The nodes that may come from the decomposition of an operator that a rule names."""
        self.wholes: dict[Node, tuple[OpOverload, ...]] = {}
        """Those of them that may give its result, each with the operators."""
        for node in facts.graph.nodes:
            calls, steps = self.automaton.suspects.of(node)
            if calls or steps:
                self.parts.add(node)
                if ending := origins.ending(node, calls, steps, facts):
                    self.wholes[node] = ending
            self._states[node] = self._computed(node)

    def rules_at(self, node: Node) -> Sequence[Rule]:
        if node.op != "call_function":
            return ()
        state = self._as_roots.get(node) or self._states[node]
        is_reread = node in self._algebraic or node in self.wholes
        return self.automaton.rules_at(self.facts.calls.name(node), state, is_reread)

    def has_dtypes_for(self, rule: Rule) -> bool:
        """False if a rule needs an 8-bit tensor of a kind that the graph has never had."""
        need = narrow.need_of(rule)
        return need is None or not need.isdisjoint(self._narrow)

    def curves(self, value: Any) -> dict[Term, list[unary_functions.Curve]]:
        """For each of the rules' terms, the ways in which a value is that function of a tensor."""
        found: dict[Term, list[unary_functions.Curve]] = {}
        for curve in unary_functions.of_node(self.facts, value) if value in self._bent else ():
            for term in self.automaton.like(curve.formula, self.facts.fakes.of(value).dtype)[0]:
                wanted = self.automaton.curves[term][0]
                if not self.facts.has_gradients or unary_functions.slopes_agree(
                    curve.formula, wanted
                ):
                    found.setdefault(term, []).append(curve)
        return found

    def state(self, value: Any) -> State:
        if isinstance(value, Value):  # a call that a `with` clause has built is not in the graph
            return self._states.get(value, self.automaton.unknown)  # type: ignore[arg-type]
        if type(value) is list and value and isinstance(value[0], Value):
            return self.automaton.unknown  # it may be a call's results, or matches of a loop
        if type(value) in (int, float):
            return self.automaton.numbers.get(value, self.automaton.plain)
        return self.automaton.any_number

    def update(self, nodes: Iterable[Node]) -> list[Node]:
        """Take in new nodes, and nodes with new arguments. Returns those with a new state."""
        changed, worklist, kinds = [], deque(nodes), len(self._narrow)
        while worklist:
            node = worklist.popleft()
            state = None if is_erased(node) else self._computed(node)
            if state is not None and state is not self._states.get(node):
                self._states[node] = state
                changed.append(node)
                worklist += node.users
        return changed if len(self._narrow) == kinds else list(self.facts.graph.nodes)

    def _computed(self, node: Node) -> State:
        automaton, fake = self.automaton, self.facts.fakes.tensor(node)
        if fake is not None and narrow.is_narrow(fake.dtype):
            self._narrow.add(fake.dtype)
        # A tensor of rank 0 may be a constant, and so stand for a number.
        own = automaton.tensor if fake is not None and fake.dim() else automaton.any_number
        if node in self.wholes:
            own = automaton.joined(own, automaton.whole(self.wholes[node]))
        if node.target is operator.getitem:
            return automaton.transition(node.target, None, own, self.state(node.args[0]))
        if call := self.facts.calls.of(node):
            states = map(self.state, call.args.values())
            own = automaton.transition(call.op, call.view, own, *states)
            with contextlib.suppress(NeedsGuard):  # a reading that holds only for some sizes
                return self._reread(node, call, own)
        return own

    def _reread(self, node: Node, call: NormalCall, state: State) -> State:
        """`state`, with the forms that the node has under its other readings."""
        automaton, facts, others = self.automaton, self.facts, []
        if call.view or call.name in traits.PERMUTES:
            if call.source in self._bent and call.view is View.IDENTITY:
                self._bent.add(node)
            if call.source in self._as_roots or axes.beneath(facts.calls, node):
                self._as_roots[node] = self._as_root(call, state)
                others.append(self.state(call.source))
        elif unary_functions.is_pure(call.op):
            for flat in reassociation.flattenings(facts, node):
                operands = tuple((self.state(x), is_inverse) for x, is_inverse in flat.operands)
                others.append(automaton.bracketed(flat.family, operands))
            if unary_functions.is_nonlinear(call.op) or not self._bent.isdisjoint(
                node.all_input_nodes
            ):
                self._bent.add(node)
                for curve in unary_functions.of_node(facts, node):
                    like, forms = automaton.like(curve.formula, facts.fakes.of(node).dtype)
                    others += [forms] * bool(like)
            self._algebraic.update([node] * bool(others))
        if (
            others
            or roots.may_turn(call)
            or axes.padded_vectors(facts, call)
            or symbols.has_symbol(facts, call)
        ):
            self.ambiguous.add(node)
        return automaton.joined(state, *others) if others else state

    def _as_root(self, call: NormalCall, state: State) -> State:
        """A view's state, without what a copy takes over from a view's other readings."""
        if call.view is not View.IDENTITY or call.source not in self._as_roots:
            return state
        others = map(self.state, list(call.args.values())[1:])
        own, source = self.automaton.tensor, self._as_roots[call.source]
        return self.automaton.transition(call.op, call.view, own, source, *others)
