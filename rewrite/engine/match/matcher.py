"""Every way in which a rule matches at a node, best first."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from rewrite.compiler import terms
from rewrite.compiler.terms import Case, Condition, Kind, Rule, TensorType, Term, Use, Var
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.evaluate import Evaluator
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.functions import truth
from rewrite.engine.graph.normal_form import NormalCall, Step
from rewrite.engine.match import reshapes, siblings
from rewrite.engine.match.equality import same_plain, twins
from rewrite.engine.match.prospects import Context
from rewrite.engine.match.search import DONE, Goals, Outcome, Search, Unbound
from rewrite.ops import traits
from rewrite.ops.schemas import Axis
from rewrite.shapes import simplest
from rewrite.values import Declined, Value, has_family, has_value_type

_UNSET = object()
# Walking along a chain counts towards the limit too, at about its real cost.
_NODES_PER_STEP = 8


@dataclass(eq=False, slots=True)
class Frame:
    """The variables of one use of a pattern. The rule's own frame has no `use`."""

    context: Context
    use: Use | None = None
    caller: Frame | None = None
    subject: Any = None


@dataclass(frozen=True)
class Match:
    rule: Rule
    roots: tuple[Node, ...]
    covered: tuple[Node, ...]
    bindings: Mapping[Var, Any]


class Matcher(Search):
    """One search for one rule. `explain` overrides `miss` to see, or to forgive, mismatches."""

    def __init__(self, rule: Rule, facts: GraphFacts) -> None:
        super().__init__()
        self.rule, self.facts, self.builder = rule, facts, Builder(facts)
        self.top = Frame(facts.prospects.top)
        # The nodes that the search looked at: if none changes, neither does its outcome.
        self.seen: set[Any] = set()
        self.refused = 0  # matches that the driver has declined

    def matches(self, root: Node) -> Iterator[Match]:
        rule, top = self.rule, self.top
        goals: Goals = (Search.retry, True, None, None, DONE)
        goals = (Matcher._defaults, rule.variables, None, top, goals)
        goals = (Search.retry, False, None, None, goals)
        for at in reversed(range(len(rule.outputs))):
            goals = (Matcher._output, at, None if at else root, top, goals)
        for _ in self.solutions(goals):
            roots = tuple(self.bound["root", at] for at in range(len(rule.outputs)))
            if all(node in self.covered for node in roots):
                found = {v: self.bound[top, v] for v in rule.variables if (top, v) in self.bound}
                yield Match(rule, roots, tuple(self.covered), found)

    def miss(self, wanted: Any, found: Any, frame: Frame, rest: Goals | None) -> Goals | None:
        """A term, type or condition does not hold. `rest` is given if the search could go on."""
        return None

    def failed(self, failure: Declined, term: Any, value: Any, frame: Any) -> None:
        if failure.check == "limit":
            self.builder.limit = failure.reason

    def _may_match(self, term: Term, value: Any, frame: Frame) -> bool:
        if self.facts.prospects.may_match(term, frame.context, value):
            return True
        self.seen.add(value)
        return False

    def _goal(self, term: Term, value: Any, frame: Frame, rest: Goals) -> Goals:
        return (_LEAVES.get(type(term), Matcher._shared), term, value, frame, rest)

    def _cover(self, *values: Any) -> None:
        for value in values:
            if type(value) is Node:
                self.covered[value] = None

    def _through_identities(self, value: Any) -> list[Any]:
        chain = self.facts.calls.chain(value, Step.IDENTITY)
        if isinstance(value, Value):
            self.seen.update(chain)
            self.steps += len(chain) // _NODES_PER_STEP
        is_root = type(value) is Node and ("is root", value) in self.bound
        return chain[:1] if is_root and value not in self.covered else chain

    def _output(self, at: int, root: Node | None, frame: Frame, rest: Goals) -> Outcome:
        term = self.rule.outputs[at]
        if root is None and (frame, term) in self.bound:
            root = self.bound[frame, term]
        elif root is None:
            bound = [self.bound.get((frame, part)) for part in terms.walk(term)]
            nearby = siblings.candidates(term, bound, self.covered, self.facts, self.seen)
            first = list(itertools.islice(nearby, siblings.MAX_CANDIDATES))
            if next(nearby, None):
                self.builder.limit = f"only {len(first)} places are tried for a further result"
            return ((Matcher._output, at, node, frame, rest) for node in first)
        if type(root) is not Node or ("is root", root) in self.bound:
            return None
        self.bound["root", at] = self.bound["is root", root] = root
        return self._goal(term, root, frame, rest)

    # Variables and plain values

    def _variable(self, var: Var, value: Any, frame: Frame, rest: Goals) -> Outcome:
        declared = var.declared.type
        if isinstance(declared, str) and isinstance(value, Value):
            value = self.facts.constants.number(value)
            if getattr(self.facts.fakes.tensor(value), "ndim", None) == 0:
                self.builder.note_unread(value)
        known = self.bound.get((frame, var), _UNSET)
        if known is not _UNSET:
            return self._again(var, known, value, frame, rest)
        self.bound[frame, var] = value
        if declared is None or (value is None and var.declared.default is not None):
            return rest
        if isinstance(declared, TensorType):
            # A rule's own `frozen` is checked last, so that the report can name it.
            return self._tensor(declared, value, frame, rest, frame is not self.top)
        return rest if has_value_type(declared, value) else self.miss(var, value, frame, None)

    def _again(self, term: Term, known: Any, value: Any, frame: Frame, rest: Goals) -> Outcome:
        if known is value:
            return rest
        if isinstance(known, Value) and isinstance(value, Value):
            own = twins(self.facts, known, value)
            self._cover(*own or ())
            return self.miss(term, value, frame, rest) if own is None else rest
        same = not isinstance(known, Value) and same_plain(self.facts, known, value)
        return rest if same else self.miss(term, value, frame, rest)

    def _tensor(
        self, declared: TensorType, value: Any, frame: Frame, rest: Goals, frozen: bool = True
    ) -> Outcome:
        fake = self.facts.fakes.tensor(value)
        if fake is None:
            return self.miss(declared, value, frame, None)
        if declared.device:
            rest = self._goal(declared.device, fake.device, frame, rest)
        rest = self._goal(declared.shape, list(map(simplest, fake.shape)), frame, rest)
        if not isinstance(declared.dtype, str):
            rest = self._goal(declared.dtype, fake.dtype, frame, rest)
        elif not has_family(declared.dtype, fake.dtype):
            return self.miss(declared, value, frame, rest)
        if frozen and declared.frozen and not self.facts.constants.is_known(value):
            return self.miss(declared, value, frame, rest)
        return rest

    def _anything(self, term: Term, value: Any, frame: Frame, rest: Goals) -> Outcome:
        return rest

    def _computed(self, term: Term, value: Any, frame: Frame, rest: Goals) -> Outcome:
        wanted = term.value if type(term) is terms.Const else self.evaluate(term, frame)
        if isinstance(wanted, Value):
            return self._again(term, wanted, value, frame, rest)
        return (
            rest if same_plain(self.facts, wanted, value) else self.miss(term, value, frame, rest)
        )

    def _list(self, term: terms.Seq, items: Any, frame: Frame, rest: Goals) -> Outcome:
        stars = sum(type(part) is terms.Star for part in term.args)
        spare = len(items) - (len(term.args) - stars) if isinstance(items, list) else -1
        if spare < 0 or (spare and not stars):
            return self.miss(term, items, frame, None)

        def split(cuts: tuple[int, ...]) -> Goals:
            goals, end = rest, len(items)
            lengths = [b - a for a, b in itertools.pairwise((0, *cuts, spare))]
            for part in reversed(term.args):
                if type(part) is terms.Star:
                    start = end - lengths.pop()
                    goals = self._goal(part.args[0], items[start:end], frame, goals)
                else:
                    start = end - 1
                    goals = self._goal(part, items[start], frame, goals)
                end = start
            return goals

        if stars <= 1:
            return split(())
        return map(split, itertools.combinations_with_replacement(range(spare + 1), stars - 1))

    # Calls

    def _shared(self, term: Term, value: Any, frame: Frame, rest: Goals) -> Outcome:
        """A step that is used twice is matched once."""
        known = self.bound.get((frame, term), _UNSET)
        if known is not _UNSET:
            return self._again(term, known, value, frame, rest)
        self.bound[frame, term] = value
        return _COMPOUNDS[type(term)](self, term, value, frame, rest)

    def _call(self, term: terms.Call, value: Any, frame: Frame, rest: Goals) -> Outcome:
        chain = self._through_identities(value)
        for depth, candidate in enumerate(chain, 1):
            call = self.facts.calls.of(candidate)
            if call and call.op in term.forms:
                self._cover(*chain[:depth])
                return self._arguments(term, call, candidate, frame, rest)
        return self.miss(term, chain[-1], frame, None)

    def _arguments(
        self, term: terms.Call, call: NormalCall, value: Value, frame: Frame, rest: Goals
    ) -> Outcome:
        form, args = term.forms[call.op], call.args
        # Goals run in reverse. Tensors come last, so that a wrong constant costs no search.
        order = sorted([*form.items()][::-1], key=lambda pair: _is_plain(pair[1]))

        def attempt(args: dict[str, Any]) -> Goals | None:
            goals: Goals | None = rest
            for name, wanted in order:
                assert goals is not None
                found = args[name]
                is_set = name == "dim" and call.name in traits.UNORDERED_AXES
                if is_set and type(wanted) is terms.Seq and isinstance(found, list):
                    found = _in_order_of(wanted, found)
                if type(wanted) is not terms.Const:
                    goals = self._goal(wanted, found, frame, goals)
                elif not self._same_constant(wanted.value, found, value):
                    goals = self.miss((term, name), value, frame, goals)
                    if goals is None:
                        break
            return goals

        if call.name in traits.COMMUTES and args.get("alpha", 1) == 1:
            a, b = traits.COMMUTES[call.name]
            if form[a] is not form[b] and args[a] is not args[b]:
                return map(attempt, (args, {**args, a: args[b], b: args[a]}))
        return attempt(args)

    def _same_constant(self, wanted: Any, found: Any, call: Value) -> bool:
        if {type(wanted), type(found)} == {int, float}:
            # On integers `* 1.0` promotes and `* 1` does not.
            operands = map(self.facts.fakes.tensor, call.all_input_nodes)
            if not any(t is not None and t.is_floating_point() for t in operands):
                return False
        return same_plain(self.facts, wanted, found)

    def _item(self, term: terms.Item, value: Any, frame: Frame, rest: Goals) -> Outcome:
        chain = self._through_identities(value)
        if getattr(chain[-1], "target", None) is not operator.getitem:
            return self.miss(term, chain[-1], frame, None)
        self._cover(*chain)
        parent, index = chain[-1].args
        results = self.facts.fakes.of(parent)
        count = len(results) if isinstance(results, list | tuple) else None
        if term.count not in (None, count):
            return self.miss(term, chain[-1], frame, None)
        index = Axis(index, count) if count else index
        return self._goal(term.args[1], index, frame, self._goal(term.args[0], parent, frame, rest))

    def _rearranged(self, term: terms.Compound, value: Any, frame: Frame, rest: Goals) -> Outcome:
        """A reshape, an expand or a cast, each of which may also be no call at all."""
        inner, result = term.args
        fake = self.facts.fakes.tensor(value)
        if fake is None:
            return self.miss(term, value, frame, None)
        if not self._may_match(term, value, frame):
            return None
        if type(term) is terms.Reshape:
            chain, depths = reshapes.chain(value, self.facts)
            self.seen.update(chain)
            self.steps += len(chain) // _NODES_PER_STEP
            if type(inner) in (Var, terms.Expand):
                depths.reverse()  # a variable takes the first value, so that copies are dropped
            else:
                # Anything else sees through identities by itself, except at the root.
                start = len(self._through_identities(value)) == 1
                steps = [None, *map(self._step, chain)]
                depths = [d for d in depths if d <= start or steps[d] is not Step.IDENTITY]
        else:
            chain = self._through_identities(value)
            depths = [0]
            if self._step(chain[-1]) is (Step.CAST if type(term) is terms.Cast else Step.EXPAND):
                chain.append(self._source(chain[-1]))
                depths.insert(0, len(chain) - 1)

        def attempt(depth: int) -> Goals | None:
            if not self._may_match(inner, chain[depth], frame):
                return None
            self.steps += depth // _NODES_PER_STEP
            self._cover(*chain[:depth])
            return self._goal(inner, chain[depth], frame, rest)

        if type(term) is terms.Cast:
            found: Any = fake.dtype
        else:
            found = reshapes.with_wildcards(result, list(map(simplest, fake.shape)))
        return self._goal(result, found, frame, (Matcher._choose, attempt, depths, frame, rest))

    def _choose(self, attempt: Any, options: list[Any], frame: Frame, rest: Goals) -> Outcome:
        return attempt(options[0]) if len(options) == 1 else map(attempt, options)

    def _step(self, value: Any) -> Step | None:
        call = self.facts.calls.of(value)
        return call.step if call else None

    def _source(self, value: Value) -> Any:
        call = self.facts.calls.of(value)
        return call.source if call else None

    def _either(self, term: terms.Either, value: Any, frame: Frame, rest: Goals) -> Outcome:
        options = (option for option in term.args if self._may_match(option, value, frame))
        return (self._goal(option, value, frame, rest) for option in options)

    def _typed(self, term: terms.Typed, value: Any, frame: Frame, rest: Goals) -> Outcome:
        return self._tensor(term.type, value, frame, self._goal(term.args[0], value, frame, rest))

    # Patterns. A case is matched on its own, and then hands its parameters to the caller.

    def _use(self, use: Use, value: Any, caller: Frame, rest: Goals) -> Outcome:
        above: Frame | None = caller
        while above and above.use and above.subject is value:
            if above.use.pattern is use.pattern:
                return None  # left recursion: it would never get further
            above = above.caller
        context, pattern = self.facts.prospects.enter(use, caller.context), use.pattern
        frame = Frame(context, use, caller, value)
        cases = [case for case in pattern.cases if self._may_match(case.body, value, frame)]
        if not cases:
            return None
        for param, arg in sorted(zip(pattern.params, use.args, strict=True), key=_tensors_first):
            rest = (Matcher._hand_over, param, arg, frame, rest)

        def attempt(case: Case) -> Goals:
            finish = (Matcher._finish, case, self.waiting, frame, rest)
            return self._goal(case.body, value, frame, finish)

        goals = (Matcher._choose, attempt, cases, frame, rest)
        return self._tensor(pattern.result, value, frame, goals) if pattern.result else goals

    def _finish(self, case: Case, before: Any, frame: Frame, rest: Goals) -> Outcome:
        if before is not None and self.waiting is not before:
            # Part of the body waits, and may yet bind what would get its default here.
            self.waiting += ((Matcher._finish, case, None, frame),)
            return rest
        self.bound[frame, Case] = case  # for tools that ask which way a match went
        for var, term in reversed(case.bindings):
            rest = (Matcher._assign, var, term, frame, rest)
        if case.condition:
            rest = (Matcher._test, case.condition, None, frame, rest)
        return self._defaults(case.defaulted, None, frame, rest)

    def _defaults(self, variables: tuple[Var, ...], _: None, frame: Frame, rest: Goals) -> Goals:
        for var in variables:
            if var.declared.default:
                self.bound.setdefault((frame, var), var.declared.default.value)
        return rest

    def _test(self, condition: Condition, _: None, frame: Frame, rest: Goals) -> Outcome:
        holds = truth(self.evaluate(condition.test, frame))
        return rest if holds else self.miss(condition, holds, frame, rest)

    def _assign(self, var: Var, term: Term, frame: Frame, rest: Goals) -> Outcome:
        return self._variable(var, self.evaluate(term, frame), frame, rest)

    def _hand_over(self, param: Var, arg: Term, frame: Frame, rest: Goals) -> Outcome:
        assert frame.use and frame.caller
        value = self.bound.get((frame, param), _UNSET)
        if value is not _UNSET:
            return self._goal(arg, value, frame.caller, rest)
        if param in frame.use.pattern.inputs:
            return rest
        raise Unbound

    def evaluate(self, term: Term, frame: Frame) -> Any:
        return Evaluator(self.builder, lambda var: self._read(var, frame)).value(term)

    def _read(self, term: Term, frame: Frame) -> Any:
        """The value of a variable. A parameter that is not bound yet has the caller's."""
        while (value := self.bound.get((frame, term), _UNSET)) is _UNSET:
            if type(term) in (terms.Const, terms.Apply, terms.Seq):
                return self.evaluate(term, frame)
            params = frame.use.pattern.params if frame.use else ()
            if not (frame.use and frame.caller and term in params):
                raise Unbound
            term, frame = frame.use.args[params.index(term)], frame.caller
        return value


def _is_plain(term: Term) -> bool:
    return term.kind not in (Kind.TENSOR, Kind.ANY)


def _tensors_first(pair: tuple[Var, Term]) -> tuple[bool, bool]:
    """The order in which goals are pushed, which is the reverse of that in which they run."""
    return type(pair[1]) in (Var, terms.Const), _is_plain(pair[0])


def _in_order_of(wanted: terms.Seq, axes: list[Any]) -> list[Any]:
    """The order of the axes of a reduction does not matter."""
    written = [part.value for part in wanted.args if type(part) is terms.Const]
    if len(written) == len(axes) and all(axis in written for axis in axes):
        return sorted(axes, key=written.index)
    return axes


_LEAVES: dict[type, Any] = {
    Var: Matcher._variable,
    terms.Const: Matcher._computed,
    terms.Apply: Matcher._computed,
    terms.Anything: Matcher._anything,
    terms.Seq: Matcher._list,
}
_COMPOUNDS: dict[type, Any] = {
    terms.Call: Matcher._call,
    terms.Item: Matcher._item,
    terms.Reshape: Matcher._rearranged,
    terms.Expand: Matcher._rearranged,
    terms.Cast: Matcher._rearranged,
    terms.Either: Matcher._either,
    terms.Typed: Matcher._typed,
    Use: Matcher._use,
}
