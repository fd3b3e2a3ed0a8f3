"""What can be told of a rule without a graph: where it can start, and what it needs to find."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rewrite.compiler import terms
from rewrite.compiler.terms import Call, Pattern, Term, Use, Var, walk, walk_with_patterns
from rewrite.engine.graph.normal_form import GETITEM
from rewrite.ops import schemas, traits

ANY = "any operator"
_ITEMS = (terms.Item, terms.After, terms.Some, terms.Each)

_OWN_ROOTS: dict[type, frozenset[str]] = {
    terms.Reshape: traits.MAYBE_RESHAPES,
    terms.Expand: traits.EXPANDS,
    terms.Cast: traits.CASTS,
}


@functools.lru_cache(maxsize=4096)
def recurses(use: Term) -> bool:
    """Whether a use of a pattern can lead back to itself."""
    return isinstance(use, Use) and use in walk_with_patterns(*(c.body for c in use.pattern.cases))


@functools.lru_cache(maxsize=4096)
def operators(output: Term) -> frozenset[str]:
    """The operators that a match of a term can contain, besides views, copies and casts."""
    return _names(walk_with_patterns(output))


@functools.lru_cache(maxsize=4096)
def repeated_operators(output: Term) -> frozenset[str]:
    """Those of the operators that a match can contain any number of times."""
    used = terms.patterns_used(output)
    bodies = (case.body for pattern in used for case in pattern.cases)
    names = _names(walk_with_patterns(*(body for body in bodies if any(map(recurses, walk(body))))))
    invoked = (term for term in walk_with_patterns(output) if isinstance(term, terms.Invoke))
    functions = (term.args[0] for term in invoked)
    kinds = {var.declared.type for var in functions if isinstance(var, Var)}
    return names | {ANY} if kinds & {"Chain", "Region"} else names


@functools.lru_cache(maxsize=4096)
def height(output: Term) -> int:
    """At most how many calls lie between a term and a variable, without those that repeat."""
    heights: dict[Term, int] = {}

    def bodies(term: Term) -> list[Term]:
        return [case.body for case in term.pattern.cases] if isinstance(term, Use) else []

    for term in terms.post_order([output], lambda term: (*terms.operands(term), *bodies(term))):
        below, inside = (
            max((heights.get(part, 0) for part in group), default=0)
            for group in (terms.operands(term), bodies(term))
        )
        heights[term] = below + inside + isinstance(term, (Call, terms.Invoke, *_ITEMS))
    return heights[output]


@functools.lru_cache(maxsize=4096)
def sources(pattern: Pattern) -> dict[Term, tuple[Var, bool]]:
    """The local variables that `with` hands to a parameter, and whether it permutes them first."""
    found: dict[Term, set[tuple[Var, bool] | None]] = defaultdict(set)
    for case in pattern.cases:
        handed: dict[Term, tuple[Var, bool]] = {}
        for param, term in case.bindings:
            is_permuted = isinstance(term, Call) and term.op in traits.PERMUTES
            handed[term.parts[0] if is_permuted else term] = param, is_permuted
        for var in walk(case.body):
            if isinstance(var, Var) and var not in pattern.params:
                found[var].add(handed.get(var))
    return {var: way for var, (way, *others) in found.items() if way and not others}


def _names(among: Iterable[Term]) -> frozenset[str]:
    names: set[str] = set()
    for term in among:
        if isinstance(term, Call):
            names.update(map(schemas.name_of, term.forms))
        elif isinstance(term, (terms.Invoke, *_ITEMS)):
            names.add(ANY if isinstance(term, terms.Invoke) else GETITEM)
    return frozenset(names)


def may_start(output: Term, name: str | None) -> bool:
    """Whether a term can match at a call of this operator."""
    return not _roots(output).isdisjoint((name, ANY))


@functools.lru_cache(maxsize=4096)
def _roots(output: Term) -> frozenset[str]:
    found: set[Term] = set()  # the terms that may stand for the very value that it matches

    def same_value(term: Term) -> Sequence[Term]:
        if isinstance(term, Use):
            pattern, pairs = term.pattern, zip(term.pattern.params, term.args, strict=True)
            # A local variable reaches the caller through `with`, by any parameter.
            is_local = not found.intersection(pattern.variables) <= set(pattern.params)
            passed = [arg for param, arg in pairs if is_local or param in found]
            return [*(case.body for case in pattern.cases), *passed]
        if isinstance(term, terms.Reshape | terms.Expand | terms.Cast | terms.Typed):
            return term.args[:1]
        return term.args if isinstance(term, terms.Either) else ()

    while more := set(terms.post_order([terms.element(output)], same_value)) - found:
        found |= more
    names = _names(term for term in found if isinstance(term, Call | terms.Item | terms.Invoke))
    return names.union(*(_OWN_ROOTS.get(type(t), ()) for t in found))
