"""Which rules are worth trying at a node.

A rule sleeps until the graph has every feature that it needs, so rules that cannot match cost
nothing per node. Those that are awake are filed under the operators at which they can start.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from torch.fx import Node

from rewrite.compiler.terms import Rule
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.normal_form import Step
from rewrite.engine.match import outlines
from rewrite.values import Value


class RuleIndex:
    def __init__(self, rules: Iterable[Rule], facts: GraphFacts) -> None:
        self._facts = facts
        self._order = {rule: (rule.stage, at) for at, rule in enumerate(rules)}
        self._awake: dict[str | None, list[Rule]] = defaultdict(list)
        self._sleeping: dict[Hashable, list[Rule]] = defaultdict(list)
        self._present: set[Hashable] = set()
        for rule in self._order:
            self._place(rule)
        self.notice(facts.graph.nodes)

    def at(self, node: Node) -> list[Rule]:
        rules = self._awake.get(self._facts.calls.name(node) or "", [])
        anywhere = self._awake.get(None) if node.op == "call_function" else None
        return sorted(rules + anywhere, key=self._order.__getitem__) if anywhere else rules

    def notice(self, nodes: Iterable[Node]) -> list[Rule]:
        """Take note of new or changed nodes, and return the rules that they wake."""
        woken = []
        for node in nodes:
            if not self._sleeping:
                break
            for feature in self._features(node):
                if feature not in self._present:
                    self._present.add(feature)
                    woken += [r for r in self._sleeping.pop(feature, ()) if self._place(r)]
        return woken

    def _place(self, rule: Rule) -> bool:
        for output in rule.outputs:
            for feature in outlines.features(output):
                if feature not in self._present:
                    self._sleeping[feature].append(rule)
                    return False
        roots = outlines.roots(rule.outputs[0])
        for name in [None] if roots is None else roots:
            bisect.insort(self._awake[name], rule, key=self._order.__getitem__)
        return True

    def _features(self, node: Node) -> Iterator[Hashable]:
        calls = self._facts.calls
        if not (call := calls.of(node)):
            return
        yield call.name
        for arg in call.args.values():
            if isinstance(arg, Value):
                yield call.name, calls.name(calls.chain(arg, Step.IDENTITY)[-1])
                arg = self._facts.constants.number(arg)
            if type(arg) in (int, float):
                yield arg
