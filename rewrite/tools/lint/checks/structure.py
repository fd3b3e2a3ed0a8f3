"""Faults that show in the terms of a checked rule or pattern."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rewrite.compiler import terms, typos
from rewrite.compiler.canonical import texts
from rewrite.compiler.elaboration.expressions import holds_tensors
from rewrite.compiler.ruleset import by_match, name_clashes
from rewrite.compiler.terms import Apply, Kind, Pattern, Rule, TensorType, Term, Use, Var
from rewrite.diagnostics import Diagnostic, short_place
from rewrite.ops import traits
from rewrite.patterns.loader import LIBRARY
from rewrite.tools.lint.codes import RuleOrder, check


@check(Rule | Pattern, "possible-typo")
def possible_typos(owner: Rule | Pattern) -> Iterator[Diagnostic]:
    """The compiler has let these pass, because they are used as variables are."""
    for var in owner.variables:
        if var.implicit and (typo := typos.typo(var.name, var.kind)):
            what = var.kind.name.lower()
            message = f"`{var.name}` is a variable, which takes any {what}"
            yield Diagnostic("possible-typo", message, var.span, typo.hint, "warning")


@check(Pattern, "left-recursion")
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


@check(RuleOrder, "duplicate-rule", "conflict")
def duplicates(order: RuleOrder) -> Iterator[Diagnostic]:
    groups = by_match(order.together)
    kept = (group[0] for group in groups)  # the library's own files may be among those checked
    yield from name_clashes(
        r for r in kept if Path(r.span.source.name).resolve().parent != LIBRARY.resolve()
    )
    for first, *others in groups:
        other = f"`{first.name}` ({short_place(first.span)})"
        for rule in others:
            if texts(first) == texts(rule):
                message = f"`{rule.name}` says the same as {other}"
                yield Diagnostic("duplicate-rule", message, rule.span, "remove it", "warning")
            else:
                message = f"`{rule.name}` matches the same as {other}, but replaces it differently"
                yield Diagnostic("conflict", message, rule.span, "keep one, or add a condition")


def _outermost_uses(body: Term) -> list[Use]:
    def same_value(term: Term) -> tuple[Term, ...]:
        return term.args if isinstance(term, terms.Either | terms.Typed) else ()

    return [term for term in terms.post_order([body], same_value) if isinstance(term, Use)]


@check(Rule, "fold-not-frozen")
def unfrozen_folds(rule: Rule) -> Iterator[Diagnostic]:
    computed = list(terms.walk(*rule.results, *(c.test for c in rule.requires)))
    frozen = {arg for term in terms.calls_of("is_frozen", computed) for arg in term.args}
    frozen.update(var for var in rule.variables if _is_frozen(var))
    for loop in (term for term in computed if isinstance(term, terms.Loop)):
        frozen.update(loop.items)  # what they run over is looked at in its turn
    for term in terms.walk(*rule.outputs):
        if isinstance(term, Use):
            pairs = zip(term.pattern.params, term.args, strict=True)
            frozen.update(arg for param, arg in pairs if _is_frozen(param))
    for fold in terms.calls_of("fold", computed):
        for var in terms.post_order(fold.args, _read_by_value):
            if not isinstance(var, Var) or var in frozen:
                continue
            if var.kind in (Kind.TENSOR, Kind.ANY) or holds_tensors(var):
                message = f"`fold` needs the values of `{var.name}`, which is not frozen"
                hint = f"declare it as `{var.name}: frozen ...`"
                yield Diagnostic("fold-not-frozen", message, fold.span, hint)


def _is_frozen(var: Var) -> bool:
    return isinstance(var.declared.type, TensorType) and var.declared.type.frozen


def _read_by_value(term: Term) -> tuple[Term, ...]:
    if term.kind is Kind.NUMBER:
        return ()
    if isinstance(term, terms.Call) and term.op in traits.IGNORES_VALUES:
        return term.args[1:]
    if isinstance(term, terms.Loop):
        read = set(terms.post_order(term.args[:1], _read_by_value))
        pairs = zip(term.items, term.args[2:], strict=True)
        return term.args[0], *(source for item, source in pairs if item in read)
    if isinstance(term, Apply) and (term.function.startswith(".") or term.kind is Kind.FLAG):
        return ()
    return terms.operands(term)
