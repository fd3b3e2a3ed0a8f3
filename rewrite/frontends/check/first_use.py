"""Build a graph and try it. If it is wrong, find the step or kernel at fault, and do without it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rewrite import strict
from rewrite.compiler.ruleset import RuleSet
from rewrite.diagnostics import RuleError
from rewrite.engine.gate import Gate, Step
from rewrite.engine.report import Check, Report
from rewrite.frontends.check.reference import Reference
from rewrite.frontends.check.trial import Trial, Unchecked
from rewrite.patterns.loader import builtin
from rewrite.replacements.selection import selector
from rewrite.values import described

MAX_FAULTS = 4
"""A graph that is still wrong without this many steps and kernels runs as it was traced."""
AS_TRACED = Check("it has failed, and runs as it was traced")


class Candidate(NamedTuple):
    """A rewritten graph. `rest` is whatever else its front end needs."""

    call: Callable[..., Any]
    report: Report
    rest: Any = None


Build = Callable[[Gate | None], Candidate]
"""With a gate, it must rewrite afresh, and take nothing from a cache."""


class Outcome(NamedTuple):
    """`candidate` is None if the graph is to run as it was traced."""

    candidate: Candidate | None
    report: Report
    bad_input: Exception | None = None
    """If neither graph can run on the inputs, the traced one's error."""


class _Fault(NamedTuple):
    text: str
    error: Exception | None = None


def is_wanted(check: bool | None, rules: RuleSet | None) -> bool:
    """A user's own rule may be lossy on purpose, so it is checked only on request."""
    if not isinstance(check, bool | None):
        raise TypeError(f"`check` must be True, False or None, not {check!r}")
    return (rules is None or set(rules) <= set(builtin())) if check is None else check


class FirstUse:
    """Builds one traced graph, for each set of weights, and remembers what was wrong before."""

    def __init__(self, reference: Reference, check: bool) -> None:
        self.reference, self._check = reference, check
        self._left_out: dict[str, str] = {}  # each name, and the same with its place
        self.is_abandoned = False

    def build(self, build: Build, inputs: Sequence[Any] | None) -> Outcome:
        if self.is_abandoned:
            return Outcome(None, Report(checks=(AS_TRACED,)))
        skipped = "" if self._check else "pass check=True to check it"
        skipped = skipped or ("there are no example inputs" if inputs is None else "")
        search = Search(build, None if skipped else Trial(self.reference, inputs or ()))
        candidate, fault = search.attempt(Gate(self._left_out) if self._left_out else None)
        if fault:
            candidate = self._repaired(search, fault)
        if candidate is None:
            return Outcome(None, Report(checks=(AS_TRACED,)))
        check = Check(skipped or search.skipped, tuple(self._left_out.values()))
        return Outcome(candidate, replace(candidate.report, checks=(check,)), search.bad_input)

    def _repaired(self, search: Search, first: _Fault) -> Candidate | None:
        known = len(self._left_out)
        for count in range(MAX_FAULTS + 1):
            candidate, fault = search.attempt(gate := Gate(self._left_out))
            if not (fault and count < MAX_FAULTS and (culprit := search.culprit(gate))):
                break
            self._left_out[culprit.name] = str(culprit)
        self.is_abandoned = bool(fault)
        named = " and ".join([*self._left_out.values()][known:])
        blame = f"The fault is in {named}. " if named else ""
        how = "as it was traced" if fault else "without that" if named else "rewritten afresh"
        message = f"a rewritten graph is wrong: {first.text}. {blame}The graph runs {how}"
        strict.give_up(message, first.error)
        return None if fault else candidate


class Search:
    """Builds and tries one graph, again and again. Without a trial, only errors are faults."""

    def __init__(self, build: Build, trial: Trial | None) -> None:
        self._build, self._trial = build, trial
        self._has_compared = False
        self.skipped = ""
        self.bad_input: Exception | None = None

    def attempt(
        self, gate: Gate | None, candidate: Candidate | None = None
    ) -> tuple[Candidate | None, _Fault | None]:
        try:
            candidate = candidate or self._build(gate)
            text = self._trial and self._trial.fault(candidate.call)
        except RuleError:
            raise
        except Unchecked as reason:
            if self._has_compared or not self._trial:
                return candidate, _Fault(str(reason))
            self.skipped, self.bad_input, self._trial = str(reason), self._trial.bad_input, None
            return candidate, None
        except Exception as error:
            return candidate, _Fault(described(error), error)
        self._has_compared = True
        return candidate, _Fault(text) if text else None

    def culprit(self, wrong: Gate) -> Step | None:
        """The first of the steps that this gate has admitted with which the graph is wrong.

        If a kernel is to blame for that, it is disabled, and stands for the step.
        """

        def cut_at(limit: int) -> tuple[Candidate | None, _Fault | None]:
            return self.attempt(Gate(wrong.without, limit))

        count = bisect.bisect(range(len(wrong.steps)), False, key=lambda n: bool(cut_at(n)[1]))
        if not count:
            return None
        step, candidate = wrong.steps[count - 1], cut_at(count)[0]
        ran = self._trial.kernels if self._trial and candidate else ()
        for operator, backend in dict.fromkeys((call.operator, call.backend) for call in ran):
            selector.set_disabled(operator, backend, True)
            if not self.attempt(None, candidate)[1]:
                return Step(f"the {backend} kernel of `{operator}`", step.node, step.number)
            selector.set_disabled(operator, backend, False)
        return step
