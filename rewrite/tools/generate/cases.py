"""What a rule's examples must cover: each case and `maybe` step, and what its conditions ask."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rewrite.compat.operators import short_name
from rewrite.compiler import terms
from rewrite.compiler.builtins.record import BUILTINS
from rewrite.compiler.terms import Apply, Either, Pattern, Rule, Term, Use
from rewrite.diagnostics import Span
from rewrite.values import leaves


@dataclass(frozen=True)
class Alternative:
    owner: Pattern | Either
    index: int

    @property
    def span(self) -> Span:
        owner = self.owner
        return owner.cases[self.index].span if isinstance(owner, Pattern) else owner.span

    @property
    def is_recursive(self) -> bool:
        owner = self.owner
        return isinstance(owner, Pattern) and owner in within(owner.cases[self.index].body)

    @property
    def numbers(self) -> tuple[float, ...]:
        """Those that its condition names."""
        owner = self.owner
        condition = owner.cases[self.index].condition if isinstance(owner, Pattern) else None
        return finite_numbers(_constants([condition.test] if condition else []))

    def __str__(self) -> str:
        if isinstance(self.owner, Pattern):
            return f"case {self.index + 1} of `{self.owner.name}`"
        return "without the `maybe` step" if self.index else "with the `maybe` step"


def alternatives(rule: Rule) -> list[Alternative]:
    patterns = terms.patterns_used(*rule.outputs)
    steps = [term for term in terms.walk_with_patterns(*rule.outputs) if isinstance(term, Either)]
    found = [Alternative(step, at) for step in steps if step.is_maybe for at in (0, 1)]
    return found + [Alternative(p, at) for p in patterns for at in range(len(p.cases))]


@lru_cache(maxsize=4096)
def within(term: Term) -> dict[Pattern | Term, int]:
    """The patterns and `maybe` steps that matching a term may come to, and how many uses away."""
    found: dict[Pattern | Term, int] = {}
    queue = [([term], 0)]
    for bodies, depth in queue:
        for part in terms.walk(*bodies):
            if isinstance(part, Either):
                found.setdefault(part, depth)
            elif isinstance(part, Use) and part.pattern not in found:
                found[part.pattern] = depth
                queue.append(([case.body for case in part.pattern.cases], depth + 1))
    return found


def recurs(pattern: Pattern) -> bool:
    return any(pattern in within(case.body) for case in pattern.cases)


@lru_cache(maxsize=1024)
def plainest_first(pattern: Pattern) -> list[int]:
    """The numbers of a pattern's cases, with those that end a recursion soonest at the front."""

    def cost(at: int) -> tuple[bool, int, int]:
        body = pattern.cases[at].body
        own = terms.post_order([body], lambda term: () if type(term) is terms.Var else term.parts)
        steps = sum(isinstance(term, terms.Call | terms.Cast | terms.Expand | Use) for term in own)
        steps += 2 * bool(pattern.cases[at].condition)
        return pattern in within(body), steps, len(within(body))

    return sorted(range(len(pattern.cases)), key=cost)


@lru_cache(maxsize=4096)
def asks_about_graph(term: Term) -> bool:
    """Whether only a real graph can say: about constants, users, or what matches."""
    return any(
        isinstance(t, terms.Matches) or (isinstance(t, Apply) and BUILTINS[t.function].reads_graph)
        for t in terms.walk(term)
    )


@lru_cache(maxsize=64)
def has_grouped_product(rule: Rule) -> bool:
    calls = (t for t in terms.walk_with_patterns(*rule.outputs) if isinstance(t, terms.Call))
    return any(short_name(op) == "_grouped_mm" for call in calls for op in call.forms)


@lru_cache(maxsize=64)
def asks_for_users(rule: Rule) -> bool:
    return bool(terms.calls_of("users/1", terms.walk(*computed(rule))))


@lru_cache(maxsize=64)
def stacks(rule: Rule) -> bool:
    return bool(terms.calls_of("stacked", terms.walk(*computed(rule))))


@lru_cache(maxsize=64)
def spread(rule: Rule) -> set[Term]:
    lists = (t for t in terms.walk(*rule.outputs) if isinstance(t, terms.Seq) and len(t.args) > 1)
    return {part.args[0] for seq in lists for part in seq.args if isinstance(part, terms.Star)}


def computed(rule: Rule) -> list[Term]:
    return [*rule.results, *(condition.test for condition in rule.requires)]


@lru_cache(maxsize=64)
def literals(rule: Rule) -> list[Any]:
    used = (case.terms for p in terms.patterns_used(*rule.outputs) for case in p.cases)
    return _constants([*rule.outputs, *computed(rule), *rule.steps, *itertools.chain(*used)])


def _constants(roots: Iterable[Term]) -> list[Any]:
    return leaves([term.value for term in terms.walk(*roots) if isinstance(term, terms.Const)])


@lru_cache(maxsize=64)
def strings(rule: Rule) -> list[str]:
    return [value for value in literals(rule) if isinstance(value, str)]


@lru_cache(maxsize=64)
def numbers(rule: Rule) -> tuple[float, ...]:
    return finite_numbers(literals(rule))


def finite_numbers(values: Iterable[Any]) -> tuple[float, ...]:
    return tuple(dict.fromkeys(n for n in values if type(n) in (int, float) and abs(n) < math.inf))
