"""Match variables, types, plain values, and steps that a rule uses twice."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from rewrite.compiler import terms
from rewrite.compiler.builtins.types import DTYPE_FAMILIES, VALUE_TYPES
from rewrite.compiler.terms import TensorType, Term, Var
from rewrite.engine.graph import statements
from rewrite.engine.match.equality import duplicate_calls, same_plain
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Matcher, Step, step
from rewrite.engine.match.search import Goal, Outcome
from rewrite.values import Value


def step_once(*kinds: type) -> Callable[[Step], Step]:
    """Register a step for terms that stand for one value, however often a rule uses them."""

    def register(take: Step) -> Step:
        @step(*kinds)
        def once(m: Matcher, term: Term, value: object, frame: Frame, rest: Goal) -> Outcome:
            if term in frame.values:
                return again(m, term, m.bound(term, frame), value, frame, rest)
            m.bind(term, value, frame)
            return take(m, term, value, frame, rest)

        return take

    return register


def again(
    m: Matcher, term: Term, known: object, value: object, frame: Frame, rest: Goal
) -> Goal | None:
    if known is value:
        return rest
    if isinstance(known, Value) and isinstance(value, Value):
        own = duplicate_calls(m.facts, known, value)
        m.cover(own or ())
        return m.miss(term, value, frame, rest) if own is None else rest
    if isinstance(term, terms.Call) and isinstance(known, list) != isinstance(value, list):
        items, call = (known, value) if isinstance(known, list) else (value, known)
        run = statements.run_of_results(m.facts, items)
        if not (run and run.call is call and run.is_all):
            return m.miss(term, value, frame, None)
        m.cover(run.nodes)
        return rest
    same = not isinstance(known, Value) and same_plain(m.facts, known, value)
    return rest if same else m.miss(term, value, frame, rest)


@step_once(terms.Matched)
def matched(m: Matcher, term: Term, value: object, frame: Frame, rest: Goal) -> Goal:
    """A step of the match, which `matches` is given. If the match lacks it, anything will do."""
    return rest


@step(Var)
def variable(m: Matcher, var: Var, value: object, frame: Frame, rest: Goal) -> Goal | None:
    declared, default = var.declared.type, var.declared.default
    if isinstance(declared, str) and isinstance(value, Value):
        value = m.facts.constants.number(value)
        if getattr(m.facts.fakes.tensor(value), "ndim", None) == 0:
            m.builder.read(value)  # so that a limit on reading it is reported
    if var in frame.values:
        return again(m, var, m.bound(var, frame), value, frame, rest)
    m.bind(var, value, frame)
    if declared is None or (value is None and default is not None):
        return rest
    if not isinstance(declared, TensorType):
        return rest if VALUE_TYPES[declared].accepts(value) else m.miss(var, value, frame, None)
    items = value if declared.many else [value]
    if not isinstance(items, list):
        return m.miss(var, value, frame, None)
    goal: Goal | None = rest
    for item in reversed(items):
        if goal and (item is not None or default is None):
            # A rule's own `frozen` is checked last, so that the report can name it.
            goal = tensor(m, declared, item, frame, goal, frame is not m.top)
    return goal


def tensor(
    m: Matcher, declared: TensorType, value: object, frame: Frame, rest: Goal, frozen: bool = True
) -> Goal | None:
    fake = m.facts.fakes.tensor(value)
    if fake is None or not isinstance(value, Value):
        return m.miss(declared, value, frame, None)
    is_known = not (frozen and declared.frozen) or m.facts.constants.is_known(value)
    is_family = isinstance(declared.dtype, str)
    fits = is_known and (not is_family or DTYPE_FAMILIES[str(declared.dtype)](fake.dtype))
    if not (fits or m.miss(declared, value, frame, rest)):
        return None
    parts: list[tuple[Any, object]] = [] if is_family else [(declared.dtype, fake.dtype)]
    parts.append((declared.shape, m.facts.fakes.shape(value)))
    if declared.device:
        parts.append((declared.device, fake.device))
    return at_once(m, parts, frame, rest)


def at_once(
    m: Matcher, parts: Iterable[tuple[Term, object]], frame: Frame, rest: Goal
) -> Goal | None:
    """Most steps of a search would be for variables, so these get no goals of their own."""
    goal: Goal | None = rest
    later = []
    for term, value in parts:
        if goal and type(term) is Var:
            goal = variable(m, term, value, frame, goal)
        elif goal and type(term) is terms.Seq and len(_stars(term)) < 2:
            goal = _split(m, term, value, (), frame, goal)
        else:
            later.append((term, value))
    for term, value in reversed(later):
        goal = goal and m.goal(term, value, frame, goal)
    return goal


@step_once(terms.Typed)
def _typed(m: Matcher, term: terms.Typed, value: object, frame: Frame, rest: Goal) -> Outcome:
    return tensor(m, term.type, value, frame, m.goal(term.args[0], value, frame, rest))


@step(terms.Const, terms.Apply, terms.Loop)
def _computed(m: Matcher, term: Term, value: object, frame: Frame, rest: Goal) -> Outcome:
    wanted = term.value if type(term) is terms.Const else m.evaluator(frame).value(term)
    if isinstance(wanted, Value):
        return again(m, term, wanted, value, frame, rest)
    return rest if same_plain(m.facts, wanted, value) else m.miss(term, value, frame, rest)


@step(terms.Seq)
def _list(m: Matcher, term: terms.Seq, items: object, frame: Frame, rest: Goal) -> Outcome:
    if len(stars := _stars(term)) < 2 or not isinstance(items, list):
        return _split(m, term, items, (), frame, rest)
    places = range(max(len(items) - len(term.args) + len(stars), 0) + 1)
    every = itertools.combinations_with_replacement(places, len(stars) - 1)
    return (_split(m, term, items, cuts, frame, rest) for cuts in every)


@functools.lru_cache(maxsize=4096)
def _stars(term: terms.Seq) -> list[int]:
    return [at for at, part in enumerate(term.args) if type(part) is terms.Star]


def _split(
    m: Matcher, term: terms.Seq, items: object, cuts: tuple[int, ...], frame: Frame, rest: Goal
) -> Goal | None:
    """`cuts` divide the items that the other parts leave among the stars."""
    stars = _stars(term)
    spare = len(items) - len(term.args) + len(stars) if isinstance(items, list) else -1
    if not isinstance(items, list) or spare < 0 or (spare and not stars):
        return m.miss(term, items, frame, None)
    parts, values = list(term.args), items[:]
    for at, start, stop in zip(stars, (0, *cuts), (*cuts, spare), strict=False):
        run = slice(at, at + stop - start)
        parts[at], values[run] = parts[at].parts[0], [values[run]]
    return at_once(m, zip(parts, values, strict=True), frame, rest)
