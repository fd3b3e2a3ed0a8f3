"""Try a rule on one program, and then on other data for it."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewrite.closeness import same
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import RuleError
from rewrite.tools.generate import trace
from rewrite.tools.generate.cases import Alternative
from rewrite.tools.generate.programs import Example
from rewrite.tools.verify import gradients
from rewrite.tools.verify.closeness import Reference, are_finite, comparable, copied
from rewrite.tools.verify.isolation import Crash, risky_step
from rewrite.tools.verify.options import Options
from rewrite.values import described, first_line


class Outcome(enum.Enum):
    """How a trial ended. Only `AGREED` counts as an example tested."""

    AGREED = enum.auto()
    EMPTY = enum.auto()  # it fired, but the results have no elements to compare
    ALL_NAN = enum.auto()
    SKIPPED = enum.auto()  # there was no program, or the rule did not fire on it
    FAILED = enum.auto()


@dataclass(frozen=True)
class Trial:
    """A rule tried on one program. A failed trial holds what a script needs to repeat it."""

    outcome: Outcome
    reason: str = ""
    taken: frozenset[Alternative] = frozenset()
    program: Example | None = None
    tensors: Sequence[Tensor] = ()
    graph: GraphModule | None = None
    """The program, rewritten."""
    tolerance: float = 0.0
    place: tuple[int, ...] | None = None
    """The first element that differs."""
    of_gradients: bool = False
    has_crashed: bool = False
    left_out: int = 0
    """How many elements were not compared."""


@torch.no_grad()
def try_program(rule: Rule, program: Example, options: Options) -> Trial:
    try:
        reference = original(rule, program, options)
    except Exception as error:
        return skipped("the original fails", error)
    tensors = reference.tensors
    if "finite" in rule.assumptions and not are_finite([*tensors, *reference.results]):
        return Trial(Outcome.SKIPPED, "the example is not finite")
    try:
        graph = trace.traced(program, tensors)
    except Exception as error:
        return skipped("the original cannot be traced", error)
    failed = Trial(Outcome.FAILED, program=program, tensors=tensors, graph=graph)
    try:
        risky_step()
        done = trace.Rewritten(graph, program, tensors, [rule])
        if not done.fired:
            return _not_fired(rule, failed, done, options)
        trial = _compared(replace(failed, taken=frozenset(done.taken)), reference)
        is_checked = trial.outcome is not Outcome.FAILED and "no_grad" not in rule.assumptions
        if is_checked and (lost := gradients.difference(program, tensors, graph, options)):
            return replace(failed, reason=lost, of_gradients=True)
    except RuleError as error:
        return replace(failed, reason=error.message)
    except Crash as crash:
        return replace(failed, reason=f"building the replacement {crash}", has_crashed=True)
    return trial


@torch.no_grad()
def try_data(rule: Rule, agreed: Trial, tensors: Sequence[Tensor], options: Options) -> Trial:
    """The graph of a trial that has agreed, on extreme data."""
    assert agreed.program
    try:
        risky_step()
        reference = Reference(rule, options, agreed.program, tensors, is_extreme=True)
    except Exception as error:
        return skipped("the original fails", error)
    trial = _compared(replace(agreed, tensors=tensors), reference)
    if trial.outcome is not Outcome.AGREED:
        return trial
    undefined = reference.undefined(reference.results[0].shape)
    if undefined.all():
        return Trial(Outcome.SKIPPED, "the original overflows")
    return replace(trial, left_out=int(undefined.sum()))


def skipped(what: str, error: Exception) -> Trial:
    is_crash = isinstance(error, Crash)
    return Trial(Outcome.SKIPPED, f"{what}: {first_line(error)}", has_crashed=is_crash)


def original(rule: Rule, program: Example, options: Options) -> Reference:
    """Inputs and results. Ordinary data is made positive if the program needs that."""
    risky_step()
    with contextlib.suppress(RuntimeError, IndexError):
        reference = Reference(rule, options, program, program.tensors())
        is_ordinary = program.recipe.values in ("ordinary", "long")
        if not (is_ordinary and any(comparable(y).isnan().any() for y in reference.results)):
            return reference
    return Reference(rule, options, program, program.tensors(positive=True))


def _not_fired(rule: Rule, failed: Trial, done: trace.Rewritten, options: Options) -> Trial:
    program, declined = failed.program, done.report.declined
    assert program
    if refusal := trace.disagreement(program, done.report):
        return replace(failed, reason=refusal.reason)
    if trace.needs_readers(program, done.report):  # that must not hide a wrong value
        return try_program(rule, program.with_readers(), options)
    reasons = [refusal.reason for refusal in declined]
    return Trial(Outcome.SKIPPED, [*reasons, "the rule does not match its own example"][0])


def _compared(trial: Trial, reference: Reference) -> Trial:
    program, wanted = reference.program, reference.results
    failed = replace(trial, outcome=Outcome.FAILED)
    copies = list(map(copied, trial.tensors))
    assert trial.graph
    try:
        risky_step()
        with torch.random.fork_rng([], enabled="random" in reference.rule.waivers):
            got = trial.graph(*copies)
    except Crash as crash:
        return replace(failed, reason=f"the replacement {crash}", has_crashed=True)
    except Exception as error:
        return replace(failed, reason=f"the replacement raises {described(error)}")
    for leaf, before, after in zip(program.inputs, trial.tensors, copies, strict=True):
        if leaf not in program.written and not same(comparable(after), comparable(before)).all():
            return replace(failed, reason=f"the replacement writes to `{program.names[leaf]}`")
    if "dtype" in reference.rule.waivers:
        got = [result.to(want.dtype) for result, want in zip(got, wanted, strict=True)]
    for at, result in enumerate(got):
        if found := reference.difference(at, result):
            which = f"result {at + 1}" if len(program.outputs) > 1 else "the result"
            if at >= len(program.outputs):
                which = f"`{program.names[program.written[at - len(program.outputs)]]}` afterwards"
            reason = f"{which} {found.text}"
            return replace(failed, reason=reason, tolerance=found.tolerance, place=found.place)
    if not wanted or not all(result.numel() for result in wanted):
        return Trial(Outcome.EMPTY)
    if any(comparable(result).isnan().all() for result in wanted):
        return Trial(Outcome.ALL_NAN)
    return replace(trial, outcome=Outcome.AGREED)
