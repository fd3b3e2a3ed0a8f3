"""Rules for 8-bit tensors, which most graphs do not have.

The automaton leaves types out. Without this, a rule for quantised weights would be tried, in every
reading, at each ordinary layer.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import torch

from rewrite.compiler import terms
from rewrite.compiler.terms import Kind, Pattern, Rule, TensorType, Term, Var

Need = frozenset[torch.dtype] | None
"""A match has a tensor of one of these dtypes. None says nothing."""

_STRUCTURE = (
    terms.Call,
    terms.Seq,
    terms.Item,
    terms.Typed,
    terms.Reshape,
    terms.Expand,
    terms.Cast,
)


def is_narrow(dtype: torch.dtype) -> bool:
    """No call of ATen's gives such a tensor unless it is given one, or is asked for it."""
    return dtype.itemsize == 1 and dtype is not torch.bool


@functools.lru_cache(maxsize=4096)
def need_of(rule: Rule) -> Need:
    return _first(_Search().need(output, {}) for output in rule.outputs)


class _Search:
    def __init__(self) -> None:
        self._known: dict[object, Need] = {}

    def need(self, term: Term, given: Mapping[Term, Need]) -> Need:
        key = term, *given.values()
        if key not in self._known:
            self._known[key] = None  # for a pattern that uses itself
            self._known[key] = self._of(term, given)
        return self._known[key]

    def _of(self, term: Term, given: Mapping[Term, Need]) -> Need:
        if isinstance(term, Var):
            return None if term.declared.default else given.get(term) or _declared(term)
        if isinstance(term, terms.Either):
            return _any([self.need(arg, given) for arg in term.args])
        if isinstance(term, terms.Use):
            passed = [self.need(arg, given) for arg in term.args]
            return self._of_cases(term.pattern, dict(zip(term.pattern.params, passed, strict=True)))
        if isinstance(term, _STRUCTURE):
            return _first(self.need(arg, given) for arg in term.args)
        return None

    def _of_cases(self, pattern: Pattern, given: Mapping[Term, Need]) -> Need:
        needs = []
        for case in pattern.cases:
            # The caller matches what a `with` clause builds, as if it were in the graph.
            built = (given.get(var) for var, value in case.bindings if _keeps_dtypes(value))
            needs.append(_first([self.need(case.body, given), *built]))
        return _any(needs)


def _declared(var: Var) -> Need:
    kind = var.declared.type
    if isinstance(kind, TensorType) and not kind.many and isinstance(kind.dtype, terms.Const):
        return frozenset([kind.dtype.value]) if is_narrow(kind.dtype.value) else None
    return None


def _keeps_dtypes(term: Term) -> bool:
    """Whether all that it makes has the dtypes of the tensors that it is made from."""
    if isinstance(term, terms.Call) and not term.op.startswith("aten."):
        return False
    inner = term.args if isinstance(term, terms.Compound) else ()
    return term.kind is not Kind.DTYPE and all(map(_keeps_dtypes, inner))


def _first(needs: Iterable[Need]) -> Need:
    return next(filter(None, needs), None)


def _any(needs: list[Need]) -> Need:
    return frozenset().union(*filter(None, needs)) if needs and all(needs) else None
