"""Variables that a match binds to axes, and conditions that count one from both ends at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rewrite.compiler import binding, terms
from rewrite.compiler.builtins.operators import COMPARISONS
from rewrite.compiler.terms import Apply, Condition, Const, Kind, Seq, Term, Use, Var
from rewrite.diagnostics import Diagnostic
from rewrite.ops import schemas


def axis_variables(*roots: Term) -> frozenset[Term]:
    """The variables that stand where an operator takes an axis, here or inside a pattern."""
    found: set[Term] = set()
    passed: list[tuple[Var, Term]] = []
    for term in terms.walk_with_patterns(*roots):
        if isinstance(term, terms.Call):
            for op, form in term.forms.items():
                for axis in (form[p.name] for p in schemas.parameters(op) if p.is_axis):
                    found.update(axis.args if isinstance(axis, Seq) else [axis])
        elif isinstance(term, terms.Item):
            found.add(term.args[1])
        elif isinstance(term, Use):
            passed += zip(term.pattern.params, term.args, strict=True)
    while more := {arg for param, arg in passed if param in found and arg not in found}:
        found |= more
    return frozenset(term for term in found if isinstance(term, Var) and term.kind is not Kind.LIST)


def asks_for_sign(test: Term) -> bool:
    """Whether a test is `d < 0` or `d >= 0`, which rules write to count an axis from the front."""
    at = {"<": 1, ">=": 1, ">": 0, "<=": 0}.get(test.function) if isinstance(test, Apply) else None
    zero = None if at is None else test.parts[at]
    return isinstance(zero, Const) and zero.value == 0


def check_conditions(conditions: Sequence[Condition], *matched: Term) -> Iterator[Diagnostic]:
    """`d == 1` names an axis from the front, so `d + 1 == 2` beside it would be a surprise."""
    tests = [test for condition in conditions for test in terms.conjuncts(condition.test)]
    named = {var for test in tests if (var := _named_from_the_front(test))}
    for var in named & axis_variables(*matched) if named else ():
        for test in terms.walk(*tests):
            if _computes_with(test, var):
                message = f"the axis `{var.name}` is counted from the front, and here from the end"
                hint = "in arithmetic an axis is negative; compare the axis itself"
                yield Diagnostic("ambiguous-axis", message, test.span, hint)


def _named_from_the_front(test: Term) -> Var | None:
    if not isinstance(test, Apply) or test.function not in ("==", "in"):
        return None
    var, other = sorted(test.args, key=lambda term: not isinstance(term, Var))
    numbers = other.args if isinstance(other, Seq) else [other]
    is_named = any(isinstance(n, Const) and n.kind is Kind.NUMBER and n.value >= 0 for n in numbers)
    return var if isinstance(var, Var) and is_named else None


def _computes_with(test: Term, var: Var) -> bool:
    """Whether a comparison is about nothing but the negative number that an axis is."""
    if not isinstance(test, Apply) or test.function not in (*COMPARISONS, "in", "not in"):
        return False
    if binding.read_by(test) != [var]:
        return False
    steps = (term for term in terms.walk(*test.args) if isinstance(term, Apply))
    return asks_for_sign(test) or any(var in s.args and s.function != "[]" for s in steps)
