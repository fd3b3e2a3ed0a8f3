"""Match calls, their results, and what statements leave in their arguments."""

from __future__ import annotations

import functools
import operator

from torch.fx import Node

from rewrite.compat.operators import OpOverload
from rewrite.compiler import terms
from rewrite.compiler.terms import Kind, Term
from rewrite.engine.graph import statements
from rewrite.engine.graph.aliases import OUTSIDE
from rewrite.engine.graph.evaluate import from_the_front
from rewrite.engine.graph.normal_form import NormalCall
from rewrite.engine.match import pattern_analysis
from rewrite.engine.match.equality import same_plain
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.search import Goal, Outcome
from rewrite.engine.match.steps.variables import step_once
from rewrite.ops import traits
from rewrite.ops.schemas import Axis
from rewrite.values import Value


@step_once(terms.Call)
def _call(m: Matcher, term: terms.Call, value: object, frame: Frame, rest: Goal) -> Outcome:
    if isinstance(value, list):
        run = statements.run_of_results(m.facts, value)
        if not (run and run.is_all):
            return m.miss(term, value, frame, None)
        m.seen.update(run.nodes)
        m.cover(run.nodes)
        value = run.call
    return m.or_equivalents(_operator, term, m.through_identities(value), frame, rest)


def _operator(
    m: Matcher, term: terms.Call, chain: list[Value], frame: Frame, rest: Goal
) -> Outcome:
    for depth, value in enumerate(chain, 1):
        if (call := m.facts.calls.of(value)) and call.op in term.forms:
            m.cover(chain[:depth])
            return _arguments(m, term, call, value, frame, rest)
    return m.miss(term, chain[-1], frame, None)


def _arguments(
    m: Matcher, term: terms.Call, call: NormalCall, value: Value, frame: Frame, rest: Goal
) -> Outcome:
    def attempt(args: dict[str, object]) -> Goal | None:
        goal: Goal | None = rest
        for name, wanted in _argument_order(term, call.op):
            found = args[name]
            if goal is None or not m.may_match(wanted, found, frame):
                return None
            is_set = name == "dim" and call.name in traits.UNORDERED_AXES
            if is_set and type(wanted) is terms.Seq and isinstance(found, list):
                found = _in_order_of(wanted, found)
            if type(wanted) is not terms.Const:
                goal = m.goal(wanted, found, frame, goal)
            elif not _same_constant(m, wanted.value, found, value):
                goal = m.miss((term, name), value, frame, goal)
        return goal

    if pair := traits.commuting_arguments(call.name, call.args.get("alpha", 1)):
        form, (a, b) = term.forms[call.op], pair
        if form[a] is not form[b] and call.args[a] is not call.args[b]:
            return map(attempt, traits.argument_orders(call.name, call.args))
    return attempt(call.args)


@functools.lru_cache(maxsize=4096)
def _argument_order(call: terms.Call, op: OpOverload) -> list[tuple[str, Term]]:
    """Goals run in the reverse of this order: cheap checks first, since they may save a search."""

    def cost(pair: tuple[str, Term]) -> int:
        return pattern_analysis.height(pair[1]) if pair[1].kind in (Kind.TENSOR, Kind.ANY) else -1

    return sorted(call.forms[op].items(), key=cost)[::-1]


def _in_order_of(wanted: terms.Seq, axes: list[int]) -> list[int]:
    """The order of the axes of a reduction does not matter."""
    written = [part.value for part in wanted.args if type(part) is terms.Const]
    is_permuted = len(written) == len(axes) and all(axis in written for axis in axes)
    return sorted(axes, key=written.index) if is_permuted else axes


def _same_constant(m: Matcher, wanted: object, found: object, call: Value) -> bool:
    if {type(wanted), type(found)} == {int, float}:
        # On integers `* 1.0` promotes and `* 1` does not.
        operands = map(m.facts.fakes.tensor, call.all_input_nodes)
        if not any(t is not None and t.is_floating_point() for t in operands):
            return False
    return same_plain(m.facts, wanted, found)


@step_once(terms.Item)
def _item(m: Matcher, term: terms.Item, value: object, frame: Frame, rest: Goal) -> Outcome:
    return m.or_equivalents(_result, term, m.through_identities(value), frame, rest)


def _result(m: Matcher, term: terms.Item, chain: list[Node], frame: Frame, rest: Goal) -> Outcome:
    if getattr(chain[-1], "target", None) is not operator.getitem:
        return m.miss(term, chain[-1], frame, None)
    m.cover(chain)
    parent, index = chain[-1].all_input_nodes[0], chain[-1].args[1]
    results = m.facts.fakes.of(parent)
    count = len(results) if isinstance(results, list | tuple) else None
    if term.count not in (None, count):
        return m.miss(term, chain[-1], frame, None)
    index = Axis(index, count) if count and isinstance(index, int) else index
    return m.goal(term.args[1], index, frame, m.goal(term.args[0], parent, frame, rest))


@step_once(terms.Some)
def _some(m: Matcher, term: terms.Some, items: object, frame: Frame, rest: Goal) -> Outcome:
    if (run := statements.run_of_results(m.facts, items)) is None:
        return m.miss(term, items, frame, None)
    m.seen.update(run.nodes)
    m.cover(run.nodes)
    rest = m.then(_end, term.args[1], (run.start, 0, run.total), frame, rest)
    rest = m.then(_end, term.args[2], (run.stop, run.total, run.total), frame, rest)
    return m.goal(term.args[0], run.call, frame, rest)


def _end(m: Matcher, bound: Term, end: tuple[int, int, int], frame: Frame, rest: Goal) -> Outcome:
    found, if_open, count = end
    if isinstance(bound, terms.Var | terms.Anything) and bound not in frame.values:
        return m.goal(bound, found, frame, rest)
    wanted = from_the_front(m.evaluator(frame), bound)
    wanted = if_open if wanted is None else slice(wanted, None).indices(count)[0]
    return rest if wanted == found else m.miss(bound, found, frame, None)


@step_once(terms.After)
def _statement(m: Matcher, term: terms.After, value: object, frame: Frame, rest: Goal) -> Outcome:
    """In a graph with writes or without. Their order is checked in `engine/apply/writes.py`."""
    chain, aliases, options = m.through_identities(value), m.facts.aliases, []
    for depth, held in enumerate(chain):
        if type(held) is not Node:
            continue
        parent = held.args[0] if held.target is operator.getitem else held
        writers = sorted(set(aliases.writers(aliases.storages(held) - {OUTSIDE})))
        m.seen.update(writers)
        for call in dict.fromkeys([parent, *writers]):
            if held in statements.holders(m.facts, call, term.slot, with_buffer=True):
                options.append((call, chain[: depth + (call is parent)]))

    def attempt(option: tuple[object, list[Value]]) -> Goal:
        m.cover(option[1])
        return m.goal(term.args[0], option[0], frame, rest)

    return map(attempt, options) if options else m.miss(term, value, frame, None)


@step_once(terms.Updated)
def _updated(m: Matcher, term: terms.Updated, value: object, frame: Frame, rest: Goal) -> Outcome:
    """A functional graph has the scatter. In any other, it is the tensor that a call writes to."""
    storages = m.facts.aliases.storages(value) if isinstance(value, Node) else frozenset()
    writers = sorted(set(m.facts.aliases.writers(storages - {OUTSIDE})))
    m.seen.update(writers)

    def attempt(call: Node | None) -> Goal:
        if call is None:
            return m.goal(term.args[0], value, frame, rest)
        return m.goal(term.before, value, frame, m.goal(term.statement, call, frame, rest))

    return map(attempt, [None, *writers])
