"""Match alternatives. A case is matched on its own, and then hands its parameters to the caller."""

from __future__ import annotations

import functools
from typing import Any

from rewrite.compiler import terms
from rewrite.compiler.builtins.operators import truth
from rewrite.compiler.terms import Case, Condition, Kind, Term, Use, Var
from rewrite.engine.match.automaton import Instance
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import Matcher
from rewrite.engine.match.search import DONE, EVERY_CHOICE, Goal, Outcome, choice
from rewrite.engine.match.steps.variables import step_once, tensor, variable


@step_once(terms.Either)
def _either(m: Matcher, term: terms.Either, value: object, frame: Frame, rest: Goal) -> Outcome:
    def attempt(at: int) -> Goal:
        m.record(m.path, (frame, term), (term, at))
        return m.goal(term.args[at], value, frame, rest)

    return choice(attempt, [at for at, x in enumerate(term.args) if m.may_match(x, value, frame)])


@step_once(Use)
def _use(m: Matcher, use: Use, value: object, caller: Frame, rest: Goal) -> Outcome:
    above: Frame | None = caller
    while above and above.use and above.subject is value:
        if above.use.pattern is use.pattern:
            return None  # left recursion: it would never get further
        above = above.caller
    frame = Frame(use, caller, caller.instance.inner.get(use.like or use) or Instance({}), value)
    cases = [n for n, case in enumerate(use.pattern.cases) if m.may_match(case, value, frame)]
    if not cases:
        return None
    rest = m.then(_hand_over, _hand_over_order(use), None, frame, rest)
    if use.pattern.result is None:
        return _cases(m, use, cases, frame, rest)
    return tensor(m, use.pattern.result, value, frame, m.then(_cases, use, cases, frame, rest))


def _cases(m: Matcher, use: Use, cases: list[int], frame: Frame, rest: Goal) -> Outcome:
    def attempt(at: int) -> Goal:
        case = use.pattern.cases[at]
        m.record(m.path, (frame, use), (use.pattern, at))
        is_bare = not (case.bindings or case.condition or case.defaulted)
        goal = rest if is_bare else m.then(_finish, case, m.waiting, frame, rest)
        goal = m.goal(case.body, frame.subject, frame, goal)
        if case.condition and m.is_strict and frame.values.keys() >= _variables(case.condition):
            return m.then(test, case.condition, None, frame, goal)  # it may save the search
        return goal

    return choice(attempt, cases)


@functools.lru_cache(maxsize=4096)
def _variables(condition: Condition) -> set[Term]:
    return {term for term in terms.walk(condition.test) if isinstance(term, Var)}


def _finish(m: Matcher, case: Case, before: object, frame: Frame, rest: Goal) -> Outcome:
    if before is not None and m.waiting is not before:
        # Part of the body waits, and may yet bind what would get its default here.
        m.waiting += (m.then(_finish, case, None, frame, DONE),)
        return rest
    for var, term in reversed(case.bindings):
        rest = m.then(_assign, var, term, frame, rest)
    if case.condition:
        rest = m.then(test, case.condition, None, frame, rest)
    return defaults(m, case.defaulted, None, frame, rest)


def defaults(m: Matcher, variables: tuple[Var, ...], _: None, frame: Frame, rest: Goal) -> Goal:
    m.cause = EVERY_CHOICE  # any other choice might have bound the variable
    for var in variables:
        if var.declared.default and var not in frame.values:
            m.bind(var, var.declared.default.value, frame)
    return rest


def test(m: Matcher, condition: Condition, _: None, frame: Frame, rest: Goal) -> Outcome:
    holds = truth(m.evaluator(frame).value(condition.test))
    return rest if holds else m.miss(condition, holds, frame, rest)


def _assign(m: Matcher, var: Var, term: Term, frame: Frame, rest: Goal) -> Outcome:
    return variable(m, var, m.evaluator(frame).value(term), frame, rest)


def _hand_over(
    m: Matcher, pairs: list[tuple[Var, Term]], _: None, frame: Frame, rest: Goal
) -> Outcome:
    assert frame.use and frame.caller
    goal: Goal | None = rest
    cause, caller = m.cause, frame.caller
    for param, arg in pairs:
        m.cause = cause  # each argument depends only on the choices that have bound its parameter
        if goal and param in frame.values:
            take: Any = variable if type(arg) is Var and m.is_strict else type(m).goal
            if (goal := take(m, arg, m.bound(param, frame), caller, goal)) is None:
                return None
        elif param not in frame.use.pattern.inputs:
            m.waiting += (m.then(_hand_over, [(param, arg)], None, frame, DONE),)
    return goal


@functools.lru_cache(maxsize=4096)
def _hand_over_order(use: Use) -> list[tuple[Var, Term]]:
    """Goals run in the reverse of this order: cheap checks first, since they may save a search."""

    def is_cheap(pair: tuple[Var, Term]) -> tuple[bool, bool]:
        return type(pair[1]) in (Var, terms.Const), pair[0].kind not in (Kind.TENSOR, Kind.ANY)

    return sorted(zip(use.pattern.params, use.args, strict=True), key=is_cheap)
