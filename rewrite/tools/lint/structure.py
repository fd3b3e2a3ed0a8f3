"""Faults that show in the terms of a checked rule or pattern."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rewrite.compiler import terms, typos
from rewrite.compiler.terms import Apply, Kind, Pattern, Rule, TensorType, Term, Use, Var
from rewrite.diagnostics import Diagnostic
from rewrite.ops import traits


def possible_typos(variables: Iterable[Var]) -> Iterator[Diagnostic]:
    """The compiler has let these pass, because they are used as variables are."""
    for var in variables:
        if var.implicit and (typo := typos.typo(var.name, var.kind)):
            what = var.kind.name.lower()
            message = f"`{var.name}` is a variable, which takes any {what}"
            yield Diagnostic("possible-typo", message, var.span, typo.hint, "warning")


def left_recursion(pattern: Pattern) -> Iterator[Diagnostic]:
    """Cases that come back to their own pattern before they have matched any call."""

    def next_patterns(other: Pattern) -> list[Pattern]:
        return [use.pattern for case in other.cases for use in _outermost_uses(case.body)]

    for case in pattern.cases:
        for use in _outermost_uses(case.body):
            if pattern in terms.post_order([use.pattern], next_patterns):
                message = f"`{pattern.name}` uses itself on the very value that it is matching"
                hint = f"put the recursion inside an operator, as in `relu({pattern.name}(...))`"
                yield Diagnostic("left-recursion", message, use.span, hint)


def _outermost_uses(body: Term) -> list[Use]:
    def same_value(term: Term) -> tuple[Term, ...]:
        return term.args if isinstance(term, terms.Either | terms.Typed) else ()

    return [term for term in terms.post_order([body], same_value) if isinstance(term, Use)]


def unfrozen_folds(rule: Rule) -> Iterator[Diagnostic]:
    computed = list(terms.walk(*rule.results, *(c.test for c in rule.requires)))
    frozen = {arg for term in _calls_of("is_frozen", computed) for arg in term.args}
    frozen.update(var for var in rule.variables if _is_frozen(var))
    for term in terms.walk(*rule.outputs):
        if isinstance(term, Use):
            pairs = zip(term.pattern.params, term.args, strict=True)
            frozen.update(arg for param, arg in pairs if _is_frozen(param))
    for fold in _calls_of("fold", computed):
        for var in terms.post_order(fold.args, _read_by_value):
            is_tensor = isinstance(var, Var) and var.kind in (Kind.TENSOR, Kind.ANY)
            if isinstance(var, Var) and is_tensor and var not in frozen:
                message = f"`fold` needs the values of `{var.name}`, which is not frozen"
                hint = f"declare it as `{var.name}: frozen ...`"
                yield Diagnostic("fold-not-frozen", message, fold.span, hint)


def _calls_of(function: str, among: Iterable[Term]) -> list[Apply]:
    return [term for term in among if isinstance(term, Apply) and term.function == function]


def _is_frozen(var: Var) -> bool:
    return isinstance(var.declared.type, TensorType) and var.declared.type.frozen


def _read_by_value(term: Term) -> tuple[Term, ...]:
    if isinstance(term, terms.Call) and term.op in traits.LIKE:
        return term.args[1:]
    if isinstance(term, Apply) and (term.function.startswith(".") or term.kind is Kind.FLAG):
        return ()
    return () if isinstance(term, Var) else term.parts
