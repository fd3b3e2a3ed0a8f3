"""Try a rule on one program."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rewrite.closeness import same
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import RuleError
from rewrite.tools.generate import trace
from rewrite.tools.generate.cases import Alternative
from rewrite.tools.generate.programs import Example
from rewrite.tools.verify import gradients
from rewrite.tools.verify.closeness import Reference, are_finite, comparable
from rewrite.values import described, first_line

_OF_LAYOUT = ("alias", "strides")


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
    tolerance: float = 0.0
    of_gradients: bool = False


@torch.no_grad()
def try_program(rule: Rule, program: Example) -> Trial:
    try:
        tensors, wanted = _original(program)
    except Exception as error:
        return Trial(Outcome.SKIPPED, f"the original fails: {first_line(error)}")

    if "finite" in rule.assumptions and not are_finite([*tensors, *wanted]):
        return Trial(Outcome.SKIPPED, "the example is not finite")

    def failed(reason: str, tolerance: float = 0.0) -> Trial:
        return Trial(Outcome.FAILED, reason, frozenset(), program, tensors, tolerance)

    try:
        graph = trace.traced(program, tensors)
    except Exception as error:
        return Trial(Outcome.SKIPPED, f"the original cannot be traced: {first_line(error)}")
    try:
        done = trace.Rewritten(graph, program, tensors, [rule])
    except RuleError as error:
        return failed(error.message)
    if not done.fired:
        if refusal := trace.disagreement(program, done.report):
            return failed(refusal.reason)
        # The caller could tell a view from a copy. That must not hide a wrong value.
        if not program.has_readers and any(r.check in _OF_LAYOUT for r in done.report.declined):
            return try_program(rule, program.with_readers())
        reasons = [refusal.reason for refusal in done.report.declined]
        return Trial(Outcome.SKIPPED, [*reasons, "the rule does not match its own example"][0])
    copies = [_copy(tensor) for tensor in tensors]
    try:
        with torch.random.fork_rng([], enabled="random" in rule.waivers):
            got = graph(*copies)
    except Exception as error:
        return failed(f"the replacement raises {described(error)}")
    for leaf, before, after in zip(program.inputs, tensors, copies, strict=True):
        if leaf not in program.written and not same(comparable(after), comparable(before)).all():
            return failed(f"the replacement writes to `{program.names[leaf]}`")
    reference = Reference(program, tensors, wanted)
    for at, result in enumerate(got):
        if difference := reference.difference(at, result, rule.numerics):
            which = f"result {at + 1}" if len(program.outputs) > 1 else "the result"
            if at >= len(program.outputs):
                which = f"`{program.names[program.written[at - len(program.outputs)]]}` afterwards"
            return failed(f"{which} {difference.text}", difference.tolerance)
    is_checked = "no_grad" not in rule.assumptions
    if is_checked and (lost := gradients.difference(program, tensors, graph)):
        return replace(failed(lost), of_gradients=True)
    if not wanted or not all(result.numel() for result in wanted):
        return Trial(Outcome.EMPTY)
    if any(comparable(result).isnan().all() for result in wanted):
        return Trial(Outcome.ALL_NAN)
    return Trial(Outcome.AGREED, taken=frozenset(done.taken))


def _original(program: Example) -> tuple[list[Tensor], list[Tensor]]:
    """Inputs and results. Ordinary data is made positive if the program needs that."""
    tensors = program.tensors()
    with contextlib.suppress(RuntimeError, IndexError):
        results = program.run([_copy(tensor) for tensor in tensors])
        is_ordinary = program.recipe.values == "ordinary"
        if not (is_ordinary and any(comparable(result).isnan().any() for result in results)):
            return tensors, results
    tensors = program.tensors(positive=True)
    return tensors, program.run([_copy(tensor) for tensor in tensors])


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
