"""All the rules' patterns, compiled into one automaton that reads a graph from its inputs up.

A `Subpattern` is a term with its variables, types and conditions left out: only operators and
numbers remain. A node's `State` is the set of those that it has. That follows from its operator
and the states of its arguments alone, and the same few combinations recur. So a node costs one
lookup however many rules there are, and rules that use the same pattern share the work.

If a node lacks a term's form, the term cannot match there. If it has it, the matcher decides. The
index adds the forms that a node has under its other `readings`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rewrite.compat.operators import OpOverload
from rewrite.compiler import terms
from rewrite.compiler.terms import Kind, Rule, Term, Use, Var
from rewrite.engine.match import pattern_analysis
from rewrite.engine.match.equivalents import reassociation, unary_functions
from rewrite.engine.match.equivalents.decompositions.origins import Candidates
from rewrite.ops import traits
from rewrite.ops.schemas import name_of, parameters
from rewrite.ops.views import View

# Nested patterns can give a term exponentially many contexts. Later ones ignore their arguments,
# which only leaves more for the matcher to decide.
_MAX_CONTEXTS = 10_000
_EINSUM = torch.ops.aten.einsum.default


@dataclass(eq=False, slots=True)
class Subpattern:
    implies: list[Subpattern] = field(default_factory=list)
    """The forms of which this one is an alternative."""


State = frozenset[Subpattern]


@dataclass(eq=False, slots=True)
class Instance:
    """The forms of a pattern's terms, for one choice of forms for its parameters."""

    forms: dict[Term, Subpattern]
    inner: dict[Use, Instance] = field(default_factory=dict)
    whole: Subpattern = field(default_factory=Subpattern)


@functools.lru_cache(maxsize=32)
def compiled(rules: tuple[Rule, ...]) -> Automaton:
    return Automaton(rules)


class Automaton:
    """States and transitions are made when a graph first needs them, and kept for later graphs."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = sorted(rules, key=lambda rule: rule.stage)
        self._anything, self._plain = Subpattern(), Subpattern()
        self._forms: dict[Hashable, Subpattern] = {}  # by structure, so that equal terms share one
        self._numbers: dict[float, Subpattern] = defaultdict(Subpattern)
        # By operator or kind of view: a form, and the forms that it needs of the arguments.
        self._needs: dict[Any, list[tuple[Subpattern, dict[str, Subpattern]]]] = defaultdict(list)
        self._contexts: dict[Hashable, Instance] = {}
        self._unread: list[tuple[terms.Pattern, Instance]] = []
        self.curves: dict[Term, tuple[unary_functions.Formula, Var, list[Subpattern]]] = {}
        """The terms that are fixed functions of one variable, with the forms that each has."""
        self.top = Instance({})
        self._add([output for rule in rules for output in rule.outputs], self.top)
        for pattern, context in self._unread:
            result = pattern.result.parts if pattern.result else ()
            self._add([*result, *(t for case in pattern.cases for t in case.terms)], context)
            for case in pattern.cases:
                context.forms[case.body].implies.append(context.whole)

        self._implied = functools.cache(lambda f: frozenset(terms.post_order([f], _implies)))
        self._states: dict[State, State] = {}
        self.transition = functools.cache(self._transition)
        self.bracketed = functools.cache(self._bracketed)
        self.joined = functools.cache(lambda *states: self._state(itertools.chain(*states)))
        self.like = functools.lru_cache(maxsize=4096)(self._like)
        self.rules_at = functools.cache(self._rules_at)
        self.whole = functools.cache(self._whole)
        self.suspects = Candidates(
            dict.fromkeys(h for h in self._needs if isinstance(h, OpOverload))
        )
        self.tensor, self.plain = self._state([]), self._state([self._plain])
        self.numbers = {n: self._state([self._plain, form]) for n, form in self._numbers.items()}
        self.any_number = self._state([self._plain, *self._numbers.values()])
        self.unknown = self._state([self._plain, *self._numbers.values(), *self._forms.values()])

    def _add(self, roots: Sequence[Term], context: Instance) -> None:
        for term in terms.walk(*roots):
            if term not in context.forms:
                context.forms[term] = form = self._form(term, context)
                if isinstance(term, terms.Call) and (curve := unary_functions.of_term(term)):
                    self.curves.setdefault(term, (*curve, []))[2].append(form)

    def _form(self, term: Term, context: Instance) -> Subpattern:
        """The form of a term whose parts have theirs."""
        inner = [context.forms[part] for part in term.parts]
        match term:
            case Use():
                context.inner[term] = self._enter(term, inner)
                return context.inner[term].whole
            case terms.Call():
                needs = [
                    (op, {name: context.forms.get(arg, self._anything) for name, arg in by.items()})
                    for op, by in term.forms.items()
                ]
                # A step that is used twice may meet a copy in one place, and its source in another.
                return self._shared(inner[:1] if term.op in traits.MAYBE_RESHAPES else [], needs)
            case terms.Item():
                return self._shared([], [(operator.getitem, {"self": inner[0]})])
            case terms.Reshape():
                return self._shared(inner[:1], [(View.RESHAPE, {})])
            case terms.Expand() | terms.Cast():
                view = View.CAST if type(term) is terms.Cast else View.EXPAND
                return self._shared(inner[:1], [(view, {"self": inner[0]})])
            case terms.Either():
                return self._shared(inner, [])
            case terms.Typed() | terms.Each():
                return inner[0]
            case terms.Const() if term.kind is Kind.NUMBER and term.value == term.value:
                return self._numbers[term.value]
        return self._anything if term.kind in (Kind.TENSOR, Kind.ANY) else self._plain

    def _shared(
        self, options: list[Subpattern], needs: list[tuple[Any, dict[str, Subpattern]]]
    ) -> Subpattern:
        """The form of a value that has one of `options`, or is a call that meets one of `needs`."""
        key = *options, *((head, *args.items()) for head, args in needs)
        if key not in self._forms:
            form = self._forms[key] = Subpattern()
            for option in options:
                option.implies.append(form)
            for head, args in needs:
                # Any number of reshapes are one, so the source of a reshape needs the same form.
                self._needs[head].append((form, {"self": form} if head is View.RESHAPE else args))
        return self._forms[key]

    def _enter(self, use: Use, arguments: list[Subpattern]) -> Instance:
        # An argument that grows with each recursion would give contexts without end.
        grows = pattern_analysis.recurses(use)
        given: dict[Term, Subpattern] = {
            param: form
            for param, arg, form in zip(use.pattern.params, use.args, arguments, strict=True)
            if param.kind in (Kind.TENSOR, Kind.ANY) and form is not self._anything
            if (type(arg) is Var or not grows) and len(self._contexts) < _MAX_CONTEXTS
        }
        key = use.pattern, *given.items()
        if key not in self._contexts:
            self._contexts[key] = Instance(given)
            self._unread.append((use.pattern, self._contexts[key]))
        return self._contexts[key]

    def _state(self, forms: Iterable[Subpattern]) -> State:
        state = self._implied(self._anything).union(*map(self._implied, forms))
        return self._states.setdefault(state, state)

    def _transition(self, op: Any, view: View | None, own: State, *args: State) -> State:
        """The state of a call, from its arguments' states. `own` holds forms that it has anyway."""
        found, source = list(own), next(iter(args), own)
        if view is View.IDENTITY:
            found += source
        if op is operator.getitem:
            return self._state(found + self._met(op, {"self": source}))
        named = {p.name: arg for p, arg in zip(parameters(op), args, strict=True)}
        found += self._met(op, named)
        if pair := traits.commuting_arguments(name_of(op)):
            found += self._met(op, named | {pair[0]: named[pair[1]], pair[1]: named[pair[0]]})
        if name_of(op) in traits.MATRIX_PRODUCTS:  # with its axes moved, it is read as an einsum
            found += [form for form, _ in self._needs.get(_EINSUM, ())]
        is_permuted = name_of(op) in traits.PERMUTES  # two of these may cancel
        found += self._met(View.RESHAPE if is_permuted else view, {"self": source})
        return self._state(found)

    def _whole(self, ops: tuple[OpOverload, ...]) -> State:
        """The state of what may be a call of these on anything, or one of its results."""
        calls = self._state(form for op in ops for form, _ in self._needs[op])
        return self.joined(calls, self.transition(operator.getitem, None, self.tensor, calls))

    def _bracketed(
        self, family: reassociation.Family, operands: reassociation.Operands[State]
    ) -> State:
        """The state of a sum or a product, with its brackets anywhere."""
        if len(operands) == 1:
            return operands[0][0]
        states = []
        for op, *sides in reassociation.splits(family, operands):
            left, right = (self.bracketed(family, side) for side in sides)
            alpha = [self.numbers.get(1, self.plain)] * (len(parameters(op)) - 2)
            own = self.any_number if self._plain in left & right else self.tensor
            states.append(self.transition(op, None, own, left, right, *alpha))
        return self.joined(*states)

    def _like(self, formula: unary_functions.Formula, dtype: Any) -> tuple[list[Term], State]:
        """The terms that are the same function, and the state that they give."""
        found = [
            t for t, curve in self.curves.items() if unary_functions.agree(formula, curve[0], dtype)
        ]
        return found, self._state(form for term in found for form in self.curves[term][2])

    def _met(self, head: Any, args: Mapping[str, Any]) -> list[Subpattern]:
        return [
            form
            for form, needs in self._needs.get(head, ())
            if all(need in args[name] for name, need in needs.items())
        ]

    def _rules_at(self, name: str | None, state: State, is_reread: bool) -> list[Rule]:
        """The rules that may match at a call of this name, in the order in which to try them.

        Under another reading, the call may have another name.
        """
        firsts = ((rule, rule.outputs[0]) for rule in self._rules)
        possible = ((r, pattern_analysis.roots(t)) for r, t in firsts if self.top.forms[t] in state)
        return [rule for rule, roots in possible if roots is None or name in roots or is_reread]


_implies = operator.attrgetter("implies")
