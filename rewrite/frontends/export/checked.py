"""Rewrite an exported program, and check the result on the program's example inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Parameter

from rewrite.compat.tracers.export import flat_inputs
from rewrite.compiler.terms import Rule
from rewrite.engine.gate import Gate
from rewrite.engine.report import Report
from rewrite.frontends.check.first_use import Candidate, FirstUse, Search
from rewrite.frontends.check.reference import Reference
from rewrite.frontends.check.trial import Trial, Unchecked
from rewrite.frontends.export.programs import rewrite_program
from rewrite.runtime import lower
from rewrite.runtime.executor import Executor
from rewrite.runtime.liveness.hints import with_hints
from rewrite.runtime.program import Program


class Rewritten(NamedTuple):
    program: ExportedProgram
    report: Report
    read: set[str]
    """The stored tensors whose values went into it."""


def rewritten(
    source: ExportedProgram,
    rules: Sequence[Rule],
    freeze: bool,
    check: bool,
    has_gradients: bool = True,
) -> Rewritten:
    first_use = FirstUse(Reference.of(source.graph_module, rules), check)
    build = partial(_candidate, source, rules, freeze, has_gradients)
    candidate, report, _ = first_use.build(build, _inputs(source))
    if candidate is None:
        program = rewrite_program(source, (), False, has_gradients=has_gradients)[0]
        return Rewritten(program, report, set())
    program, read = candidate.rest
    return Rewritten(program, report, read)


def bisected(
    source: ExportedProgram, rules: Sequence[Rule], freeze: bool, tolerance: float | None
) -> tuple[bool, str]:
    """Whether the rules keep the result, and else what changes it first. May raise `Unchecked`."""
    if (inputs := _inputs(source)) is None:
        raise Unchecked("it has no example inputs")
    reference = Reference.of(source.graph_module, rules)
    reference = replace(
        reference,
        effects=reference.effects._replace(obstacle=""),  # the caller has asked for many runs
        tolerance=reference.tolerance if tolerance is None else tolerance,
    )
    search = Search(partial(_candidate, source, rules, freeze, True), Trial(reference, inputs))
    _, fault = search.attempt(gate := Gate())
    if search.skipped:
        raise Unchecked(search.skipped)
    if not fault:
        return True, "no rewrite changes the result" if gate.number else "no rule fired"
    if not (step := search.culprit(gate)):
        return False, f"the result changes without any rewrite: {fault.text}"
    which = f"rewrite {step.number} of {gate.number}" if step.number else "a step after the rules"
    return False, f"{which} is the first to change the result:\n  {step}\nin the end, {fault.text}"


def _candidate(
    source: ExportedProgram,
    rules: Sequence[Rule],
    freeze: bool,
    has_gradients: bool,
    gate: Gate | None,
) -> Candidate:
    read: set[str] = set()
    program, report = rewrite_program(
        source, rules, freeze, read=read, gate=gate, has_gradients=has_gradients
    )
    lowered = with_hints(lower.lower(program.graph))
    return Candidate(partial(_run, program, lowered, source), report.of(lowered), (program, read))


def _inputs(source: ExportedProgram) -> list[Any] | None:
    with contextlib.suppress(TypeError, ValueError):  # there are none, or they no longer fit
        return list(map(_alias, flat_inputs(source, source.example_inputs)))
    return None


def _alias(value: Any) -> Any:
    """The graph may change an input's flags, which must not reach the caller's tensor."""
    if type(value) is Parameter:
        return Parameter(value.detach(), requires_grad=False)
    return value.detach() if isinstance(value, Tensor) else value


def _run(
    program: ExportedProgram, lowered: Program, source: ExportedProgram, *given: Any
) -> list[Any]:
    """Run a program on the inputs of the source's graph, and on its own folded ones."""
    names = (spec.arg.name for spec in source.graph_signature.input_specs)
    known = dict(zip(names, given, strict=True))
    stored = {**program.constants, **program.state_dict}
    specs = program.graph_signature.input_specs
    inputs = (known[s.arg.name] if s.arg.name in known else stored[str(s.target)] for s in specs)
    bodies = [attrgetter(name)(program.graph_module) for name in lower.attributes(program.graph)]
    return Executor(lowered, bodies)(*inputs)
