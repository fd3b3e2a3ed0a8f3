"""What a rule asks of a graph beyond its match, which its programs should then have."""

from __future__ import annotations

import functools
import itertools

from rewrite.compiler import terms
from rewrite.compiler.terms import Rule, Term


@functools.lru_cache(maxsize=64)
def asks_for_users(rule: Rule) -> bool:
    return any(getattr(term, "function", "") == "users/1" for term in terms.walk(*computed(rule)))


@functools.lru_cache(maxsize=64)
def spread(rule: Rule) -> set[Term]:
    lists = (t for t in terms.walk(*rule.outputs) if isinstance(t, terms.Seq) and len(t.args) > 1)
    return {part.args[0] for seq in lists for part in seq.args if isinstance(part, terms.Star)}


def computed(rule: Rule) -> list[Term]:
    return [*rule.results, *(condition.test for condition in rule.requires)]


@functools.lru_cache(maxsize=64)
def strings(rule: Rule) -> list[str]:
    used = (case.terms for p in terms.patterns_used(*rule.outputs) for case in p.cases)
    found = terms.walk(*rule.outputs, *computed(rule), *itertools.chain(*used))
    return [t.value for t in found if isinstance(t, terms.Const) and isinstance(t.value, str)]
