"""Match a reshape, an expand or a cast, each of which may also be no call at all."""

from __future__ import annotations

from collections.abc import Sequence

from rewrite.compiler import terms
from rewrite.compiler.terms import Compound, Term
from rewrite.engine.match.frames import Frame
from rewrite.engine.match.matcher import NODES_PER_STEP, Matcher
from rewrite.engine.match.search import Goal, Outcome, choice
from rewrite.engine.match.steps.variables import step_once
from rewrite.ops.shapes import Size
from rewrite.ops.views import View
from rewrite.values import Value


@step_once(terms.Reshape, terms.Expand, terms.Cast)
def _view(m: Matcher, term: Compound, value: Value, frame: Frame, rest: Goal) -> Outcome:
    fake = m.facts.fakes.tensor(value)
    if fake is None:
        return m.miss(term, value, frame, None)
    if not m.may_match(term, value, frame):
        return None
    rest = m.then(_reshape if type(term) is terms.Reshape else _one_call, term, value, frame, rest)
    if type(term) is terms.Cast:
        return m.goal(term.args[1], fake.dtype, frame, rest)
    shape = _with_wildcards(term.args[1], m.facts.fakes.shape(value))
    return m.goal(term.args[1], shape, frame, rest)


def _one_call(m: Matcher, term: Compound, value: Value, frame: Frame, rest: Goal) -> Outcome:
    chain = m.through_identities(value)
    if type(term) is terms.Cast:
        return m.or_equivalents(_last_call, term, chain, frame, rest)
    return _last_call(m, term, chain, frame, rest)


def _last_call(m: Matcher, term: Compound, chain: list[Value], frame: Frame, rest: Goal) -> Outcome:
    wanted = View.CAST if type(term) is terms.Cast else View.EXPAND
    if m.facts.calls.view(chain[-1]) is not wanted:
        return _stop(m, term, chain, [0], frame, rest)
    return _stop(m, term, [*chain, m.facts.calls.source(chain[-1])], [len(chain), 0], frame, rest)


def _reshape(m: Matcher, term: Compound, value: Value, frame: Frame, rest: Goal) -> Outcome:
    """Permutations that cancel are passed together, so there is no stopping between them."""
    calls, chain, depths, source = m.facts.calls, list[Value](), list[int](), value
    while True:
        run = calls.chain(source, View.IDENTITY, View.RESHAPE)
        depths += range(len(chain), len(chain) + len(run))
        chain += run
        if not (passed := calls.cancelling(run[-1])):
            break
        chain += passed[1:-1]
        source = passed[-1]
    m.seen.update(chain)
    m.steps += len(chain) // NODES_PER_STEP
    if type(term.args[0]) in (terms.Var, terms.Expand):
        depths.reverse()  # a variable takes the first value, so that copies are dropped
    else:  # anything else sees through identities by itself, except at the root
        start = len(m.through_identities(value)) == 1
        depths = [d for d in depths if d <= start or calls.view(chain[d - 1]) is not View.IDENTITY]
    return _stop(m, term, chain, depths, frame, rest)


def _stop(
    m: Matcher, term: Compound, chain: list[Value], depths: Sequence[int], frame: Frame, rest: Goal
) -> Outcome:
    """Match what the view is taken of, at each of these depths of a chain."""

    def attempt(depth: int) -> Goal | None:
        if not m.may_match(term.args[0], chain[depth], frame):
            return None
        m.steps += depth // NODES_PER_STEP
        m.cover(chain[:depth])
        return m.goal(term.args[0], chain[depth], frame, rest)

    return choice(attempt, depths)


def _with_wildcards(shape: Term, sizes: list[Size]) -> list[Size]:
    """`sizes`, with -1 wherever the pattern has it."""
    sizes, parts = sizes[:], shape.args if type(shape) is terms.Seq else ()
    for at, part in enumerate(parts):
        if type(part) is terms.Const and part.value == -1:
            after_star = any(type(other) is terms.Star for other in parts[:at])
            place = at - len(parts) if after_star else at
            if -len(sizes) <= place < len(sizes):
                sizes[place] = -1
    return sizes
