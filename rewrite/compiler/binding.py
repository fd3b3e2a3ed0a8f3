"""Check that every variable that is read has been bound, whichever way a match goes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rewrite.compiler import terms
from rewrite.compiler.terms import Apply, Case, Either, Kind, Loop, Pattern, Rule, Term, Use, Var
from rewrite.diagnostics import Diagnostic, Span


def bound_by(*roots: Term) -> frozenset[Var]:
    """The variables that matching these terms always binds."""
    bound: dict[Term, frozenset[Var]] = {}
    for term in terms.walk(*roots):
        parts = [bound[part] for part in _binding_parts(term)]
        if isinstance(term, Either):
            bound[term] = frozenset.intersection(*parts)
        elif isinstance(term, Var):
            # A variable that may be None says nothing certain about the names in its type.
            default = term.declared.default
            bound[term] = frozenset({term}).union(*(() if default else parts))
        else:
            bound[term] = frozenset().union(*parts)
    return frozenset().union(*(bound[root] for root in roots))


def read_by(*roots: Term) -> list[Var]:
    """The variables whose values it takes to compute these terms."""
    found = list(terms.post_order(roots, terms.operands))
    own = {var for term in found if isinstance(term, Loop) for var in term.items}
    return [term for term in found if isinstance(term, Var) and term not in own]


def read_while_matching(*roots: Term) -> list[Var]:
    """The variables in the parts of a match that are computed, such as `prod(B)`."""
    computed = (
        part
        for term in terms.walk(*roots)
        for part in term.parts
        if part not in _binding_parts(term)
    )
    return [var for var in read_by(*computed) if not var.is_item]


def _binding_parts(term: Term) -> Sequence[Term]:
    if isinstance(term, Use):
        pairs = zip(term.pattern.params, term.args, strict=True)
        return [arg for param, arg in pairs if param not in term.pattern.inputs]
    return () if isinstance(term, Apply | Loop) else term.parts


def _bound_in(pattern: Pattern, case: Case) -> frozenset[Var]:
    result = pattern.result.parts if pattern.result else ()
    return bound_by(case.body, *result, *(var for var, _ in case.bindings))


def find_inputs(patterns: Sequence[Pattern]) -> None:
    """Mark the parameters that a caller must supply. Patterns call each other, so repeat."""
    changed = True
    while changed:
        changed = False
        for pattern in patterns:
            always = [_bound_in(pattern, case) for case in pattern.cases]
            inputs = frozenset(
                param
                for param in pattern.params
                if not (param.out or param.declared.default)
                and param.kind not in (Kind.TENSOR, Kind.ANY)
                and any(param not in bound for bound in always)
            )
            changed |= inputs != pattern.inputs
            pattern.inputs = inputs


def needed_in(pattern: Pattern, case: Case) -> list[Var]:
    """The variables that must have a value once a case has matched."""
    computed = [value for _, value in case.bindings]
    computed += [case.condition.test] if case.condition else []
    return [*pattern.params, *read_while_matching(case.body), *read_by(*computed)]


def check_pattern(pattern: Pattern) -> Iterator[Diagnostic]:
    for case in pattern.cases:
        bound = _bound_in(pattern, case) | pattern.inputs
        yield from _unbound(needed_in(pattern, case), bound, "this case", case.span)


def check_rule(rule: Rule) -> Iterator[Diagnostic]:
    computed = [*(condition.test for condition in terms.conditions(rule)), *rule.results]
    needed = [*read_while_matching(*rule.outputs), *read_by(*computed)]
    yield from _unbound(needed, bound_by(*rule.outputs), "the match", None)


def _unbound(
    needed: Iterable[Var], bound: frozenset[Var], where: str, span: Span | None
) -> Iterator[Diagnostic]:
    for var in dict.fromkeys(needed):
        if var not in bound and not var.declared.default:
            message = f"{where} does not always bind `{var.name}`"
            hint = "match it on every path" + ("" if var.implicit else ", or give it a default")
            yield Diagnostic("unbound-variable", message, span or var.span, hint)
