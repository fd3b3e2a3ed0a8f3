"""Run the engine with a recorder, and tell what it saw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.fx import Graph, Node

from rewrite.compiler.terms import Rule
from rewrite.diagnostics import printable, short_place
from rewrite.engine.apply.legality import Plan
from rewrite.engine.driver import Observer
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.budget import Budget
from rewrite.engine.match.index import Index
from rewrite.engine.report import Place, Report
from rewrite.tools.explain import dead_rows, drawing, forgiving, leftovers, wording
from rewrite.tools.explain.drawing import Fragment
from rewrite.tools.explain.wording import several

_T = TypeVar("_T")
_MAX_LISTED = 4


@dataclass(frozen=True)
class NearMiss:
    """A fragment that a rule matches but for one step. If it is further off, `steps` is 0."""

    rule: str
    place: Place
    steps: int
    reason: str


@dataclass(frozen=True)
class Explanation:
    report: Report
    near_misses: tuple[NearMiss, ...]
    _rules: tuple[Rule, ...]
    _fragments: tuple[Fragment, ...]
    _rows: str = ""

    @property
    def counts(self) -> dict[str, int]:
        """How often each rule fired. A rule that never did counts as 0."""
        return self.report.counts

    def svg(self) -> str:
        """The first fragment of each shape that a rule rewrote, before and after."""
        return drawing.svg(self._fragments)

    def __str__(self) -> str:
        rules = {rule.name: rule for rule in self._rules}
        sections = {name: "\n".join(self._section(rule)) for name, rule in rules.items()}
        text = [section for section in (*sections.values(), self._rows) if section]
        if idle := [name for name, section in sections.items() if not section]:
            text.append(f"nothing resembles: {', '.join(idle)}")
        return printable("\n\n".join(text))

    def _section(self, rule: Rule) -> Iterator[str]:
        fired = [rewrite.place for rewrite in self.report.applied if rewrite.rule == rule.name]
        declined = [refusal for refusal in self.report.declined if refusal.rule == rule.name]
        missed = [miss for miss in self.near_misses if miss.rule == rule.name]
        counts = [
            f"{len(found)} {one if len(found) == 1 else many}"
            for found, one, many in (
                (fired, "rewrite", "rewrites"),
                (declined, "declined", "declined"),
                (missed, "near miss", "near misses"),
            )
            if found
        ]
        if counts:
            yield f"{rule.name}: {', '.join(counts)}"
        for places in _grouped([(place.source, place) for place in fired]).values():
            yield f"  {several(places)}, rewritten"
        refusals = _grouped([((r.check, r.reason, r.condition), r.place) for r in declined])
        for (check, reason, condition), places in refusals.items():
            yield f"  {several(places)}, matched and declined"
            yield f"    {_who(rule, check, reason, condition)}: {reason}"
        misses = _grouped([((m.steps, m.reason), m.place) for m in missed])
        nearest = sorted(misses, key=lambda key: -key[0])
        for steps, reason in nearest[:_MAX_LISTED]:
            progress = f"{steps - 1} of {steps} steps matched" if steps else "the nearest rule"
            yield f"  {several(misses[steps, reason])}, {progress}"
            yield f"    {reason}"
        if rest := sum(len(misses[key]) for key in nearest[_MAX_LISTED:]):
            yield f"  and {rest} more, none of them nearer"


def _grouped(pairs: Sequence[tuple[_T, Place]]) -> dict[_T, list[Place]]:
    groups = defaultdict(list)
    for key, place in pairs:
        groups[key].append(place)
    return groups


def _who(rule: Rule, check: str, reason: str, text: str) -> str:
    condition = next((required for required in rule.requires if required.text == text), None)
    if condition is None:
        return f"{short_place(rule.span)} fails the `{check}` check"
    return short_place(condition.span) + f" requires `{text}`" * (reason == condition.message)


class Recorder(Observer):
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = tuple(rules)
        self._fragments: dict[Any, Fragment] = {}
        self._misses: list[tuple[set[Node], NearMiss]] = []
        self._erased: set[Node] = set()

    def before_rewrite(self, plan: Plan, facts: GraphFacts) -> None:
        self._erased.update(plan.erased)
        key = plan.match.rule, *(node.target for node in plan.match.covered)
        if key not in self._fragments:
            self._fragments[key] = Fragment.of(plan, facts)

    def after_stage(self, stage: int, phase: Sequence[Rule], index: Index) -> None:
        facts = index.facts
        for rule in (rule for rule in phase if rule.stage == stage):
            claimed = set[Node]()
            found, budget = [], Budget()
            for node in reversed(facts.graph.nodes):
                is_new = node not in claimed and node not in facts.made and node not in facts.dead
                if not (is_new and index.may_be_root(rule.outputs[0], node)):
                    continue
                if nearly := forgiving.nearest(rule, node, index, budget):
                    claimed.update(nearly.match.covered)
                    at = nearly.mismatch.node
                    place = Place.of(at if isinstance(at, Node) else node)
                    reason = wording.sentence(nearly.mismatch, facts)
                    miss = NearMiss(rule.name, place, nearly.steps, reason)
                    found.append((set(nearly.match.covered), miss))
            self._misses += reversed(found)
        if stage == max(rule.stage for rule in phase):
            told = [nodes for nodes, _ in self._misses if nodes.isdisjoint(self._erased)]
            for stuck in leftovers.unexplained(phase, index, set().union(*told)):
                reason = wording.stuck_at(stuck, facts)
                miss = NearMiss(stuck.rule.name, Place.of(stuck.anchor), 0, reason)
                self._misses.append(({stuck.anchor}, miss))

    def explanation(self, report: Report, graph: Graph) -> Explanation:
        """For the rewritten graph."""
        # A fragment that another rule has taken since is no longer a miss.
        # A rule that is in two phases may have missed it twice.
        left = {
            (frozenset(n), miss): miss for n, miss in self._misses if n.isdisjoint(self._erased)
        }
        misses = tuple(left.values())
        rows = "\n".join(dead_rows.lines(graph))
        return Explanation(report, misses, self._rules, tuple(self._fragments.values()), rows)
