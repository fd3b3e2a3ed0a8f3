"""Runs of the traced graph and of rewritten ones on the same inputs, which leave no trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from rewrite.compat import process
from rewrite.compat.dispatch import is_transformed
from rewrite.compat.fakes import FakeTensor, storage_of, without_modes
from rewrite.compat.kernels import free_blas_buffers
from rewrite.frontends.check import compare, memory
from rewrite.frontends.check.compare import Difference
from rewrite.frontends.check.noise import Noise
from rewrite.frontends.check.reference import RandomState, Reference
from rewrite.replacements.selection import records
from rewrite.replacements.selection.records import KernelCall, KernelError
from rewrite.values import first_line, leaves, tensors_in

NOISY_RUNS = 6
MARGIN = 3.0
"""A difference beyond the tolerance is rounding, if noise causes one at most this much smaller."""
NOT_OURS = (KernelError, Warning, torch.OutOfMemoryError, MemoryError)
"""What a right graph may raise, where the traced one does not."""


class Unchecked(Exception):
    """Why a trial cannot tell whether a graph is right."""


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """Out of sight of autograd and of the caller's modes. Autocast stays on, and keeps no cast."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with without_modes(), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _aliasing(inputs: Sequence[Any], results: Sequence[Any]) -> dict[str, int]:
    """For each result, the first of all these tensors that has its storage."""
    first: dict[int | None, int] = {}
    places = {}
    for at, value in enumerate((*inputs, *results), -len(inputs)):
        if type(value) in (Tensor, Parameter) and not value.is_nested and value.numel():
            places[at] = first.setdefault(storage_of(value), at) if storage_of(value) else at
    return {f"the storage of result {at}": place for at, place in places.items() if at >= 0}


class Trial:
    """What the traced graph gives for some inputs."""

    def __init__(self, reference: Reference, inputs: Sequence[Any]) -> None:
        self._reference, self._inputs = reference, inputs
        self._want: dict[str, Any] | None = None
        self._noise: dict[str, Difference] = {}
        self._noisy_runs, self._has_overflowed = 0, False
        self.kernels: list[KernelCall] = []
        """Those of the latest run."""
        self.bad_input: Exception | None = None
        """What the traced graph has raised, if the rewritten one raises too."""

    def fault(self, call: Callable[..., Any]) -> str | None:
        """How a rewritten graph is wrong, if it is. Passes on what the graph raises."""
        if (want := self._want) is None:
            want = self._want = self._expected(call)
            free_blas_buffers()  # the rewritten graph may never use them
        try:
            with records.set_apart() as self.kernels:
                got = self._observe(call)
        except NOT_OURS as error:
            raise Unchecked(first_line(error)) from error
        tolerance = self._reference.tolerance
        large = [found for found in compare.differences(got, want) if found.size > tolerance]
        while (large := [d for d in large if not self._is_rounding(d)]) and self._measure(want):
            pass
        if large and self._has_overflowed:  # a fused operator may be the one that is right
            raise Unchecked("the traced graph overflows on its first input")
        if not large:
            return None
        worst = max(large, key=lambda difference: difference.size)
        size = f"by a relative {worst.size:.1e}" if math.isfinite(worst.size) else "altogether"
        return f"{worst.where} differs {size}"

    def _expected(self, other: Callable[..., Any]) -> dict[str, Any]:
        if reason := self._obstacle():
            raise Unchecked(reason)
        try:
            with process.without_warnings(), records.set_apart():
                return self._observe(self._reference.call)
        except Exception as error:
            try:
                with records.set_apart():
                    self._observe(other)
            except Exception:
                self.bad_input = error
            raise Unchecked(f"the traced graph fails: {first_line(error)}") from error

    def _obstacle(self) -> str:
        reference, tensors = self._reference, tensors_in(self._inputs)
        if reference.effects.obstacle:
            return reference.effects.obstacle
        if is_transformed() or any(t.is_meta or isinstance(t, FakeTensor) for t in tensors):
            return "its first input has no plain values"
        if any(t.is_cuda for t in tensors) and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph was being captured"
        if any(hasattr(t, "device_mesh") for t in tensors):
            return "a distributed tensor may call collectives"
        written = tensors_in([self._inputs[at] for at in reference.effects.written])
        copies = 2 * sum(tensor.numel() * tensor.element_size() for tensor in written)
        if (need := reference.footprint.peak(self._inputs) + copies) > memory.allowance(tensors):
            return f"the traced graph would take {need >> 20} MB"
        return ""

    def _observe(self, call: Callable[..., Any], noise: Noise | None = None) -> dict[str, Any]:
        """All that a call leaves behind, by name."""
        effects = self._reference.effects
        # Other threads may draw meanwhile, so the state is touched only if it must be.
        state = RandomState(self._inputs) if effects.draws else None
        with _aside(), contextlib.ExitStack() as stack:
            if state:
                stack.callback(state.restore)
            inputs = self._reference.with_copies(self._inputs)
            with noise or contextlib.nullcontext():
                results = leaves(call(*inputs))
            seen: dict[str, Any] = {"the number of results": len(results)}
            seen |= {f"result {at}": result for at, result in enumerate(results)}
            seen |= _aliasing(inputs, results)
            seen |= {f"what is written to input {at}": inputs[at] for at in effects.written}
            return seen | ({"the random state": torch.cat(state.now())} if state else {})

    def _is_rounding(self, found: Difference) -> bool:
        noise, tolerance = self._noise.get(found.where), self._reference.tolerance
        return noise is not None and (
            found.size <= MARGIN * noise.size and found.mean <= MARGIN * noise.mean + tolerance
        )

    def _measure(self, want: dict[str, Any]) -> bool:
        """Run the traced graph with noise once more. False if it has run often enough."""
        if self._noisy_runs == NOISY_RUNS:
            return False
        noise = Noise(self._noisy_runs, self._inputs)
        self._noisy_runs += 1
        with contextlib.suppress(Exception), process.without_warnings():  # an assert may now fail
            for new in compare.differences(self._observe(self._reference.call, noise), want):
                old = self._noise.get(new.where, new)
                sizes = max(old.size, new.size), max(old.mean, new.mean)
                self._noise[new.where] = Difference(new.where, *sizes)
        self._has_overflowed |= noise.has_overflowed
        return True
