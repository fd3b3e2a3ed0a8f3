"""Match variables, calls, statements, views and patterns."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from rewrite.compat.operators import OpOverload
from rewrite.compiler import terms
from rewrite.compiler.builtins.operators import truth
from rewrite.compiler.builtins.types import DTYPE_FAMILIES, VALUE_TYPES
from rewrite.compiler.terms import Case, Condition, Kind, Rule, TensorType, Term, Use, Var
from rewrite.engine.graph import statements
from rewrite.engine.graph.aliases import OUTSIDE
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.evaluate import Evaluator, Unbound
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match.automaton import Instance
from rewrite.engine.match.equality import duplicate_calls, same_plain
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.index import Index
from rewrite.engine.match.search import DONE, EVERY_CHOICE, Goal, Outcome, Search
from rewrite.engine.match.steps import reshapes
from rewrite.ops import traits
from rewrite.ops.schemas import Axis
from rewrite.ops.shapes import simplest
from rewrite.ops.views import View
from rewrite.values import Declined, Value

# Walking along a chain counts towards the limit too, at about its real cost.
_NODES_PER_STEP = 8
_TENSORS = (Kind.TENSOR, Kind.ANY)

Taken = tuple[terms.Pattern | terms.Either, int]


class Basic(Search):
    def __init__(self, rule: Rule, index: Index) -> None:
        super().__init__()
        self.rule, self.index, self.facts = rule, index, index.facts
        self.builder, self.top = Builder(self.facts), Frame(context=index.automaton.top)
        self.roots: dict[Node, None] = {}
        self.covered: dict[Node, None] = {}
        self._path: dict[tuple[Frame, Term], Taken] = {}
        # The nodes that the search looked at: if none changes, neither does its outcome.
        self.seen: set[Any] = set()
        self.refused = 0  # matches that the driver has declined

    def miss(self, wanted: Any, found: Any, frame: Frame, rest: Goal | None) -> Goal | None:
        """A term, type or condition does not hold. `rest` is given if the search could go on."""
        return None

    def failed(self, failure: Declined) -> None:
        if failure.check == "limit":
            self.builder.limit = failure.reason

    def may_match(self, term: Term, value: Any, frame: Frame) -> bool:
        form = frame.context.forms.get(term)
        if form is None or form in self.index.state(value):
            return True
        if type(value) is Node:
            self.seen.add(value)
        return False

    def goal(self, term: Term, value: Any, frame: Frame, rest: Goal) -> Goal:
        if isinstance(term, Var):
            return Goal(self._variable, term, value, frame, rest, self.cause)
        if type(term) is terms.Anything:
            return rest
        return self.then(self._term, term, value, frame, rest)

    def _cover(self, *values: Any) -> None:
        for value in values:
            if type(value) is Node:
                self.record(self.covered, value, None)

    def through_identities(self, value: Any) -> list[Any]:
        """A value, and those of which it is only a copy. A root must be matched itself."""
        chain = self.facts.calls.chain(value, View.IDENTITY)
        if isinstance(value, Value):
            self.seen.update(chain)
            self.steps += len(chain) // _NODES_PER_STEP
        is_root = type(value) is Node and value in self.roots
        return chain[:1] if is_root and value not in self.covered else chain

    # Variables and plain values

    def _variable(self, var: Var, value: Any, frame: Frame, rest: Goal) -> Outcome:
        declared = var.declared.type
        if isinstance(declared, str) and isinstance(value, Value):
            value = self.facts.constants.number(value)
            if getattr(self.facts.fakes.tensor(value), "ndim", None) == 0:
                self.builder.read(value)  # so that a limit on reading it is reported
        if var in frame.values:
            return self._again(var, self.bound(var, frame), value, frame, rest)
        self.bind(var, value, frame)
        if declared is None or (value is None and var.declared.default is not None):
            return rest
        if isinstance(declared, TensorType):
            # A rule's own `frozen` is checked last, so that the report can name it.
            if not declared.many:
                return self._tensor(declared, value, frame, rest, frame is not self.top)
            if not isinstance(value, list):
                return self.miss(var, value, frame, None)
            goal: Any = rest
            for item in reversed(value):
                if goal and (item is not None or var.declared.default is None):
                    goal = self._tensor(declared, item, frame, goal, frame is not self.top)
            return goal
        return rest if VALUE_TYPES[declared].accepts(value) else self.miss(var, value, frame, None)

    def _again(self, term: Term, known: Any, value: Any, frame: Frame, rest: Goal) -> Outcome:
        if known is value:
            return rest
        if isinstance(known, Value) and isinstance(value, Value):
            own = duplicate_calls(self.facts, known, value)
            self._cover(*own or ())
            return self.miss(term, value, frame, rest) if own is None else rest
        same = not isinstance(known, Value) and same_plain(self.facts, known, value)
        return rest if same else self.miss(term, value, frame, rest)

    def _tensor(
        self, declared: TensorType, value: Any, frame: Frame, rest: Goal, frozen: bool = True
    ) -> Outcome:
        fake = self.facts.fakes.tensor(value)
        if fake is None:
            return self.miss(declared, value, frame, None)
        if declared.device:
            rest = self.goal(declared.device, fake.device, frame, rest)
        rest = self.goal(declared.shape, list(map(simplest, fake.shape)), frame, rest)
        if not isinstance(declared.dtype, str):
            rest = self.goal(declared.dtype, fake.dtype, frame, rest)
        elif not DTYPE_FAMILIES[declared.dtype](fake.dtype):
            return self.miss(declared, value, frame, rest)
        if frozen and declared.frozen and not self.facts.constants.is_known(value):
            return self.miss(declared, value, frame, rest)
        return rest

    def _computed(self, term: Term, value: Any, frame: Frame, rest: Goal) -> Outcome:
        wanted = term.value if type(term) is terms.Const else self._evaluate(term, frame)
        if isinstance(wanted, Value):
            return self._again(term, wanted, value, frame, rest)
        same = same_plain(self.facts, wanted, value)
        return rest if same else self.miss(term, value, frame, rest)

    def _list(self, term: terms.Seq, items: Any, frame: Frame, rest: Goal) -> Outcome:
        stars = sum(type(part) is terms.Star for part in term.args)
        spare = len(items) - (len(term.args) - stars) if isinstance(items, list) else -1
        if spare < 0 or (spare and not stars):
            return self.miss(term, items, frame, None)

        def split(cuts: tuple[int, ...]) -> Goal:
            goals, end = rest, len(items)
            lengths = [b - a for a, b in itertools.pairwise((0, *cuts, spare))]
            for part in reversed(term.args):
                if type(part) is terms.Star:
                    start = end - lengths.pop()
                    goals = self.goal(part.args[0], items[start:end], frame, goals)
                else:
                    start = end - 1
                    goals = self.goal(part, items[start], frame, goals)
                end = start
            return goals

        if stars <= 1:
            return split(())
        return map(split, itertools.combinations_with_replacement(range(spare + 1), stars - 1))

    # Calls

    def _term(self, term: Term, value: Any, frame: Frame, rest: Goal) -> Outcome:
        if isinstance(term, terms.Seq):
            return self._list(term, value, frame, rest)
        if isinstance(term, terms.Const | terms.Apply | terms.Loop):
            return self._computed(term, value, frame, rest)
        if term in frame.values:  # a step that is used twice is matched once
            return self._again(term, self.bound(term, frame), value, frame, rest)
        self.bind(term, value, frame)
        match term:
            case Use():
                return self._use(term, value, frame, rest)
            case terms.Call():
                return self._call(term, value, frame, rest)
            case terms.Reshape() | terms.Expand() | terms.Cast():
                return self._rearranged(term, value, frame, rest)
            case terms.Item():
                return self._item(term, value, frame, rest)
            case terms.After():
                return self._statement(term, value, frame, rest)
            case terms.Either():
                return self._either(term, value, frame, rest)
            case terms.Typed():
                rest = self.goal(term.args[0], value, frame, rest)
                return self._tensor(term.type, value, frame, rest)
        return self._compound(term, value, frame, rest)

    def _compound(self, term: Term, value: Any, frame: Frame, rest: Goal) -> Outcome:
        raise TypeError(f"the matcher has no step for {term!r}")

    def _call(self, term: terms.Call, value: Any, frame: Frame, rest: Goal) -> Outcome:
        chain = self.through_identities(value)
        for depth, candidate in enumerate(chain, 1):
            call = self.facts.calls.of(candidate)
            if call and call.op in term.forms:
                self._cover(*chain[:depth])
                return self._arguments(term, call, candidate, frame, rest)
        return self.miss(term, chain[-1], frame, None)

    def _arguments(
        self, term: terms.Call, call: NormalCall, value: Value, frame: Frame, rest: Goal
    ) -> Outcome:
        form = term.forms[call.op]

        def attempt(args: dict[str, Any]) -> Goal | None:
            goal: Goal | None = rest
            for name, wanted in _argument_order(term, call.op):
                found = args[name]
                if goal is None or not self.may_match(wanted, found, frame):
                    return None
                is_set = name == "dim" and call.name in traits.UNORDERED_AXES
                if is_set and type(wanted) is terms.Seq and isinstance(found, list):
                    found = _in_order_of(wanted, found)
                if type(wanted) is not terms.Const:
                    goal = self.goal(wanted, found, frame, goal)
                elif not self._same_constant(wanted.value, found, value):
                    goal = self.miss((term, name), value, frame, goal)
            return goal

        if pair := traits.commuting_arguments(call.name, call.args.get("alpha", 1)):
            a, b = pair
            if form[a] is not form[b] and call.args[a] is not call.args[b]:
                return map(attempt, traits.argument_orders(call.name, call.args))
        return attempt(call.args)

    def _same_constant(self, wanted: Any, found: Any, call: Value) -> bool:
        if {type(wanted), type(found)} == {int, float}:
            # On integers `* 1.0` promotes and `* 1` does not.
            operands = map(self.facts.fakes.tensor, call.all_input_nodes)
            if not any(t is not None and t.is_floating_point() for t in operands):
                return False
        return same_plain(self.facts, wanted, found)

    def _item(self, term: terms.Item, value: Any, frame: Frame, rest: Goal) -> Outcome:
        chain = self.through_identities(value)
        if getattr(chain[-1], "target", None) is not operator.getitem:
            return self.miss(term, chain[-1], frame, None)
        self._cover(*chain)
        parent, index = chain[-1].args
        results = self.facts.fakes.of(parent)
        count = len(results) if isinstance(results, list | tuple) else None
        if term.count not in (None, count):
            return self.miss(term, chain[-1], frame, None)
        index = Axis(index, count) if count else index
        return self.goal(term.args[1], index, frame, self.goal(term.args[0], parent, frame, rest))

    def _statement(self, term: terms.After, value: Any, frame: Frame, rest: Goal) -> Outcome:
        """What a statement leaves in its arguments, in a graph with writes or without.

        The order of the writes and reads is not checked here, but in `engine/apply/writes.py`.
        """
        chain, aliases, options = self.through_identities(value), self.facts.aliases, []
        for depth, held in enumerate(chain):
            if type(held) is not Node:
                continue
            parent = held.args[0] if held.target is operator.getitem else held
            writers = sorted(set(aliases.writers(aliases.storages(held) - {OUTSIDE})))
            self.seen.update(writers)
            for call in dict.fromkeys([parent, *writers]):
                if held in statements.holders(self.facts, call, term.slot, with_buffer=True):
                    options.append((call, chain[: depth + (call is parent)]))

        def attempt(option: tuple[Any, list[Any]]) -> Goal:
            self._cover(*option[1])
            return self.goal(term.args[0], option[0], frame, rest)

        return map(attempt, options) if options else self.miss(term, value, frame, None)

    def _rearranged(self, term: terms.Compound, value: Any, frame: Frame, rest: Goal) -> Outcome:
        """A reshape, an expand or a cast, each of which may also be no call at all."""
        inner, result = term.args
        fake = self.facts.fakes.tensor(value)
        if fake is None:
            return self.miss(term, value, frame, None)
        if not self.may_match(term, value, frame):
            return None
        if type(term) is terms.Reshape:
            chain, depths = reshapes.chain(value, self.facts)
            self.seen.update(chain)
            self.steps += len(chain) // _NODES_PER_STEP
            if type(inner) in (Var, terms.Expand):
                depths.reverse()  # a variable takes the first value, so that copies are dropped
            else:
                # Anything else sees through identities by itself, except at the root.
                start = len(self.through_identities(value)) == 1
                views = [None, *map(self.facts.calls.view, chain)]
                depths = [d for d in depths if d <= start or views[d] is not View.IDENTITY]
        else:
            chain = self.through_identities(value)
            depths = [0]
            view = View.CAST if type(term) is terms.Cast else View.EXPAND
            if self.facts.calls.view(chain[-1]) is view:
                chain.append(self.facts.calls.source(chain[-1]))
                depths.insert(0, len(chain) - 1)

        def attempt(depth: int) -> Goal | None:
            if not self.may_match(inner, chain[depth], frame):
                return None
            self.steps += depth // _NODES_PER_STEP
            self._cover(*chain[:depth])
            return self.goal(inner, chain[depth], frame, rest)

        if type(term) is terms.Cast:
            found: Any = fake.dtype
        else:
            found = reshapes.with_wildcards(result, list(map(simplest, fake.shape)))
        choice = self.then(self._choose, attempt, depths, frame, rest)
        return self.goal(result, found, frame, choice)

    def _choose(
        self, attempt: Callable[[int], Goal | None], options: list[int], frame: Frame, rest: Goal
    ) -> Outcome:
        return attempt(options[0]) if len(options) == 1 else map(attempt, options)

    def _either(self, term: terms.Either, value: Any, frame: Frame, rest: Goal) -> Outcome:
        def attempt(at: int) -> Goal:
            self.record(self._path, (frame, term), (term, at))
            return self.goal(term.args[at], value, frame, rest)

        options = [at for at, arg in enumerate(term.args) if self.may_match(arg, value, frame)]
        return self._choose(attempt, options, frame, rest)

    # Patterns. A case is matched on its own, and then hands its parameters to the caller.

    def _use(self, use: Use, value: Any, caller: Frame, rest: Goal) -> Outcome:
        above: Frame | None = caller
        while above and above.use and above.subject is value:
            if above.use.pattern is use.pattern:
                return None  # left recursion: it would never get further
            above = above.caller
        context = caller.context.inner.get(use.like or use) or Instance({})
        frame, pattern = Frame(use, caller, context, value), use.pattern
        cases = [
            n for n, case in enumerate(pattern.cases) if self.may_match(case.body, value, frame)
        ]
        if not cases:
            return None
        for param, arg in _hand_over_order(use):
            rest = self.then(self._hand_over, param, arg, frame, rest)

        def attempt(at: int) -> Goal:
            self.record(self._path, (frame, use), (pattern, at))
            finish = self.then(self._finish, pattern.cases[at], self.waiting, frame, rest)
            return self.goal(pattern.cases[at].body, value, frame, finish)

        if pattern.result is None:
            return self._choose(attempt, cases, frame, rest)
        goal = self.then(self._choose, attempt, cases, frame, rest)
        return self._tensor(pattern.result, value, frame, goal)

    def _finish(self, case: Case, before: object, frame: Frame, rest: Goal) -> Outcome:
        if before is not None and self.waiting is not before:
            # Part of the body waits, and may yet bind what would get its default here.
            self.waiting += (self.then(self._finish, case, None, frame, DONE),)
            return rest
        for var, term in reversed(case.bindings):
            rest = self.then(self._assign, var, term, frame, rest)
        if case.condition:
            rest = self.then(self._test, case.condition, None, frame, rest)
        return self._defaults(case.defaulted, None, frame, rest)

    def _defaults(self, variables: tuple[Var, ...], _: None, frame: Frame, rest: Goal) -> Goal:
        self.cause = EVERY_CHOICE  # any other choice might have bound the variable
        for var in variables:
            if var.declared.default and var not in frame.values:
                self.bind(var, var.declared.default.value, frame)
        return rest

    def _test(self, condition: Condition, _: None, frame: Frame, rest: Goal) -> Outcome:
        holds = truth(self._evaluate(condition.test, frame))
        return rest if holds else self.miss(condition, holds, frame, rest)

    def _assign(self, var: Var, term: Term, frame: Frame, rest: Goal) -> Outcome:
        return self._variable(var, self._evaluate(term, frame), frame, rest)

    def _hand_over(self, param: Var, arg: Term, frame: Frame, rest: Goal) -> Outcome:
        assert frame.use and frame.caller
        if param in frame.values:
            return self.goal(arg, self.bound(param, frame), frame.caller, rest)
        if param in frame.use.pattern.inputs:
            return rest
        raise Unbound

    def ask(self, use: Use, value: Any, given: list[Any]) -> bool:
        """Whether a value matches a fragment, in a search of its own. A None in `given` is open."""
        raise NotImplementedError

    def _evaluate(self, term: Term, frame: Frame) -> Any:
        return self._evaluator(frame).value(term)

    def _evaluator(self, frame: Frame) -> Evaluator:
        def read(var: Term) -> Any:
            source, home = frame.resolve(var)
            return (self.bound if source in home.values else self._evaluate)(source, home)

        return Evaluator(self.builder, read, self.ask)


# Goals run in the reverse of these two orders: cheap checks first, so that they can save a search.


@functools.lru_cache(maxsize=4096)
def _argument_order(call: terms.Call, op: OpOverload) -> list[tuple[str, Term]]:
    return sorted([*call.forms[op].items()][::-1], key=lambda pair: pair[1].kind not in _TENSORS)


@functools.lru_cache(maxsize=4096)
def _hand_over_order(use: Use) -> list[tuple[Var, Term]]:
    pairs = zip(use.pattern.params, use.args, strict=True)
    return sorted(
        pairs, key=lambda p: (type(p[1]) in (Var, terms.Const), p[0].kind not in _TENSORS)
    )


def _in_order_of(wanted: terms.Seq, axes: list[Any]) -> list[Any]:
    """The order of the axes of a reduction does not matter."""
    written = [part.value for part in wanted.args if type(part) is terms.Const]
    if len(written) == len(axes) and all(axis in written for axis in axes):
        return sorted(axes, key=written.index)
    return axes
