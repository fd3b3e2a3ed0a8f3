"""A graph of the back end: built and checked at its first call, and dropped if it ever fails."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from rewrite import strict
from rewrite.compat.dispatch import ENDS_RECOMPUTATION, version_of
from rewrite.compat.fakes import active_fake_mode
from rewrite.compat.process import exclusively
from rewrite.diagnostics import RuleError
from rewrite.engine.gate import Gate
from rewrite.engine.report import Report
from rewrite.frontends import history
from rewrite.frontends.check.first_use import Candidate, FirstUse
from rewrite.frontends.check.reference import RandomState, Reference
from rewrite.frontends.check.trial import NOT_OURS
from rewrite.frontends.compile.refreeze import FrozenGraph
from rewrite.values import described, tensors_in

Build = Callable[[Mapping[int, Tensor], Gate | None], Candidate]
"""For some weights, as a `refreeze.Freeze` is."""


def supervised(
    reference: Reference,
    build: Build,
    weights: Sequence[int],
    check: bool,
    record: Callable[[Report], None] = history.record,
) -> Callable[..., Any]:
    """The function for a graph whose inputs at the positions `weights` are to be frozen."""
    first_use, effects = FirstUse(reference, check), reference.effects

    @exclusively()  # a trial sets PyTorch's modes aside, and some belong to the whole process
    def prepare(given: Mapping[int, Tensor], inputs: Sequence[Any]) -> Candidate:
        candidate, report, bad_input = first_use.build(functools.partial(build, given), inputs)
        if bad_input:
            raise bad_input  # the next call is the first again
        record(report)
        return candidate or Candidate(reference.call, report)

    rewritten = FrozenGraph(prepare, weights)

    def versions(inputs: Sequence[Any]) -> list[int]:
        written = tensors_in([inputs[at] for at in effects.written])
        return [version_of(tensor) for tensor in written if not tensor.is_inference()]

    def call(*inputs: Any) -> Any:
        # DistributedDataParallel calls a graph with fake tensors, for the shapes of its results.
        if first_use.is_abandoned or active_fake_mode():
            return reference.call(*inputs)
        run, state = None, RandomState(inputs) if effects.draws else None
        before = effects.written and versions(inputs)
        try:
            run = rewritten.function_for(inputs)
            return run(*inputs)
        except (*NOT_OURS, ENDS_RECOMPUTATION, RuleError, strict.InternalError):
            raise
        except Exception as error:
            if (run and effects.obstacle) or (before and before != versions(inputs)):
                raise  # to start again would repeat an effect
            cause = error
        if state:
            state.restore()
        results = reference.call(*inputs)  # if the input is at fault, this raises as eager does
        if run is not reference.call:
            message = (
                f"a rewritten graph has failed, and now runs as it was traced. {described(cause)}"
            )
            strict.give_up(message, cause)
            first_use.is_abandoned = True
        return results

    return call
