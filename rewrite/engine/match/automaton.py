"""All the rules' patterns, compiled into one automaton that reads a graph from its inputs up.

A `Subpattern` is a term without its variables, shapes and conditions: only operators, numbers and
dtypes remain. A node's `State` is the set of the subpatterns that it fits. That follows from its
operator and dtype and the states of its arguments, and the same few combinations recur. So a node
costs one lookup however many rules there are, and rules that use the same pattern share the work.

If a node lacks a term's subpattern, the term cannot match there. If it has it, the matcher decides.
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
from rewrite.compiler.terms import Case, Kind, Rule, TensorType, Term, Use, Var
from rewrite.engine.match import pattern_analysis
from rewrite.ops import traits
from rewrite.ops.schemas import name_of, parameters
from rewrite.ops.views import View

# Nested patterns can give a term exponentially many instances. Later ones ignore their arguments,
# which only leaves more for the matcher to decide.
_MAX_INSTANCES = 10_000


@dataclass(eq=False, slots=True)
class Subpattern:
    implies: list[Subpattern] = field(default_factory=list)
    """The subpatterns of which this one is an alternative."""


State = frozenset[Subpattern]
_Arguments = dict[str, Subpattern]
_Need = tuple[object, _Arguments]
"""An operator or a kind of view, and what it needs of each argument."""


@dataclass(eq=False, slots=True)
class Instance:
    """The subpatterns of a pattern's terms, for one choice of subpatterns for its parameters."""

    subpatterns: dict[Term | Case, Subpattern]
    inner: dict[Use, Instance] = field(default_factory=dict)
    any_case: Subpattern = field(default_factory=Subpattern)


@functools.lru_cache(maxsize=32)
def compiled(rules: tuple[Rule, ...], has_codes: bool = True) -> Automaton:
    """Without `has_codes`, no value fits a case that has just that for its condition."""
    return Automaton(rules, has_codes)


class Automaton:
    """States and transitions are made when a graph first needs them, and kept for later graphs."""

    def __init__(self, rules: Sequence[Rule], has_codes: bool = True) -> None:
        self._rules = sorted(rules, key=lambda rule: rule.stage)
        self._anything, self._plain = Subpattern(), Subpattern()
        # By structure, so that equal terms share one.
        self._subpatterns: dict[Hashable, Subpattern] = {}
        self._numbers: dict[float, Subpattern] = defaultdict(Subpattern)
        # By operator or kind of view: a subpattern, and what it needs of the arguments.
        self._needs: dict[object, list[tuple[Subpattern, _Arguments]]] = defaultdict(list)
        # For a subpattern, that of the values of which some permutation fits it.
        self._unpermuted: dict[Subpattern, Subpattern] = defaultdict(Subpattern)
        self._instances: dict[Hashable, Instance] = {}
        self._unread: list[tuple[terms.Pattern, Instance]] = []
        self._dtypes: dict[torch.dtype, Subpattern] = defaultdict(Subpattern)
        self.calls: dict[Term, list[Subpattern]] = defaultdict(list)
        """Each call in the rules, with its subpattern in each instance."""
        self.top = Instance({})
        self._add([output for rule in rules for output in rule.outputs], self.top)
        for pattern, instance in self._unread:
            for var, (param, is_permuted) in pattern_analysis.sources(pattern).items():
                if sub := instance.subpatterns.get(param):
                    instance.subpatterns[var] = self._unpermuted[sub] if is_permuted else sub
            result = pattern.result.parts if pattern.result else ()
            self._add([*result, *(t for case in pattern.cases for t in case.terms)], instance)
            for case in pattern.cases:
                test = case.condition and case.condition.test
                is_idle = not has_codes and getattr(test, "function", None) == "has_codes"
                sub = Subpattern() if is_idle else self._of_case(case.body, pattern, instance)
                instance.subpatterns[case] = sub
                sub.implies.append(instance.any_case)

        self._implied = functools.cache(lambda f: frozenset(terms.post_order([f], _implies)))
        self._states: dict[State, State] = {}
        self.transition = functools.cache(self._transition)
        self.joined = functools.cache(lambda *states: self._state(itertools.chain(*states)))
        self.viewed = functools.cache(lambda state: self._state(self._views(state)))
        self.rules_at = functools.cache(self._rules_at)
        self.of_type = functools.cache(self._of_type)
        self.of_operators = functools.cache(self._of_operators)
        self.operators = frozenset(op for op in self._needs if isinstance(op, OpOverload))
        self._permutes = [op for op in self.operators if name_of(op) in traits.PERMUTES]
        self.tensor, self.plain = self._state([]), self._state([self._plain])
        self.numbers = {n: self._state([self._plain, sub]) for n, sub in self._numbers.items()}
        self.any_number = self._state([self._plain, *self._numbers.values()])
        of_tensors = *self._dtypes.values(), *self._subpatterns.values()
        self.unknown = self._state([*self.any_number, *of_tensors])

    def _add(self, roots: Sequence[Term], instance: Instance) -> None:
        for term in terms.walk(*roots):
            if term not in instance.subpatterns:
                instance.subpatterns[term] = sub = self._subpattern(term, instance)
                if isinstance(term, terms.Call):
                    self.calls[term].append(sub)

    def _subpattern(self, term: Term, instance: Instance) -> Subpattern:
        """The subpattern of a term whose parts have theirs."""
        inner = [instance.subpatterns[part] for part in term.parts]
        match term:
            case Use():
                instance.inner[term] = self._enter(term, inner)
                return instance.inner[term].any_case
            case terms.Call():
                of = instance.subpatterns.get
                needs = [
                    (op, {name: of(arg, self._anything) for name, arg in args.items()})
                    for op, args in term.forms.items()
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
            case Var(declared=terms.Declaration(TensorType(many=False) as declared, None)):
                if isinstance(declared.dtype, terms.Const):
                    return self._dtypes[declared.dtype.value]
        return self._anything if term.kind in (Kind.TENSOR, Kind.ANY) else self._plain

    def _of_case(self, body: Term, pattern: terms.Pattern, instance: Instance) -> Subpattern:
        """A cast may be no call at all, but a pattern that repeats it then gets no further."""
        if type(body) is terms.Cast and getattr(body.args[0], "pattern", None) is pattern:
            return self._shared([], [(View.CAST, {"self": instance.subpatterns[body.args[0]]})])
        return instance.subpatterns[body]

    def _shared(self, options: list[Subpattern], needs: Sequence[_Need]) -> Subpattern:
        """For a value that fits one of `options`, or is a call that meets one of `needs`."""
        key = *options, *((head, *args.items()) for head, args in needs)
        if key not in self._subpatterns:
            sub = self._subpatterns[key] = Subpattern()
            for option in options:
                option.implies.append(sub)
            for head, args in needs:
                # Any number of reshapes are one, so the source of a reshape needs the same.
                self._needs[head].append((sub, {"self": sub} if head is View.RESHAPE else args))
        return self._subpatterns[key]

    def _enter(self, use: Use, arguments: list[Subpattern]) -> Instance:
        # An argument that grows with each recursion would give instances without end.
        grows = pattern_analysis.recurses(use)
        given: dict[Term | Case, Subpattern] = {
            param: sub
            for param, arg, sub in zip(use.pattern.params, use.args, arguments, strict=True)
            if param.kind in (Kind.TENSOR, Kind.ANY) and sub is not self._anything
            if (type(arg) is Var or not grows) and len(self._instances) < _MAX_INSTANCES
        }
        key = use.pattern, *given.items()
        if key not in self._instances:
            self._instances[key] = Instance(given)
            self._unread.append((use.pattern, self._instances[key]))
        return self._instances[key]

    def _state(self, subpatterns: Iterable[Subpattern]) -> State:
        state = self._implied(self._anything).union(*map(self._implied, subpatterns))
        if state not in self._states:
            views = self._views(state)
            more = {own for sub, own in self._unpermuted.items() if sub in views} - state
            self._states[state] = self._state(state | more) if more else state
        return self._states[state]

    def _views(self, state: State) -> State:
        """All that a permutation or a reshape of a value in this state can fit."""
        found = [sub for op in self._permutes for sub, by in self._needs[op] if by["self"] in state]
        return state.union(*map(self._implied, found))

    def _transition(self, op: Any, view: View | None, own: State, *args: State) -> State:
        """The state of a call, from its arguments' states and what it has by its `own` type."""
        found, source = list(own), next(iter(args), own)
        if view is View.IDENTITY:
            found += source
        if op is operator.getitem:
            return self._state(found + self._met(op, {"self": source}))
        named = {p.name: arg for p, arg in zip(parameters(op), args, strict=True)}
        found += self._met(op, named)
        if pair := traits.commuting_arguments(name_of(op)):
            found += self._met(op, named | {pair[0]: named[pair[1]], pair[1]: named[pair[0]]})
        is_permuted = name_of(op) in traits.PERMUTES  # two of these may cancel
        found += self._met(View.RESHAPE if is_permuted else view, {"self": source})
        return self._state(found)

    def _of_type(self, dtype: torch.dtype, may_be_number: bool) -> State:
        own = [self._dtypes[dtype]] if dtype in self._dtypes else []
        return self._state([*own, *(self.any_number if may_be_number else ())])

    def _of_operators(self, ops: tuple[OpOverload, ...]) -> State:
        """The state of what may be a call of these on anything, or one of its results."""
        calls = self._state(sub for op in ops for sub, _ in self._needs.get(op, ()))
        return self.joined(calls, self.transition(operator.getitem, None, self.tensor, calls))

    def of_terms(self, *calls: Term) -> State:
        return self._state(sub for call in calls for sub in self.calls[call])

    def _met(self, head: object, args: Mapping[str, State]) -> list[Subpattern]:
        return [
            sub
            for sub, needs in self._needs.get(head, ())
            if all(need in args[name] for name, need in needs.items())
        ]

    def _rules_at(self, name: str | None, state: State) -> list[Rule]:
        """The rules that may match at a call of this name, or of any, in the order to try them."""
        found = [rule for rule in self._rules if self.top.subpatterns[rule.outputs[0]] in state]
        return [r for r in found if name is None or pattern_analysis.may_start(r.outputs[0], name)]


_implies = operator.attrgetter("implies")
