"""Apply rules to a graph until none fires."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node

from rewrite.compat.graphs import is_erased
from rewrite.compat.symbols import NeedsGuard
from rewrite.compiler.ruleset import RuleSet
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import fault
from rewrite.engine.apply.legality import Plan, plan_rewrite
from rewrite.engine.apply.splice import Change, splice
from rewrite.engine.gate import Gate
from rewrite.engine.graph.facts import Context, GraphFacts
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.match.budget import Budget
from rewrite.engine.match.index import Index
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.matches import blame_conditions, matches
from rewrite.engine.match.search import MAX_STEPS
from rewrite.engine.passes import cleanup, strides
from rewrite.engine.passes.traced_autocast import Explicit
from rewrite.engine.passes.verifier import Verifier
from rewrite.engine.report import Place, Refusal, Report, Rewrite
from rewrite.ops import effects
from rewrite.values import Declined

# How often the result of a rewrite may be rewritten again without the graph getting smaller.
MAX_GENERATIONS = 100
MAX_MATCHES = 512

_REWRITTEN_BODIES = ("cond", "while_loop", "wrap_with_set_grad_enabled", "wrap_with_autocast")


class Observer:
    """Hooks for tools that want to see more than the report."""

    def before_rewrite(self, plan: Plan, facts: GraphFacts) -> None:
        """A plan has passed every check, and the graph is still as it was."""

    def after_rewrite(self, plan: Plan, change: Change) -> None:
        """The plan has been carried out."""

    def after_stage(self, stage: int, phase: Sequence[Rule], index: Index) -> None:
        """Of the rules of a phase, none of this stage or of an earlier one fires any more."""


def rewrite_graph(
    module: GraphModule,
    rules: Sequence[Rule],
    context: Context | None = None,
    observer: Observer | None = None,
) -> Report:
    """Rewrite a graph in place, with the bodies of its control flow."""
    context, report = context or Context(), Report()
    context = replace(context, gate=(gate := context.gate or Gate()))
    phases: Sequence[Sequence[Rule]] = [rules]
    if isinstance(rules, RuleSet):
        phases, gate.last, gate.skipped = rules.phases, rules.last, rules.skipped
    bodies = {
        body: effects.higher_order_name(node)
        for node in module.graph.nodes
        if node.op == "call_function" and effects.higher_order_name(node) in _REWRITTEN_BODIES
        for body in effects.subgraphs(node)
    }
    for body, kind in bodies.items():
        inner = rewrite_graph(body, rules, context.of_body(kind == "wrap_with_autocast"), observer)
        report += inner.inside(next(name for name, part in module.named_modules() if part is body))
    fakes = Fakes(module, context.ranges)
    with fakes.session():
        # Whether any other body runs under autocast is for its caller to say.
        is_open = context.autocast and (context.is_region or not context.is_body)
        explicit = Explicit(module.graph, fakes, context.is_region) if is_open else None
        run = _Run(GraphFacts(module, fakes, context), observer or Observer())
        try:
            verifier = Verifier(run.facts)
            for phase in phases:
                run.rewrite(phase)
            verifier.check("the rules", builds_on_fakes=True)
        finally:
            if explicit and not (run.applied or context.freeze):
                explicit.undo()
            report += run.finish()
    return report


def try_rule(matcher: Matcher, root: Node, observer: Observer) -> tuple[Plan, Change] | None:
    """Apply the first match that is legal. If there are only others, raise the best reason."""
    refusal, most = None, int(MAX_MATCHES * matcher.share)
    for match in matches(matcher, root):
        if matcher.refused == most:
            matcher.builder.limit = f"only the first {most} ways to match are tried"
            break
        try:
            plan = plan_rewrite(match, matcher.facts)
            if not matcher.facts.gate.admits_rewrite(match.rule.name, match.anchor):
                return None
            return plan, splice(plan, matcher.facts, observer.before_rewrite)
        except Declined as declined:
            matcher.refused += 1
            declined.covered = match.covered
            refusal = refusal or declined
            if declined.check == "frozen" and not matcher.facts.constants.freeze:
                raise refusal from None
            if declined.check == "condition":
                blame_conditions(matcher)
            if declined.check == "limit":
                matcher.builder.limit = declined.reason
    if matcher.builder.limit:
        raise _cut_short(matcher.builder.limit, refusal)
    if refusal:
        raise refusal
    return None


def _cut_short(limit: str, first: Declined | None) -> Declined:
    """The reason against one match says nothing of those that were never tried."""
    if first is None or first.check == "limit":
        return first or Declined("limit", limit)
    declined = Declined("limit", f"{limit}; the first match was declined: {first.reason}")
    declined.covered = first.covered
    return declined


class _Run:
    """The worklist for one graph, and what has happened to it so far."""

    def __init__(self, facts: GraphFacts, observer: Observer) -> None:
        self.facts, self.observer = facts, observer
        strides.correct_trace(facts)
        self.applied: list[tuple[Node, Rewrite]] = []
        self.declined: dict[Node, dict[Rule, Declined]] = defaultdict(dict)
        self.erased: dict[Rule, set[Node]] = defaultdict(set)
        # The rules that have led to each node that this stage has made.
        self.lineage: dict[Node, tuple[Rule, ...]] = {}

    def rewrite(self, rules: Sequence[Rule]) -> None:
        """Run one phase to its end."""
        self.facts.scratch.clear()  # equivalents depend on the rules
        self.index, self.budget, gate = Index(rules, self.facts), Budget(), self.facts.gate
        # The roots to try again when a node changes.
        self.watchers: dict[object, list[Node]] = defaultdict(list)
        is_watched = gate.limit is not None or gate.last is not None
        stages = sorted({rule.stage for rule in rules})
        # By stage, the nodes at which one of its rules may match.
        self.due: dict[int, set[Node]] = defaultdict(set)
        for stage in stages:
            self.lineage.clear()
            nodes = self.facts.graph.nodes if stage == stages[0] else sorted(self.due[stage])
            # A stack, so that consumers come first and the largest match wins. With each node
            # goes the first stage that has yet to be tried there.
            stack = dict.fromkeys(nodes, stage)
            while stack and not (is_watched and gate.ends_rewriting):
                node, first = stack.popitem()
                if is_erased(node) or node in self.facts.dead or node in self.facts.copies:
                    continue
                # A node that is waiting keeps its place, behind its consumers.
                stack.update(dict.fromkeys(self._visit(node, first, stage), 0))
            self.observer.after_stage(stage, rules, self.index)

    def _visit(self, node: Node, first: int, last: int) -> Iterable[Node]:
        """Try the rules at a node. Returns the nodes at which something may match now."""
        seen: set[object] = set()
        for rule in self.index.rules_at(node):
            if rule.stage > last:
                self.due[rule.stage].add(node)
            elif rule.stage >= first:
                matcher = Matcher(rule, self.index)
                matcher.share = self.budget.share(rule, node)
                try:
                    if done := try_rule(matcher, node, self.observer):
                        return self._after(*done)
                except Declined as declined:
                    self.declined[node][rule] = declined.with_traceback(None)
                except NeedsGuard as error:
                    self.declined[node][rule] = Declined("size", str(error))
                seen |= matcher.seen
                used = max(matcher.steps / MAX_STEPS, matcher.refused / MAX_MATCHES)
                self.budget.waste(rule, node, matcher.seen, used)
        for value in seen:
            if type(value) is Node:
                self.watchers[value].append(node)
        return ()

    def _after(self, plan: Plan, change: Change) -> list[Node]:
        self.observer.after_rewrite(plan, change)
        rule, root = plan.match.rule, plan.match.anchor
        waivers = tuple((kind, rule.waivers[kind]) for kind in plan.waivers)
        done = Rewrite(rule.name, Place.of(root, True), waivers, self.facts.gate.number)
        self.applied.append((root, done))
        self.erased[rule].update(plan.erased)
        # A stage starts with only so many nodes, so a rewrite that erases one of them cannot loop.
        may_loop = all(map(self.lineage.__contains__, plan.erased))
        history = max((self.lineage.pop(node, ()) for node in plan.erased), key=len)
        history += (rule,) * may_loop
        if len(history) > MAX_GENERATIONS:
            raise _endless(history)
        self.lineage.update(dict.fromkeys(change.made, history))
        changed = self.index.update([*change.made, *change.rewired])
        again = {*change.rewired, *changed}
        for node in (*change.touched, *change.rewired, *changed):
            again.update(self.watchers.pop(node, ()))
        return sorted(node for node in again if not is_erased(node))

    def finish(self) -> Report:
        facts, folded = self.facts, 0
        refusals = [
            Refusal(rule.name, Place.of(node), declined.check, declined.reason, declined.condition)
            for node in sorted(node for node in self.declined if not is_erased(node))
            for rule, declined in self.declined[node].items()
            # A rule that went on to rewrite the fragment from another root did not decline it.
            if self.erased[rule].isdisjoint(declined.covered)
        ]
        if self.applied or facts.constants.freeze:
            folded = _clean_up(facts)
        applied = [rewrite for _, rewrite in sorted(self.applied, key=lambda pair: pair[0])]
        return Report(tuple(applied), tuple(refusals), folded)


def _clean_up(facts: GraphFacts) -> int:
    """Run the passes. Returns how many constants they have folded."""
    verifier = Verifier(facts)

    def run(name: str, change: Callable[[GraphFacts], Any], is_optional: bool = True) -> Any:
        if not is_optional or facts.gate.admits(name):
            result = change(facts)
            verifier.check(name)
            return result

    run("the removal of dead code", cleanup.remove_dead_code)
    run("the repair of strides", strides.settle, is_optional=False)
    run("the removal of idle copies", cleanup.remove_idle_copies)
    run("the removal of copies for fused operators", cleanup.remove_copies_for_fused)
    folded = facts.constants.freeze and run("constant folding", cleanup.fold_constants)
    run("the merging of repeated calls", cleanup.merge_repeats)
    run("the repair of dtypes", cleanup.keep_range_and_dtypes, is_optional=False)
    facts.module.recompile()
    return folded or 0


def _endless(history: Sequence[Rule]) -> Exception:
    rules = list(dict.fromkeys(history[len(history) // 2 :]))
    named = " and ".join(f"`{rule.name}` ({rule.span})" for rule in rules)
    what = "rewrites its own result" if len(rules) == 1 else "undo each other, or feed each other,"
    hint = "add a condition that stops it"
    return fault("endless-rewrite", f"{named} {what} without end", rules[0].span, hint)
