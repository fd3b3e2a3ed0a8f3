"""What can be told of a rule without a graph: where it can start, and what it needs to find."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from rewrite.compiler import terms
from rewrite.compiler.terms import Call, Pattern, Term, Use, Var, walk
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
    return isinstance(use, Use) and use in _reachable(*(c.body for c in use.pattern.cases))


@functools.lru_cache(maxsize=4096)
def operators(output: Term) -> frozenset[str]:
    """The operators that a match of a term can contain, besides views, copies and casts."""
    return _names(_reachable(output))


@functools.lru_cache(maxsize=4096)
def repeated_operators(output: Term) -> frozenset[str]:
    """Those of the operators that a match can contain any number of times."""
    used = terms.patterns_used(output)
    bodies = (case.body for pattern in used for case in pattern.cases)
    names = _names(_reachable(*(body for body in bodies if any(map(recurses, walk(body))))))
    functions = (term.args[0] for term in _reachable(output) if isinstance(term, terms.Invoke))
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


def _reachable(*starts: Term) -> list[Term]:
    used = terms.patterns_used(*starts)
    return list(walk(*starts, *(case.body for pattern in used for case in pattern.cases)))


def _names(among: list[Term]) -> frozenset[str]:
    names = {schemas.name_of(op) for term in among if isinstance(term, Call) for op in term.forms}
    names |= {ANY for term in among if isinstance(term, terms.Invoke)}
    return frozenset(names | {GETITEM for term in among if isinstance(term, _ITEMS)})


@functools.lru_cache(maxsize=4096)
def roots(output: Term) -> frozenset[str] | None:
    """The operators at which a term can match; None for any."""
    passed: dict[Pattern, set[Var]] = {}
    while True:
        before = sum(map(len, passed.values())) + len(passed)
        names: set[str | None] = set()
        _collect_roots(terms.element(output), None, names, passed)
        for pattern in list(passed):
            for case in pattern.cases:
                _collect_roots(case.body, pattern, names, passed)
        if before == sum(map(len, passed.values())) + len(passed):
            return None if None in names else frozenset(name for name in names if name)


def _collect_roots(
    start: Term, owner: Pattern | None, names: set[str | None], passed: dict[Pattern, set[Var]]
) -> None:
    """`passed` holds the parameters that a pattern may bind to the very value that it matches."""

    def below(term: Term) -> Iterator[Term]:
        if isinstance(term, Use):
            through = passed.setdefault(term.pattern, set())
            pairs = zip(term.pattern.params, term.args, strict=True)
            yield from (arg for param, arg in pairs if param in through)
        elif isinstance(term, terms.Either):
            yield from term.args
        elif isinstance(term, terms.Reshape | terms.Expand | terms.Cast | terms.Typed):
            yield term.args[0]

    for term in terms.post_order([start], below):
        names.update(_OWN_ROOTS.get(type(term), ()))
        if isinstance(term, Call):
            names.update(map(schemas.name_of, term.forms))
        elif isinstance(term, terms.Item):
            names.add(GETITEM)
        elif isinstance(term, terms.Invoke):
            names.add(None)
        elif isinstance(term, Var) and owner:
            # A local variable reaches the caller through `with`, by any parameter.
            passed[owner].update([term] if term in owner.params else owner.params)
